"""Puts the rules' decisions together into a plan."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from autoseg.core.plans import Architecture, Plan, SliceNetwork, Stage
from autoseg.planning import rules
from autoseg.planning.fingerprint import Fingerprint
from autoseg.planning.patch_rules import Frame, choose_frames
from autoseg.planning.rules import Decision, Size, times
from autoseg.planning.slice_network import choose_slice_network
from autoseg.planning.topology import Layout, lay_out

COARSE_SHARE = 0.4
"""Of a fold's compute."""
CONVERGED_STEPS, CONVERGED_EPOCHS = 3000, 25
KEPT_IF_IT_PAYS = "tried out of fold, and kept only if it pays"
FIRST_ARCHITECTURE = Decision[Architecture](
    "denseunet", "at equal time it was ahead of MSDenseNet on most of the public sets"
)


def draft_plan(
    fingerprint: Fingerprint,
    compute: float,
    most_step_voxels: float,
    architecture: Architecture | None,
    fold_cases: tuple[float, float],
    seed: int,
    imagenet: Callable[[], bool] | None = None,
) -> Plan:
    """A whole plan for `compute` voxels a fold. Its step counts are estimates, which a timed trial may then replace.

    `fold_cases` are how many cases a fold trains on, and how many it holds out. `imagenet` says whether its
    weights can be had, and is asked only if they would be used. Without it, no slice network is considered.
    """
    draft = partial(_draft, fingerprint, most_step_voxels, architecture, fold_cases, seed, imagenet)
    plan = draft(compute, both=False)
    patch_mm = np.multiply(plan.spacing, plan.patch_size)
    epochs = rules.count_epochs(fingerprint, plan.steps * plan.batch_size, patch_mm, fold_cases[0])
    if architecture or plan.steps < CONVERGED_STEPS or epochs < CONVERGED_EPOCHS:
        return plan
    return draft(compute / (1 + rules.MSDENSENET_COST / plan.lanes_per_fold), both=True)


def _draft(
    fingerprint: Fingerprint,
    most_step_voxels: float,
    architecture: Architecture | None,
    fold_cases: tuple[float, float],
    seed: int,
    imagenet: Callable[[], bool] | None,
    compute: float,
    both: bool,
) -> Plan:
    training_cases, held_out = fold_cases
    # The memory limit is for one channel and one label; about five more channels double what augmentation holds.
    channel_count = len(fingerprint.channels) + len(fingerprint.label_set.labels)
    size = rules.choose_size(compute, most_step_voxels / (1 + (channel_count - 2) / 5))
    # A pass over the held-out scans may cost a quarter of training, and a voxel costs a quarter as much there.
    frame, coarse_stage = choose_frames(fingerprint, size, scan_voxels=compute / size.width**2 / held_out)
    slices = Decision[SliceNetwork | None](None, "the scans are too large to contour at a finer spacing")
    if not imagenet:
        slices = Decision(None, "one network was asked for")
    elif not coarse_stage.value:
        slices = choose_slice_network(fingerprint, frame, size, compute / 2, held_out, imagenet)
    if slices.value:
        compute /= 2
    spacing, patch = frame.spacing, frame.patch
    layout = lay_out(spacing.value, patch.value, size.width, size.layers, frame.stride)
    patch_mm = spacing.value * layout.patch_size
    batch_size = rules.choose_batch_size(layout.patch_size, size)
    steps = _steps(compute * (1 - COARSE_SHARE * bool(coarse_stage.value)), batch_size.value, layout, size)
    epochs = rules.count_epochs(fingerprint, steps * batch_size.value, patch_mm, training_cases)
    family = Decision(architecture, "as asked") if architecture else FIRST_ARCHITECTURE
    normalisation = [rules.choose_normalisation(channel) for channel in fingerprint.channels]
    mirror_axes = rules.choose_mirror_axes(fingerprint, epochs)
    decisions: dict[str, Decision[Any]] = {
        "spacing": Decision(layout.spacing, spacing.reason),
        "normalisation": Decision([d.value for d in normalisation], "; ".join(d.reason for d in normalisation)),
        "skip_air": rules.choose_skip_air(fingerprint),
        "patch_size": Decision(layout.patch_size, f"{times(patch_mm)} mm: {patch.reason}"),
        "batch_size": batch_size,
        "architecture": family,
        "second_architecture": (
            Decision(
                "msdensenet", "one network would converge, so an unlike one is trained too, and judged out of fold"
            )
            if both
            else Decision(None, "as asked" if architecture else "one network still gains from all the steps")
        ),
        "levels": rules.choose_levels(layout.levels, family.value, steps),
        "start": rules.choose_start(size),
        "slices": slices,
        "locator": Decision(
            coarse_stage.value and _coarse_stage(coarse_stage.value, size, compute * COARSE_SHARE), coarse_stage.reason
        ),
        "loss": rules.choose_loss(fingerprint, patch_mm),
        "foreground_share": (
            Decision(0.6, "labels are rare, but the network must also learn to turn false candidates down")
            if coarse_stage.value
            else rules.choose_foreground_share(fingerprint, patch_mm, batch_size.value)
        ),
        "look_alike_share": (
            Decision(0.8, "in scans this large, few patches would meet by chance what looks like a label")
            if coarse_stage.value
            else Decision(0, "patches meet all kinds of tissue by chance")
        ),
        "mirror_axes": mirror_axes,
        "test_mirror_axes": Decision(
            mirror_axes.value, KEPT_IF_IT_PAYS if mirror_axes.value else "no axis is mirrored"
        ),
        "test_shifts": Decision(True, KEPT_IF_IT_PAYS),
        # Few cases seldom show a lesion that runs out of the scan, and a network learns that none does.
        "augmentation": rules.choose_augmentation(
            spacing.value, layout.patch_size, epochs, cuts=len(fingerprint.cases) < rules.MANY_CASES
        ),
        "frozen_norm_share": rules.choose_frozen_norm_share(
            fingerprint, [d.value for d in normalisation], patch_mm, steps
        ),
        "steps": Decision(steps, "estimated"),
    }
    return Plan(
        **{name: decision.value for name, decision in decisions.items()},
        learning_rate=rules.learning_rate(steps),
        weight_decay=0.05,
        optional_channels=[index for index, channel in enumerate(fingerprint.channels) if channel.optional],
        selection_seconds=float(f"{10 * math.sqrt(compute / rules.MINUTE_OF_COMPUTE):.2g}"),
        seed=seed,
        reasons={name: decision.reason for name, decision in decisions.items()},
    )


def _steps(compute: float, batch_size: int, layout: Layout, size: Size) -> int:
    voxels = math.prod(layout.patch_size) / math.sqrt(math.prod(layout.levels[0].stride))
    return max(round(compute / (batch_size * voxels * size.width**2)), 1)


def _coarse_stage(frame: Frame, size: Size, compute: float) -> Stage:
    layout = lay_out(frame.spacing.value, frame.patch.value, size.width, size.layers)
    return Stage(**vars(layout), batch_size=2, steps=_steps(compute, 2, layout, size), foreground_share=0.5)
