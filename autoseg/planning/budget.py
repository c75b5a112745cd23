"""Divides a time budget between training and all else that `autoseg_train` does."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from autoseg.planning.fingerprint import Fingerprint, medians
from autoseg.planning.folds import Split
from autoseg.planning.rules import MINUTE_OF_WORK
from autoseg.plans import LOCATOR, Plan
from autoseg.progress import duration

ROUND_BUDGETS = (120, 300, 600, 1200, 1800, 3600)
FEWEST_STEPS = 40
START_SECONDS = 3
SPENT_SHARE = 0.96
"""The rest is slack, for a machine that runs a little slower later on."""
FORWARD_SHARE = 0.25
"""What predicting a voxel costs, against training on it."""
MIRRORING_SHARE = 0.05
"""The most of a budget that trying test-time mirroring may take."""


def default_budget(fingerprint: Fingerprint, folds: int, voxels_per_second: float) -> float:
    """About the time in which this device would see every scan's surroundings of a lesion a hundred times."""
    voxels = min(float(medians(fingerprint.shape).prod()), 3e5)
    work = max(100 * voxels * len(fingerprint.cases) ** 0.7, MINUTE_OF_WORK)
    return min(ROUND_BUDGETS, key=lambda budget: abs(math.log(budget * voxels_per_second / (folds * work))))


@dataclass(frozen=True)
class Timing:
    seconds_per_step: dict[str, float]
    """By network, with all the folds that run side by side counted in."""
    cores: int


def fit_to_budget(plan: Plan, budget: float, timing: Timing, fingerprint: Fingerprint, splits: Sequence[Split]) -> Plan:
    """The plan with the step counts that fill the budget, or with the fewest that are any use."""
    networks = plan.networks
    held_out = [fingerprint.cases[case] for split in splits for case in split.val]

    def pass_seconds(name: str) -> float:
        stage = networks[name]
        patch = np.array(stage.patch_size)
        voxels = [np.maximum(np.divide(case.body_mm, stage.spacing) + 4, patch).prod() for case in held_out]
        if plan.locator and name != LOCATOR:
            voxels = [4 * patch.prod()] * len(held_out)
        return FORWARD_SHARE * timing.seconds_per_step[name] * sum(voxels) / (stage.batch_size * patch.prod())

    plain = sum(map(pass_seconds, networks))
    mirrored = sum(pass_seconds(name) * (1 if name == LOCATOR else 2 ** len(plan.mirror_axes)) for name in networks)
    update: dict[str, object] = {}
    reasons = dict(plan.reasons)
    if not plan.mirror_axes or mirrored > MIRRORING_SHARE * budget:
        mirrored, update["test_mirror_axes"] = 0, ()
        reasons["test_mirror_axes"] = "too slow for this budget" if plan.mirror_axes else "no axis is mirrored"
    update["selection_seconds"] = selection = round(0.025 * budget * timing.cores, 1)
    scoring = sum(0.015 + 5e-8 * math.prod(case.shape) for case in held_out) / timing.cores**0.7
    overhead = START_SECONDS + plain * len(plan.architectures) + mirrored + 0.5 * selection / timing.cores + scoring

    # The two architectures get equal time, and a locator keeps the share that the draft gave it.
    draft_seconds = {name: stage.steps * timing.seconds_per_step[name] for name, stage in networks.items()}
    main_step = timing.seconds_per_step[plan.architecture]
    per_main_step = len(splits) * sum(draft_seconds.values()) / plan.steps
    steps = int((SPENT_SHARE * budget - overhead) / per_main_step)
    reasons["steps"] = f"per fold: what fits in {duration(budget)} at {main_step * 1000:.3g} ms a step"
    if steps < FEWEST_STEPS:
        steps, asked = FEWEST_STEPS, budget
        budget = math.ceil((overhead + steps * per_main_step) / SPENT_SHARE)
        reasons["steps"] = (
            f"the fewest that can learn: {duration(asked)} is too short, so it is stretched to {duration(budget)}"
        )
    return with_steps(plan.model_copy(update={**update, "budget_seconds": budget, "reasons": reasons}), steps)


def with_steps(plan: Plan, steps: int) -> Plan:
    """A locator's step count changes in proportion."""
    locator = plan.locator and plan.locator.model_copy(
        update={"steps": max(round(plan.locator.steps * steps / plan.steps), 1)}
    )
    return plan.model_copy(update={"steps": steps, "locator": locator})


def draft_for_steps(draft: Callable[[float], Plan], steps: int) -> Plan:
    """The plan of the smallest budget that would run to about `steps`."""
    for tier in range(-6, 20):
        plan = draft(MINUTE_OF_WORK * 2.0**tier)
        if plan.steps * 1.2 >= steps:
            break
    return with_steps(plan.model_copy(update={"reasons": {**plan.reasons, "steps": "per fold, as asked"}}), steps)
