"""Reasons to take a second look at a contour."""

from collections.abc import Sequence

import numpy as np

from autoseg.geometry import AXES, Grid
from autoseg.labels import LabelSet
from autoseg.plans import Plan
from autoseg.preprocessing.intensity import looks_hounsfield, percentiles
from autoseg.storage import Record

LEARNED_NOTHING_DICE = 0.1
SPACING_FACTOR = 2
BRIGHTNESS_FACTOR = 4
EXTENT_FACTOR = 1.5
VOLUME_FACTOR = 3

Range = tuple[float, float]


class LabelExperience(Record):
    dice: float | None
    """Out of fold, or on training patches if no case was held out. None if it could not be scored."""
    volume_ml: Range | None
    """None if no case had the label."""
    always_present: bool

    @property
    def unlearned(self) -> bool:
        return self.volume_ml is not None and self.dice is not None and self.dice < LEARNED_NOTHING_DICE


class Experience(Record):
    """The ranges that the training scans spanned."""

    spacing_mm: tuple[Range, Range, Range]
    extent_mm: tuple[Range, Range, Range]
    brightest: tuple[Range, ...]
    """Of each channel's 99.5th percentile."""
    hounsfield: tuple[bool, ...]
    """Whether any scan of each channel looked like CT."""
    labels: tuple[LabelExperience, ...]


def result_flags(volumes_ml: Sequence[float], labels: LabelSet, known: Experience) -> list[str]:
    flags = [] if any(volumes_ml) else ["nothing was found"]
    for volume, label, seen in zip(volumes_ml, labels.labels, known.labels, strict=True):
        least, most = seen.volume_ml or (0, 0)
        if seen.unlearned:
            flags.append(f"the model learned nothing of {label.name}")
        elif volume and not least / VOLUME_FACTOR <= volume <= most * VOLUME_FACTOR:
            flags.append(f"{label.name} has {volume:.3g} ml, and had {least:.3g} to {most:.3g} ml in training")
        elif not volume and seen.always_present and any(volumes_ml):
            flags.append(f"no {label.name} was found, though every training scan had one")
    return flags


def input_flags(
    channels: Sequence[np.ndarray], grid: Grid, names: Sequence[str], plan: Plan, known: Experience
) -> list[str]:
    flags = []
    for channel, name, rule, (dimmest, brightest), seen_ct in zip(
        channels, names, plan.normalisation, known.brightest, known.hounsfield, strict=True
    ):
        levels = percentiles(channel)
        if levels[0] == levels[-1]:
            flags.append(f"{name} is blank")
        elif rule.scheme == "hounsfield" and not looks_hounsfield(levels, declared_ct=True):
            flags.append(f"{name} is not in Hounsfield units, as the training scans were")
        elif not seen_ct and looks_hounsfield(levels, declared_ct=False):
            flags.append(f"{name} looks like CT, and the training scans did not")
        elif rule.scheme == "fixed" and not dimmest / BRIGHTNESS_FACTOR <= levels[-1] <= brightest * BRIGHTNESS_FACTOR:
            flags.append(f"{name} reaches {levels[-1]:.3g}, and the training scans {dimmest:.3g} to {brightest:.3g}")
    for index, axis in enumerate(AXES):
        spacing, (finest, coarsest) = grid.spacing_mm[index], known.spacing_mm[index]
        extent, (shortest, longest) = spacing * grid.shape[index], known.extent_mm[index]
        if grid.shape[index] > 1 and not finest / SPACING_FACTOR**2 <= spacing <= coarsest * SPACING_FACTOR:
            flags.append(f"{axis} spacing is {spacing:.3g} mm, and was {finest:.3g} to {coarsest:.3g} mm in training")
        if not shortest / 2 <= extent <= longest * EXTENT_FACTOR:
            flags.append(f"{axis} extent is {extent:.0f} mm, and was {shortest:.0f} to {longest:.0f} mm in training")
    own, planned = np.array(grid.spacing_mm), np.array(plan.spacing)
    if (
        min(grid.shape) > 1
        and own[own.argmax()] > 2 * own[planned.argmax()]
        and planned.max() > 2 * planned[own.argmax()]
    ):
        flags.append(f"its slices are stacked {AXES[own.argmax()]}, and the model's {AXES[planned.argmax()]}")
    return flags
