"""The ways in which a scan is unlike the training scans."""

from collections.abc import Sequence

import numpy as np

from autoseg.core.geometry import Grid, Orientation
from autoseg.core.plans import Plan
from autoseg.data.cases import Scan
from autoseg.io.header import NO_ORIENTATION
from autoseg.preprocessing.intensity import PERCENTILES, is_blank, looks_hounsfield, percentiles, thinned
from autoseg.quality.statistics import TrainingStatistics

SPACING_FACTOR = 2
BRIGHTNESS_FACTOR = 4
EXTENT_FACTOR = 1.5
NOISE_FACTOR = 2
MEDIAN_SHIFT = 0.15
BACKGROUND_PLACE = 0.05
"""A median this dark is background, and leaps to tissue in a scan with a little less of that."""


def reading_flags(scan: Scan, known: TrainingStatistics) -> list[str]:
    """Give the reader's doubts, less the assumptions that the model learned under."""
    flags = [flag for flag in scan.flags if not flag.endswith(known.assumptions)]
    if NO_ORIENTATION in known.assumptions and known.stored_orientation not in (None, Orientation.of(scan.header.grid)):
        flags.append("its header turns or mirrors it, and the training scans stated no orientation, so they may differ")
    return flags


def median_place(levels: Sequence[float]) -> float:
    """Where a scan's median lies between its darkest and brightest `percentiles`, whatever their unit."""
    return (levels[PERCENTILES.index(50)] - levels[0]) / ((levels[-1] - levels[0]) or 1)


def noise_level(channel: np.ndarray) -> float:
    """Return the share of the variance that lies between neighbouring voxels: 1 for noise, near 0 for a blur."""

    def sample(values: np.ndarray) -> np.ndarray:
        return thinned(np.asarray(values), 4000).astype(np.float32)

    turned = [channel.swapaxes(0, axis) for axis in range(3) if channel.shape[axis] > 1]
    steps = [np.square(sample(values[1:]) - sample(values[:-1])).mean() for values in turned]
    variance = float(sample(channel).var())
    return float(np.mean(steps)) / 2 / variance if variance else 0.0


def texture_flags(image: np.ndarray, names: Sequence[str], known: TrainingStatistics, slack: float = 1) -> list[str]:
    factor = slack * NOISE_FACTOR
    return [
        f"{name} is far {'noisier' if own > roughest else 'smoother'} than the training scans"
        for name, own, (smoothest, roughest) in zip(names, map(noise_level, image), known.grain, strict=True)
        if own and not smoothest / factor <= own <= roughest * factor
    ]


def input_flags(
    channels: Sequence[np.ndarray],
    grid: Grid,
    names: Sequence[str],
    plan: Plan,
    known: TrainingStatistics,
    slack: float = 1,
) -> list[str]:
    """Say how a scan is unlike the training scans. `slack` multiplies the tolerances of its histogram and geometry."""
    flags, optional = [], [names[index] for index in plan.optional_channels]
    for channel, name, rule, (dimmest, brightest), (low, high), seen_ct in zip(
        channels, names, plan.normalisation, known.brightest, known.median_place, known.hounsfield, strict=True
    ):
        levels, shift = percentiles(channel), slack * MEDIAN_SHIFT * (2 if low < BACKGROUND_PLACE else 1)
        if levels[0] == levels[-1]:
            if name not in optional or not is_blank(channel) or all(map(is_blank, channels)):
                flags.append(f"{name} is blank")
        elif rule.scheme == "hounsfield" and not looks_hounsfield(levels, declared_ct=True):
            flags.append(f"{name} is not in Hounsfield units, as the training scans were")
        elif not seen_ct and looks_hounsfield(levels, declared_ct=True):
            flags.append(f"{name} looks like CT, and the training scans did not")
        elif rule.scheme == "fixed" and not dimmest / BRIGHTNESS_FACTOR <= levels[-1] <= brightest * BRIGHTNESS_FACTOR:
            flags.append(f"{name} reaches {levels[-1]:.3g}, and the training scans {dimmest:.3g} to {brightest:.3g}")
        elif not low - shift <= median_place(levels) <= high + shift:
            flags.append(f"{name} has a histogram unlike the training scans'")
    axes, unit = grid.units.axes, grid.units.length
    for index, axis in enumerate(axes):
        spacing, (finest, coarsest) = grid.spacing_mm[index], known.spacing_mm[index]
        extent, (shortest, longest) = spacing * grid.shape[index], known.extent_mm[index]
        if (
            grid.shape[index] > 1
            and not finest / SPACING_FACTOR**2 / slack <= spacing <= coarsest * SPACING_FACTOR * slack
        ):
            flags.append(
                f"{axis} spacing is {spacing:.3g} {unit}, and was {finest:.3g} to {coarsest:.3g} {unit} in training"
            )
        if not shortest / 2 / slack <= extent <= longest * EXTENT_FACTOR * slack:
            flags.append(
                f"{axis} extent is {extent:.0f} {unit}, and was {shortest:.0f} to {longest:.0f} {unit} in training"
            )
    own, planned = np.array(grid.spacing_mm), np.array(plan.spacing)
    if (
        min(grid.shape) > 1
        and own[own.argmax()] > 2 * own[planned.argmax()]
        and planned.max() > 2 * planned[own.argmax()]
    ):
        flags.append(f"its slices are stacked {axes[own.argmax()]}, and the model's {axes[planned.argmax()]}")
    return flags
