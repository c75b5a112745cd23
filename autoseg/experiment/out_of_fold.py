"""Predicts each held-out case with the networks that never saw it, and chooses how the model will predict."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save

from autoseg.core.plans import COARSE, SLICES, Architecture
from autoseg.core.records import Record
from autoseg.core.sparse import Indices, SparseMaps
from autoseg.evaluation.statistics import mean_of_known, paired_test
from autoseg.experiment.folder import Experiment
from autoseg.inference.contouring import RawPrediction
from autoseg.inference.ensemble import load_network
from autoseg.inference.predictor import Predictor, PreparedCase
from autoseg.postprocessing.candidate_evaluation import ScoredPrediction
from autoseg.preprocessing.cache import CachedCase, fractions
from autoseg.runtime.devices import Device, torch_threads
from autoseg.runtime.journal import Journal
from autoseg.runtime.progress import Progress
from autoseg.runtime.resources import case_workers, parallel_map
from autoseg.runtime.storage import digest, file_checksum, write_bytes

SLICE_SHARES = (0.2, 0.8, 0.5)
"""The weights that the slice network is tried with."""


@dataclass(frozen=True)
class HeldOut:
    """One case's out-of-fold probabilities, kept on disk so that memory does not grow with the dataset."""

    fold: str
    case_id: str
    experiment: Experiment
    path: Path

    @cached_property
    def cached(self) -> CachedCase:
        return self.experiment.cache.case(self.case_id, self.experiment.plan.output_stage)

    def raw_prediction(self) -> RawPrediction:
        image, stored = np.asarray(self.cached.image), load_file(self.path)
        maps = SparseMaps(image.shape[1:], len(self.experiment.origin.labels.labels), **stored)
        return RawPrediction(maps, image, self.cached.placement)

    def scored(self, raw_prediction: RawPrediction | None = None) -> ScoredPrediction:
        labels, classes = self.experiment.origin.labels, np.asarray(self.cached.classes)

        def reference(label: int, indices: Indices) -> np.ndarray:
            return fractions(classes[:, indices[0], indices[1], indices[2]], labels, label)

        return ScoredPrediction(
            (raw_prediction or self.raw_prediction()).soft(labels), reference, self.cached.label_voxels
        )


class _Noted(Record):
    checksum: int
    dice: float | None


class Variant(Record):
    """A way to predict: which networks are averaged, and with what test-time augmentation."""

    architectures: tuple[Architecture, ...]
    mirror_axes: tuple[int, ...] = ()
    shifts: bool = False
    slice_share: float = 0

    @property
    def networks(self) -> tuple[str, ...]:
        """The names of the networks that this variant needs, where the plan has them."""
        return (*self.architectures, *([SLICES] if self.slice_share else []), COARSE)


@dataclass(frozen=True)
class Outcome:
    held_out: list[HeldOut]
    scores: np.ndarray
    """Each case's Dice on the network's grid, before post-processing. It is NaN if no label was contoured."""


@dataclass(frozen=True)
class VariantChoice:
    final: Variant
    """Chosen on all held-out cases, for the model."""
    by_fold: dict[str, Variant]
    """Chosen without each fold's patients, to score that fold. A fold that holds out all of them has no entry."""
    tried: dict[Variant, Outcome]
    to_score: list[HeldOut]
    """Each fold's cases, as its own variant predicts them."""

    @property
    def evidence(self) -> dict[str, Any]:
        """The entry `ensemble` of postprocessing.json."""
        scored = {each: each.model_dump() | {"dice": _mean(found.scores)} for each, found in self.tried.items()}
        by_fold = {fold: variant.model_dump() for fold, variant in self.by_fold.items()}
        return {"choice": scored[self.final], "candidates": list(scored.values()), "by_fold": by_fold}


def _mean(dice: np.ndarray) -> float | None:
    return mean_of_known(dice[~np.isnan(dice)])


def best_candidate(scores: np.ndarray) -> int:
    """The row to choose from a table of candidates by cases, whose last row is the mean of all the networks.

    That mean is seldom worse on new cases, so another candidate must beat it by over a standard error.
    """
    gains = scores - scores[-1]
    margins = gains.mean(axis=1) - gains.std(axis=1) / math.sqrt(max(scores.shape[1] - 1, 1))
    return int(margins.argmax()) if margins.max() > 0 else len(scores) - 1


def augmentation_pays(gains: np.ndarray, patients: Sequence[str]) -> bool:
    """Tell whether test-time augmentation gains. It seldom harms, so it needs less proof than post-processing."""
    gain = paired_test(gains, patients)
    return gain.mean >= 0.0005 and 2 * gain.gainers > len(set(patients))


