"""Reasons to take a second look at a contour."""

from collections.abc import Sequence

import numpy as np

from autoseg.geometry import AXES, Grid
from autoseg.plans import Normalisation
from autoseg.preprocessing.intensity import looks_hounsfield, percentiles
from autoseg.storage import Record

LEARNED_NOTHING_DICE = 0.1
SPACING_FACTOR = 2
BRIGHTNESS_FACTOR = 4

Range = tuple[float, float]


class Experience(Record):
    """The ranges that the training scans spanned."""

    spacing_mm: tuple[Range, Range, Range]
    brightest: tuple[Range, ...]
    """Of each channel's 99.5th percentile."""
    hounsfield: tuple[bool, ...]
    """Whether any scan of each channel looked like CT."""


def input_flags(
    channels: Sequence[np.ndarray], grid: Grid, names: Sequence[str], rules: Sequence[Normalisation], known: Experience
) -> list[str]:
    flags = []
    for channel, name, rule, (dimmest, brightest), seen_ct in zip(
        channels, names, rules, known.brightest, known.hounsfield, strict=True
    ):
        levels = percentiles(channel)
        if channel.min() == channel.max() or levels[0] == levels[-1]:
            flags.append(f"{name} is blank")
        elif rule.scheme == "hounsfield" and not looks_hounsfield(levels, declared_ct=True):
            flags.append(f"{name} is not in Hounsfield units, as the training scans were")
        elif not seen_ct and looks_hounsfield(levels, declared_ct=False):
            flags.append(f"{name} looks like CT, and the training scans did not")
        elif rule.scheme == "fixed" and not dimmest / BRIGHTNESS_FACTOR <= levels[-1] <= brightest * BRIGHTNESS_FACTOR:
            flags.append(f"{name} reaches {levels[-1]:.3g}, and the training scans {dimmest:.3g} to {brightest:.3g}")
    for axis, spacing, size, (finest, coarsest) in zip(
        AXES, grid.spacing_mm, grid.shape, known.spacing_mm, strict=True
    ):
        if size > 1 and not finest / SPACING_FACTOR**2 <= spacing <= coarsest * SPACING_FACTOR:
            flags.append(f"{axis} spacing is {spacing:.3g} mm, and was {finest:.3g} to {coarsest:.3g} mm in training")
    return flags
