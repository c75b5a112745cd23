"""The planner's rules for a generation that fine-tunes trained weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from autoseg.core.geometry import AXES
from autoseg.core.plans import Normalisation, Plan, Restart
from autoseg.planning.budget import with_steps
from autoseg.planning.fingerprint import Fingerprint
from autoseg.planning.rules import MOST_FROZEN_STEPS, MSDENSENET_COST
from autoseg.planning.slice_network import FROZEN_SAVING, PIXEL_COST
from autoseg.planning.topology import WIDTHS

NETWORKS = (
    "spacing", "patch_size", "batch_size", "architecture", "second_architecture", "levels", "start", "slices",
    "locator", "steps",
)  # fmt: skip
"""The settings that trained weights are tied to, and the step count that the other networks' are in proportion to."""


def compute_of(plan: Plan) -> float:
    """About what a fold's training costs, in voxels of the standard network."""

    def cost(stage: Plan) -> float:
        if stage.wiring.encoder:
            return PIXEL_COST / (FROZEN_SAVING if stage.wiring.frozen_levels else 1)
        first, family = stage.levels[0], MSDENSENET_COST if stage.architecture == "msdensenet" else 1
        return family * (first.width / WIDTHS[0]) ** 2 / math.sqrt(math.prod(first.stride))

    return sum(s.steps * s.batch_size * math.prod(s.patch_size) * cost(s) for s in plan.networks.values())


def stays_frozen(stage: Plan) -> bool:
    """Tell whether a trained network goes on with its frozen statistics, since a batch's own would set it back."""
    return stage.frozen_norm_share > 0 and stage.steps <= MOST_FROZEN_STEPS


def suits(old: Normalisation, new: Normalisation) -> bool:
    """Tell whether the old normalisation suits the new scans. A fixed scale ten times off is in another unit."""
    return old.scheme.endswith("zscore") or (old.scheme == new.scheme and 0.1 < old.scale / new.scale < 10)


def same_networks(old: Plan, new: Plan) -> bool:
    """Tell whether the old networks would work under the new plan, as they are or widened."""

    def shape(stage: Plan) -> object:
        return [level.model_dump(exclude={"dropout", "width", "layers"}) for level in stage.levels], stage.normalisation

    def holds(before: Plan, now: Plan) -> bool:
        return (
            shape(before) == shape(now)
            and all(a.width <= b.width and a.layers <= b.layers for a, b in zip(before.levels, now.levels, strict=True))
            and np.allclose(before.spacing, now.spacing, rtol=0.15)
        )

    return old.networks.keys() == new.networks.keys() and all(
        holds(stage, new.networks[name]) for name, stage in old.networks.items()
    )


def following_data(plan: Plan, before: Fingerprint, now: Fingerprint) -> Plan:
    """Change what no plan may keep: mirroring that confuses a new label's side, and which channels may be missing."""
    sided = {axis for name, label in now.labels.items() if name not in before.labels for axis in label.sides}
    changes: dict[str, object] = {"mirror_axes": tuple(axis for axis in plan.mirror_axes if AXES[axis] not in sided)}
    if changes["mirror_axes"] != plan.mirror_axes:
        changes["reasons"] = plan.reasons | {"mirror_axes": "as before, but not where a new label is tied to a side"}
    optional = [tuple(index for index, each in enumerate(facts.channels) if each.optional) for facts in (before, now)]
    if optional[0] != optional[1]:
        changes["optional_channels"] = optional[1]
    return plan.model_copy(update=changes)


@dataclass(frozen=True)
class Growth:
    old: Plan
    earlier_compute: float
    """That of all generations so far."""
    keeps_plan: bool
    same_labels: bool

    def draft(self, from_scratch: Callable[[float, float], Plan], compute: float, most_step_voxels: float) -> Plan:
        """Draft the plan that all the compute so far and `compute` would buy at once, with the steps for `compute`
        alone."""
        old = plan = self.old
        if not self.keeps_plan:
            plan = from_scratch(self.earlier_compute + compute, most_step_voxels)
            rules = zip(old.normalisation, plan.normalisation, strict=True)
            kept: dict[str, object] = {"normalisation": tuple(a if suits(a, b) else b for a, b in rules)}
            # Another grid or network may cost part of what was learned, which only a longer run wins back.
            if compute < self.earlier_compute:
                kept |= {name: getattr(old, name) for name in NETWORKS}
                rotation = {"rotation_degrees": old.augmentation.rotation_degrees}
                kept["augmentation"] = plan.augmentation.model_copy(update=rotation)
            reasons = {name: old.reasons[name] for name in kept if name in old.reasons}
            plan = plan.model_copy(update={**kept, "reasons": plan.reasons | reasons})
        plan = plan.model_copy(update={"seed": old.seed + 1, "budget_seconds": None})
        return with_steps(plan, max(round(plan.steps * compute / compute_of(plan)), 1))

    def with_restart(self, plan: Plan) -> Plan:
        """A short run cannot settle again after a high learning rate, so the rate follows its share of all the
        compute."""
        share = compute_of(plan) / (compute_of(plan) + self.earlier_compute)
        rate_share = float(f"{math.sqrt(share):.2g}") if self.same_labels else 1
        restart = Restart(rate_share=rate_share, ready=self.same_labels and same_networks(self.old, plan))
        weights = "its own weights" if restart.ready else "those of its weights that fit the new networks"
        reason = f"each fold fine-tunes {weights}, and this run is {share:.0%} of all its training"
        if self.keeps_plan:
            reason += "; only the plan's length changes, as it is not this planner's own, unedited"
        return plan.model_copy(update={"restart": restart, "reasons": plan.reasons | {"restart": reason}})