def choose_variant(experiment: Experiment, folds: Sequence[str], device: Device, scratch: Path) -> VariantChoice:
    """The best among the networks and their averages, with test-time augmentation if that pays."""
    plan = experiment.plan
    cases = [(fold, case_id) for fold in folds for case_id in experiment.splits[fold].val]
    patients = np.array([experiment.patients[case_id] for _, case_id in cases])

    def augmented(variant: Variant) -> Variant:
        return variant.model_copy(update={"mirror_axes": plan.tested_mirror_axes, "shifts": plan.test_shifts})

    choices = dict.fromkeys([*((name,) for name in plan.architectures), plan.architectures])
    candidates = [Variant(architectures=architectures) for architectures in choices]
    if plan.slices:
        candidates += [Variant(architectures=plan.architectures, slice_share=share) for share in SLICE_SHARES]
    variants = list(dict.fromkeys([*candidates, *map(augmented, candidates)]))
    tried = _predict(experiment, variants, cases, device, scratch)

    def choose(among: np.ndarray) -> Variant:
        variant = candidates[best_candidate(np.array([tried[each].scores[among] for each in candidates]))]
        gains = tried[augmented(variant)].scores - tried[variant].scores
        return augmented(variant) if augmentation_pays(gains[among], patients[among].tolist()) else variant

    scored = ~np.isnan(tried[candidates[-1]].scores)
    final = choose(scored) if scored.any() else candidates[-1]
    others = {fold: scored & ~np.isin(patients, list(experiment.held_out_patients(fold))) for fold in folds}
    by_fold = {fold: choose(among) for fold, among in others.items() if among.any()}
    to_score = [case for fold in folds for case in tried[by_fold.get(fold, final)].held_out if case.fold == fold]
    return VariantChoice(final, by_fold, tried, to_score)


def fold_predictor(experiment: Experiment, fold: str, variant: Variant, device: Device) -> Predictor:
    return _fold_predictors(experiment, fold, [variant], device)[variant]


def _fold_predictors(
    experiment: Experiment, fold: str, variants: Sequence[Variant], device: Device
) -> dict[Variant, Predictor]:
    plan, labels = experiment.plan, experiment.origin.labels
    networks = {
        name: [load_network(experiment.checkpoint(fold, name).weights(), stage, labels, device)]
        for name, stage in plan.networks.items()
        if any(name in variant.networks for variant in variants)
    }

    def predictor(variant: Variant) -> Predictor:
        own = {name: loaded for name, loaded in networks.items() if name in variant.networks}
        return Predictor(own, plan, labels, device, variant.mirror_axes, variant.shifts, variant.slice_share)

    return {variant: predictor(variant) for variant in variants}


def _predict(
    experiment: Experiment, variants: Sequence[Variant], cases: Sequence[tuple[str, str]], device: Device, scratch: Path
) -> dict[Variant, Outcome]:
    """Predict pairs of a fold and a held-out case's id with each variant. Variants share their networks' passes."""
    predictors = {fold: _fold_predictors(experiment, fold, variants, device) for fold in dict(cases)}
    journals = {variant: Journal(scratch / digest(variant) / "journal", _Noted) for variant in variants}

    def predict_variant(key: tuple[str, str], variant: Variant, case: PreparedCase) -> tuple[HeldOut, float | None]:
        held_out = HeldOut(*key, experiment, path := scratch / digest(variant) / f"{digest(key)}.safetensors")
        if (noted := journals[variant].get(key)) and path.exists() and file_checksum(path) == noted.checksum:
            return held_out, noted.dice
        raw_prediction = predictors[key[0]][variant](case)
        write_bytes(
            path,
            content := save({"keys": raw_prediction.maps.keys, "values": raw_prediction.maps.values}),
            durable=False,
        )
        noted = _Noted(checksum=zlib.crc32(content), dice=_mean(held_out.scored(raw_prediction).dice()))
        return held_out, journals[variant].put(key, noted).dice

    def predict_case(key: tuple[str, str]) -> list[tuple[HeldOut, float | None]]:
        case = experiment.cache.prepared(key[1])
        results = [predict_variant(key, variant, case) for variant in variants]
        progress.advance()
        return results

    workers, threads = device.lanes(min(len(cases), case_workers()))
    with Progress("Validating", len(cases)) as progress, torch_threads(threads):
        by_case = list(parallel_map(predict_case, cases, workers))
    return {
        variant: Outcome([held_out for held_out, _ in results], np.array([dice for _, dice in results], float))
        for variant, results in zip(variants, zip(*by_case, strict=True), strict=True)
    }
