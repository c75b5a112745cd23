"""Predicts each held-out case with the networks that never saw it, and chooses how the model will predict."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from autoseg.devices import Device, torch_threads
from autoseg.evaluation.statistics import paired_test
from autoseg.geometry import Box
from autoseg.inference.contouring import Findings, NetworkImage, Predictor, findings_box
from autoseg.inference.ensemble import load_network
from autoseg.journal import Journal
from autoseg.pipeline.experiment import Experiment
from autoseg.plans import LOCATOR, Architecture, Plan
from autoseg.postprocessing.margins import label_masks
from autoseg.postprocessing.selector import SelectionArrays
from autoseg.preprocessing.cache import CachedCase, fractions, save_array
from autoseg.progress import Progress
from autoseg.resources import case_workers, parallel_map
from autoseg.storage import Record, digest, file_checksum


@dataclass(frozen=True)
class HeldOut:
    """One case's out-of-fold probabilities, kept on disk so that memory does not grow with the dataset."""

    fold: str
    case_id: str
    experiment: Experiment
    box: Box
    path: Path

    @property
    def cached(self) -> CachedCase:
        return self.experiment.cache.case(self.case_id, self.experiment.plan)

    def findings(self) -> Findings:
        cached = self.cached
        return Findings(np.load(self.path), np.array(cached.image[:, *self.box]), cached.placement.cropped(self.box))

    def arrays(self) -> SelectionArrays:
        labels, cached, findings = self.experiment.origin.labels, self.cached, self.findings()
        shares = fractions(np.array(cached.classes[:, *self.box]), labels)
        return SelectionArrays(
            margins=findings.margins(labels),
            image=findings.image,
            reference=shares[:-1],
            reference_total=cached.label_voxels,
            valid=None if labels.ignore_value is None else shares[-1],
            spacing_mm=cached.placement.spacing_mm,
        )


class _Noted(Record):
    box: tuple[tuple[int, int], ...]
    checksum: int
    dice: float


class Variant(Record):
    architectures: tuple[Architecture, ...]
    mirror_axes: tuple[int, ...]
    shifts: bool
    dice: float
    """Out of fold, on the network's grid, before post-processing."""


@dataclass(frozen=True)
class Outcome:
    variant: Variant
    held_out: list[HeldOut]
    scores: np.ndarray


def choose_variant(
    experiment: Experiment, folds: Sequence[str], device: Device, scratch: Path
) -> tuple[Outcome, list[Variant]]:
    """The best among the architectures and their average, over several views if that pays; and all that were tried."""
    plan = experiment.plan
    predict = partial(_predict, experiment, folds, device, scratch)
    choices = dict.fromkeys([*((name,) for name in plan.architectures), plan.architectures])
    tried = [predict(architectures, (), False) for architectures in choices]
    best = max(tried, key=lambda outcome: outcome.variant.dice)
    if plan.tested_mirror_axes or plan.test_shifts:
        tried.append(averaged := predict(best.variant.architectures, plan.tested_mirror_axes, plan.test_shifts))
        patients = [experiment.patients[case.case_id] for case in best.held_out]
        gain = paired_test(averaged.scores - best.scores, patients)
        # Averaging views seldom harms, so it needs less proof than a post-processing step does.
        if gain.mean >= 0.0005 and 2 * gain.gainers > len(set(patients)):
            best = averaged
    return best, [outcome.variant for outcome in tried]


def _predict(
    experiment: Experiment,
    folds: Sequence[str],
    device: Device,
    scratch: Path,
    architectures: tuple[Architecture, ...],
    mirror_axes: tuple[int, ...],
    shifts: bool,
) -> Outcome:
    plan, labels = experiment.plan, experiment.origin.labels
    stages = {name: stage for name, stage in plan.networks.items() if name in (*architectures, LOCATOR)}
    predictors = {
        fold: Predictor(
            {
                name: [load_network(experiment.checkpoint(fold, name).weights(), stage, labels, device)]
                for name, stage in stages.items()
            },
            plan,
            labels,
            device,
            mirror_axes,
            shifts,
        )
        for fold in folds
    }
    keys = [(fold, case_id) for fold in folds for case_id in experiment.splits[fold].val]
    folder = scratch / digest((architectures, mirror_axes, shifts))
    journal = Journal(folder / "journal", _Noted)

    def predict_case(index: int) -> tuple[HeldOut, float]:
        (fold, case_id), path = keys[index], folder / f"{index}.npy"
        if (noted := journal.get(index)) and path.exists() and file_checksum(path) == noted.checksum:
            progress.advance()
            return HeldOut(fold, case_id, experiment, tuple(slice(*side) for side in noted.box), path), noted.dice

        def prepare(stage: Plan) -> NetworkImage:
            cached = experiment.cache.case(case_id, stage)
            return cached.image, cached.placement

        probabilities = predictors[fold](prepare).probabilities
        held_out = HeldOut(fold, case_id, experiment, findings_box(probabilities), path)
        save_array(path, probabilities[:, *held_out.box])
        arrays = held_out.arrays()
        dice = float(arrays.dice(label_masks(arrays.margins, labels.regions)).mean())
        box = [(side.start, side.stop) for side in held_out.box]
        journal.put(index, _Noted(box=box, checksum=file_checksum(path), dice=dice))
        progress.advance()
        return held_out, dice

    workers, threads = device.lanes(min(len(keys), case_workers()))
    with Progress("Validating", len(keys)) as progress, torch_threads(threads):
        held_out, scores = zip(*parallel_map(predict_case, range(len(keys)), workers), strict=True)
    variant = Variant(architectures=architectures, mirror_axes=mirror_axes, shifts=shifts, dice=float(np.mean(scores)))
    return Outcome(variant, list(held_out), np.array(scores))
