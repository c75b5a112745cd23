"""Self-training: in each round, a fold learns from its labelled cases and from its own contours of unlabelled scans."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from autoseg.data.dataset import read_case
from autoseg.evaluation.metrics import case_dice
from autoseg.evaluation.statistics import mean_over_labels
from autoseg.experiment.folder import Experiment
from autoseg.inference.ensemble import load_network
from autoseg.inference.predictor import Predictor
from autoseg.planning.budget import CASES_FOR_FIT
from autoseg.planning.fingerprint import Fingerprint
from autoseg.postprocessing.steps import KeepLargest, LabelSteps, Postprocessing
from autoseg.preprocessing.cache import CachedCase
from autoseg.preprocessing.transform import label_to_network
from autoseg.runtime import ownership
from autoseg.runtime.devices import Device, torch_threads
from autoseg.runtime.progress import Progress
from autoseg.runtime.resources import case_workers, parallel_map
from autoseg.runtime.storage import digest, remove
from autoseg.training.checkpoints import Checkpoint
from autoseg.training.trainer import Job

log = logging.getLogger(__name__)

SLICE_SHARE = 0.5
FITTED_DICE = 0.85
"""A fold that scores less on the cases that it trains on has more to learn from them, and would teach its errors."""
TRUSTED_SHARE = 0.8
LABELLED_SHARE = 0.3


def rounds_of_jobs(
    experiment: Experiment, folds: Sequence[str], device: Device
) -> Iterator[list[tuple[Job, Checkpoint]]]:
    """Yield the jobs that are left in each round, to be trained before the next. Without self-training there is one."""
    plan = experiment.plan
    for index in range(plan.rounds):
        jobs = []
        if plan.self_training:
            log.info(f"Round {index + 1} of {plan.rounds} of self-training.")
        for fold in folds:
            if not any(experiment.is_finished(fold, later) for later in range(index, plan.rounds)):
                jobs += _jobs(experiment, fold, index, device)
        yield jobs
        for fold in folds if plan.self_training else ():
            remove(_pseudo_label_folder(experiment, fold))
            if index:
                ownership.discard(*(experiment.checkpoint(fold, name, index - 1).path for name in plan.networks))


def _jobs(experiment: Experiment, fold: str, index: int, device: Device) -> list[tuple[Job, Checkpoint]]:
    plan, settings = experiment.plan, experiment.plan.self_training
    jobs = {name: experiment.job(fold, name, index) for name in plan.networks}
    if settings and experiment.starts_trained(fold, index) and (scans := experiment.unlabelled_ids(fold)):
        teacher = Teacher(experiment, jobs, device)
        if (fit := teacher.dice(experiment.case_ids(fold)[0])) < FITTED_DICE:
            log.info(f"Fold {fold} keeps to its labelled cases for now, as its Dice on them is only {fit:.2f}.")
        else:
            # Where the budget lasts for only some of the scans, each round takes the next ones.
            turn = np.roll(sorted(scans, key=digest), -index * settings.scans)[: settings.scans].tolist()
            ranked = teacher.pseudo_labels(turn, _pseudo_label_folder(experiment, fold))
            if trusted := ranked[: math.ceil(TRUSTED_SHARE * len(ranked))]:
                jobs = {name: _student(job, [scan[name] for scan in trusted]) for name, job in jobs.items()}
    return [(job, experiment.checkpoint(fold, name, index)) for name, job in jobs.items()]


def _student(job: Job, pseudo_labelled: list[CachedCase]) -> Job:
    """A network learns from its own contours only if it must find them again in a harder view."""
    usual = job.plan.augmentation
    harder = usual.model_copy(update={"gain": usual.gain**2, "offset": 2 * usual.offset, "noise": 2 * usual.noise})
    repeats = len(pseudo_labelled) * LABELLED_SHARE / (1 - LABELLED_SHARE) / len(job.training)
    training = list(job.training) * max(round(repeats), 1) + pseudo_labelled
    return replace(job, plan=job.plan.model_copy(update={"augmentation": harder}), training=training)


def _pseudo_label_folder(experiment: Experiment, fold: str) -> Path:
    return experiment.folder / "cache" / f"pseudo_labels_{fold}"


def keeping_largest(fingerprint: Fingerprint) -> Postprocessing:
    """Keep the largest component of each label that is in one piece in the labelled cases."""
    whole = {name for name, summary in fingerprint.labels.items() if summary.single_lesion}
    names = fingerprint.label_set.names
    steps = (LabelSteps(name=name, steps=(KeepLargest(),) if name in whole else ()) for name in names)
    return Postprocessing(labels=tuple(steps))


class Teacher:
    """A fold's networks, with the weights that their jobs start from."""

    def __init__(self, experiment: Experiment, jobs: Mapping[str, Job], device: Device) -> None:
        self._experiment, self._device, self._labels = experiment, device, experiment.origin.labels
        plan, labels = experiment.plan, self._labels
        networks = {name: [load_network(job.first_weights, job.plan, labels, device)] for name, job in jobs.items()}
        self._predictor = Predictor(networks, plan, labels, device, (), False, SLICE_SHARE if plan.slices else 0)
        self._postprocessing = keeping_largest(experiment.fingerprint)

    def dice(self, case_ids: Sequence[str]) -> float:
        """Score some of these labelled cases."""
        data, chosen = self._experiment.dataset, sorted(case_ids, key=digest)[:CASES_FOR_FIT]
        scores = (
            case_dice(read_case(data, case)[1], self._contour(case.id)[0], self._labels)
            for case in data.cases
            if case.id in chosen
        )
        return mean_over_labels(scores) or 0

    def pseudo_labels(self, scans: Sequence[str], folder: Path) -> list[dict[str, CachedCase]]:
        """Contour the scans, and give each on every network's grid, the surest first."""

        def store(scan: str) -> tuple[float, dict[str, CachedCase]]:
            (label_map, agreement), cases = self._contour(scan), {}
            for name, stage in self._experiment.plan.networks.items():
                source = self._experiment.cache.case(scan, stage)
                cases[name] = CachedCase(folder / f"{digest((scan, name))}.case", source.folder)
                classes = label_to_network(label_map, self._labels, source.placement)
                cases[name].write(source.image, classes, source.placement, self._labels)
            progress.advance()
            return agreement, cases

        workers, threads = self._device.lanes(min(len(scans), case_workers()))
        with Progress("Contouring unlabelled scans", len(scans)) as progress, torch_threads(threads):
            results = list(parallel_map(store, scans, workers))
        # An empty contour has no agreement, and is as likely to be a miss as a healthy scan.
        return [cases for agreement, cases in sorted(results, key=lambda result: -result[0]) if agreement > 0]

    def _contour(self, case_id: str) -> tuple[np.ndarray, float]:
        """Give the label map, and how well the probabilities agree with it."""
        raw_prediction = self._predictor(self._experiment.cache.prepared(case_id))
        label_map = raw_prediction.contour(self._postprocessing, self._labels)[0]
        return label_map, float(np.mean(raw_prediction.agreements(self._labels)))
