"""The second half of planning, which first and later generations share: from data and folds to a folder with a plan."""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from autoseg.core.errors import InputError
from autoseg.core.network_config import Architecture
from autoseg.core.plans import Plan
from autoseg.data.cases import Case
from autoseg.data.dataset import Dataset
from autoseg.data.patients import joined
from autoseg.data.sources import write_sources
from autoseg.experiment.cache import Cache
from autoseg.experiment.cleanup import clear_experiment
from autoseg.experiment.paths import IMAGENET, INIT, ORIGIN
from autoseg.experiment.provenance import CaseOrigin, Origin, UnlabelledOrigin, file_digest, file_stamp, pseudonyms_of
from autoseg.planning.budget import default_budget, draft_for_steps, fit_to_budget, training_seconds, with_steps
from autoseg.planning.fingerprint import Fingerprint
from autoseg.planning.folds import Patients, Split
from autoseg.planning.growth import stays_frozen
from autoseg.planning.overhead import Timing
from autoseg.planning.planner import draft_plan
from autoseg.planning.recipes import Recipe
from autoseg.planning.table import plan_table
from autoseg.planning.unlabelled import choose_self_training
from autoseg.runtime.progress import duration
from autoseg.runtime.resources import case_workers, parallel_map
from autoseg.runtime.storage import read_json, write_bytes, write_json

log = logging.getLogger(__name__)

UNKNOWN_DEVICE_STEP_VOXELS = 4e6
"""What an 8 GB card holds, for plans that are made without the device."""

Draft = Callable[[float, float], Plan]
"""Gives the plan for a fold's compute, and for the most voxels that a step may have."""


