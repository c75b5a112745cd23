"""Whether a short trial ranks unlike plans as a longer training does, at equal CPU time on one core.

python -m benchmarks.trials DATA WORK glioma heart
"""

import logging
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import typer
from scipy.stats import spearmanr

import autoseg
from autoseg.core.plans import SLICES, Plan
from autoseg.data.dataset import read_case
from autoseg.evaluation.metrics import case_dice
from autoseg.evaluation.statistics import mean_over_labels
from autoseg.experiment.folder import Experiment
from autoseg.experiment.self_training import keeping_largest
from autoseg.inference.ensemble import load_network
from autoseg.inference.predictor import Predictor, PreparedCase
from autoseg.planning.patch_rules import native_spacing
from autoseg.planning.topology import lay_out
from autoseg.preprocessing.transform import to_network
from autoseg.runtime.devices import choose_device, keep_freed_memory
from autoseg.training.loader import CaseStore
from autoseg.training.trainer import Job, Trainer
from benchmarks.datasets import Datasets

TRIAL_SHARE = 1 / 6
PLANNED_STEPS, TIMED_STEPS, SCORED_CASES = 350, 6, 16
COARSER = 1.4


def candidates(plan: Plan, native_mm: np.ndarray) -> dict[str, Plan]:
    main = plan.model_copy(update={SLICES: None})
    first = np.array(plan.levels[0].stride)
    trunk_mm, trunk = plan.spacing * first, plan.patch_size / first

    def strided(mm: np.ndarray) -> Plan:
        stride = np.where(COARSER * native_mm <= mm, 2, 1)
        return main.model_copy(update=vars(lay_out(mm / stride, trunk * stride, 1, 2, stride.tolist())))

    plans = {
        "planned": main,
        "coarser, strided": strided(np.where(trunk > 1, COARSER * trunk_mm, trunk_mm)),
        "MSDenseNet": main.model_copy(update={"architecture": "msdensenet"}),
        "Tversky": main.model_copy(update={"loss": "tversky_cross_entropy"}),
    }
    if strided(trunk_mm).levels[0].stride != plan.levels[0].stride:
        plans["strided"] = strided(trunk_mm)
    if plan.slices:
        plans[SLICES] = plan.networks[SLICES].model_copy(update={SLICES: None})
    return plans


def trained(job: Job, steps: int) -> tuple[Trainer, float]:
    """Give a finished trainer, and the median CPU seconds of its steps."""
    device, seconds = choose_device("cpu"), []
    trainer = Trainer(replace(job, plan=job.plan.model_copy(update={"steps": steps})), device, CaseStore(device))
    while not trainer.finished:
        started = time.process_time()
        trainer.advance()
        seconds.append(time.process_time() - started)
    return trainer, float(np.median(seconds))


def dice(experiment: Experiment, trainer: Trainer, held_out: list) -> float:
    plan, labels, device = trainer.job.plan, experiment.origin.labels, choose_device("cpu")
    network = load_network(trainer.network.state_dict(), plan, labels, device)
    predictor, scores = Predictor({plan.architecture: [network]}, plan, labels, device, (), False), []
    for scan, reference in held_out:
        prediction = predictor(PreparedCase(lambda stage, scan=scan: to_network(scan.channels, scan.grid, stage)))
        mask = prediction.contour(keeping_largest(experiment.fingerprint), labels)[0]
        scores.append(case_dice(reference, mask, labels))
    return mean_over_labels(scores)


def main(data: Path, work: Path, names: list[str], seconds: float = 42) -> None:
    logging.disable(logging.WARNING)
    keep_freed_memory()
    datasets = Datasets(data, work)
    for name in names:
        folder, splits = work / "trials" / name, datasets.splits(name, 1)
        plan = autoseg.plan(datasets.folder(name), folder, steps=PLANNED_STEPS, splits=splits, overwrite=True)
        experiment, scores = Experiment(folder), []
        scored = experiment.splits["0"].val[:SCORED_CASES]
        held_out = [read_case(experiment.dataset, case) for case in experiment.dataset.cases if case.id in scored]
        for title, candidate in candidates(plan, native_spacing(experiment.fingerprint)).items():
            experiment.plan = candidate
            experiment.cache.fill(experiment.plan)
            job = experiment.job("0", experiment.plan.architecture)
            trial, step_seconds = trained(job, round(TRIAL_SHARE * seconds / trained(job, TIMED_STEPS)[1]))
            full = trained(job, round(seconds / step_seconds))[0]
            scores.append([dice(experiment, trainer, held_out) for trainer in (trial, full)])
            print(
                f"{name}, {title}: trial {scores[-1][0]:.4f}, then {scores[-1][1]:.4f} in {full.step} steps", flush=True
            )
        short, long = np.array(scores).T
        print(
            f"{name}: rank correlation {spearmanr(short, long).statistic:.2f}; the trial's choice gains "
            f"{long[short.argmax()] - long[0]:.4f} on the planned one, and the best {long.max() - long[0]:.4f}",
            flush=True,
        )


if __name__ == "__main__":
    typer.run(main)