@dataclass(frozen=True)
class Blueprint:
    dataset: Dataset
    fingerprint: Fingerprint
    splits: Mapping[str, Split]
    origin: Origin
    folds_reason: str
    may_self_train: bool = True
    encoder: Callable[[], bytes | None] = lambda: None
    """Gives ImageNet's weights, if they can be had."""
    prepare: Callable[[Plan], None] = lambda plan: None
    """Adds the initial weights for this plan to the folder."""
    earlier_compute: float = 0

    @property
    def _fold_cases(self) -> tuple[float, float]:
        training, held_out = np.mean([(len(split.train), len(split.val)) for split in self.splits.values()], axis=0)
        return float(training), float(held_out)

    def drafter(self, architecture: Architecture | None, seed: int, slices: bool) -> Draft:
        imagenet = (lambda: self.encoder() is not None) if slices else None
        return partial(
            draft_plan,
            self.fingerprint,
            architecture=architecture,
            fold_cases=self._fold_cases,
            seed=seed,
            imagenet=imagenet,
        )

    def write(
        self,
        folder: Path,
        draft: Draft,
        recipe: Recipe,
        *,
        steps: int | None,
        budget: float | None,
        device: str,
        timed: Sequence[Split] = (),
        started: float | None = None,
        adjust: Callable[[Plan], Plan] = lambda plan: plan,
    ) -> Plan:
        """Write the experiment, with `steps` a fold or with what fits in `budget` seconds.

        The budget is for the folds `timed`, by default all. It runs from the time `started`, by default from the start
        of training. `adjust` sets what follows from a plan's length.
        """

        def complete(planned: Plan) -> Plan:
            return adjust(self._with_self_training(planned))

        length = steps or (None if budget else recipe.settings.get("steps"))
        if length is None:
            splits = timed or list(self.splits.values())
            planned = adjust(self._for_budget(folder, draft, recipe, complete, splits, budget, device, started))
        else:
            drafted = draft_for_steps(lambda compute: draft(compute, UNKNOWN_DEVICE_STEP_VOXELS), length)
            planned = complete(with_steps(recipe.apply(drafted, self.fingerprint), length))
            source = "as asked" if steps else "the recipe's whole schedule, which --budget would shorten"
            planned = planned.model_copy(update={"reasons": {**planned.reasons, "steps": f"per fold, {source}"}})
            self._lay_out(folder, planned, recipe)
        planned = planned.model_copy(update={"reasons": {**planned.reasons, "folds": self.folds_reason}})
        planned = planned.model_copy(update={"in_pixels": self.dataset.in_pixels})
        write_json(folder / "plan.json", planned)
        log.info(plan_table(planned))
        return planned

    def _with_self_training(self, plan: Plan) -> Plan:
        if not self.origin.unlabelled:
            return plan.model_copy(update={"self_training": None})
        if not self.may_self_train:
            return plan
        usable = [len(self.origin.unlabelled_for(fold, split.val)) for fold, split in self.splits.items()]
        decision = choose_self_training(
            plan, self.fingerprint, self.earlier_compute, self._fold_cases[0], float(np.mean(usable))
        )
        reasons = plan.reasons | {"self_training": decision.reason}
        return plan.model_copy(update={"self_training": decision.value, "reasons": reasons})

    def _lay_out(self, folder: Path, planned: Plan, recipe: Recipe) -> Cache:
        """Write all but plan.json, which marks a whole experiment."""
        needs_imagenet = any(stage.start == "imagenet" for stage in planned.networks.values())
        weights = self.encoder() if needs_imagenet else None
        if needs_imagenet and not weights:
            raise InputError(f"The recipe {recipe.name} needs ImageNet's weights. Name their folder with --pretrained.")
        clear_experiment(folder, keep_cache=_was_begun(folder, self.origin))
        write_json(folder / ORIGIN, self.origin)
        write_sources(folder, self.dataset.cases, self.dataset.left_out)
        write_json(folder / "fingerprint.json", self.fingerprint)
        write_json(folder / "splits.json", [split.model_dump() for split in self.splits.values()])
        self.prepare(planned)
        if weights:
            write_bytes(folder / INIT / IMAGENET, weights)
        cases = Cache(folder / "cache", self.dataset, self.origin.unlabelled)
        cases.fill(planned)
        return cases

    def _for_budget(
        self,
        folder: Path,
        draft: Draft,
        recipe: Recipe,
        complete: Callable[[Plan], Plan],
        splits: Sequence[Split],
        asked: float | None,
        device_name: str,
        started: float | None,
    ) -> Plan:
        from autoseg.planning import probe
        from autoseg.runtime.devices import choose_device
        from autoseg.training.trainer import Job

        fingerprint, device, cores = self.fingerprint, choose_device(device_name), case_workers()
        speed = probe.voxels_per_second(device)
        budget = asked or default_budget(fingerprint, len(splits), speed, cores)
        log.info(f"Planning for {duration(budget)} on {device}.{'' if asked else ' Set another time with --budget.'}")
        compute = training_seconds(budget, fingerprint, splits, cores) * speed / len(splits)
        planned = complete(recipe.apply(draft(compute, probe.most_step_voxels(device, 2 * len(splits))), fingerprint))
        prepared = self._lay_out(folder, planned, recipe)

        trial_seconds = float(np.clip(math.sqrt(budget) / 10, 1, 10))
        trial_cases = splits[0].train[:: math.ceil(len(splits[0].train) / 32)]
        set_up, per_step, per_voxel = {}, {}, {}
        for name, stage in planned.networks.items():
            cases = [prepared.case(case, stage) for case in trial_cases]
            # Steps with frozen normalisation are the quicker, so the commoner kind is timed.
            goes_on = planned.self_training or (planned.restart and planned.restart.ready)
            frozen = float(stage.frozen_norm_share > 0.5 or bool(goes_on and stays_frozen(stage)))
            endless = stage.model_copy(update={"steps": 10**9, "frozen_norm_share": frozen})
            jobs = [
                Job(endless, fingerprint.label_set, lane, cases, cases)
                for lane in range(len(splits) * planned.lanes_per_fold)
            ]
            set_up[name], per_step[name] = probe.time_training(jobs, device, trial_seconds)
            per_voxel[name] = probe.time_prediction(stage, fingerprint.label_set, device)
        reading = probe.time_reading(self.dataset, fingerprint.cases)
        timing = Timing(per_step, per_voxel, cores, sum(set_up.values()), device.is_cuda, probe.host_pace(), reading)
        spent = 0 if started is None else time.monotonic() - started
        left = max(budget - spent, 1) if spent else budget
        fitted = fit_to_budget(planned, left, timing, fingerprint, splits, recipe.settings)
        needed = (fitted.budget_seconds or left) + spent
        if fitted.budget_seconds != left:
            log.warning(f"{duration(budget)} is too short for this dataset; stretched to {duration(needed)}.")
        return fitted.model_copy(update={"budget_seconds": round(needed, 3)})


def describe_origin(
    dataset: Dataset,
    patients: Patients,
    request: str,
    excluded: Sequence[str],
    unlabelled: Mapping[str, UnlabelledOrigin],
) -> Origin:
    assumed, known = joined(patients.assumed), joined(patients.known)

    def describe(case: Case) -> tuple[str, CaseOrigin]:
        return case.id, CaseOrigin(
            patient=assumed[case.id],
            known_patient=known[case.id],
            stamp=file_stamp(case),
            digest=file_digest(case),
        )

    return Origin(
        dataset=dataset.root.resolve(),
        request=request,
        channels=dataset.channels,
        labels=dataset.labels,
        declared_patients=dataset.patients,
        excluded=excluded,
        labels_on_image_grid=dataset.labels_on_image_grid,
        optional_channels=dataset.optional_channels,
        cases=dict(parallel_map(describe, dataset.cases)),
        unlabelled=unlabelled,
        pseudonyms=pseudonyms_of(dataset, (*dataset.cases, *dataset.unlabelled)),
    )


def _was_begun(folder: Path, origin: Origin) -> bool:
    """Whether the folder holds this very planning, stopped before its end."""
    with suppress(InputError):
        return not (folder / "plan.json").exists() and read_json(folder / ORIGIN, Origin, "") == origin
    return False
