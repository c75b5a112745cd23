"""How much of the patient a network sees, how finely, and through which levels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autoseg.core.network_config import Level

WIDTHS = (16, 32, 64, 96, 128, 160, 192)


@dataclass(frozen=True)
class Layout:
    spacing: tuple[float, ...]
    patch_size: tuple[int, ...]
    levels: tuple[Level, ...]


def spacing_at(native_mm: np.ndarray, least_mm: float) -> np.ndarray:
    """No finer than `least_mm`, except that an axis which is nearly there is not resampled."""
    return np.where(native_mm * 1.3 >= least_mm, native_mm, least_mm)


def fit_spacing(native_mm: np.ndarray, context_mm: np.ndarray, voxels: float, coarsest_mm: float) -> np.ndarray:
    """The finest spacing at which `voxels` cover the context, but no coarser than `coarsest_mm`."""
    least = float(native_mm.min())
    while (
        np.maximum(context_mm / spacing_at(native_mm, least), 1).prod() > max(voxels, 1) and least * 1.03 <= coarsest_mm
    ):
        least *= 1.03
    return spacing_at(native_mm, float(f"{least:.2g}"))


def fit_patch(spacing: np.ndarray, context_mm: np.ndarray, scan_mm: np.ndarray, voxels: float) -> np.ndarray:
    """The context, shrunk or grown within the scan to about `voxels` voxels."""
    scan, zoom = np.maximum(scan_mm / spacing, 1), float((scan_mm / context_mm).max())
    while (patch := np.clip(zoom * context_mm / spacing, 1, scan)).prod() > voxels:
        zoom /= 1.02
    return patch


def lay_out(
    spacing: np.ndarray, patch: np.ndarray, width: float, layers: int, first_stride: Sequence[int] = (1, 1, 1)
) -> Layout:
    """Levels whose kernels and pooling follow the spacing: an axis waits until the finer ones have caught up."""
    stride = np.array(first_stride)
    size, step = patch / stride, spacing * stride.astype(float)
    levels: list[Level] = []
    for index, base_width in enumerate(WIDTHS):
        if index:
            # The pretrained weights have four levels, which a small patch should have too.
            divisible = size >= (5 if index == 3 else 7)
            if divisible.sum() < 2 and index > 1:
                break
            stride = np.where(divisible & (step < 1.9 * step[divisible].min(initial=np.inf)), 2, 1)
            size, step = size / stride, step * stride
        kernel = np.where((patch >= 1.5) & (step < 2.5 * step[patch >= 1.5].min(initial=np.inf)), 3, 1)
        channel_count = 16 * max(round(base_width * width / 16), 1)
        levels.append(
            Level(stride=stride.tolist(), kernel=kernel.tolist(), width=channel_count, layers=layers if index else 0)
        )
    # Neither architecture has a path at full resolution, and the coarsest one has nothing to merge.
    levels[1:-1] = [level.model_copy(update={"merging_layers": 1}) for level in levels[1:-1]]
    total_stride = np.prod([level.stride for level in levels], axis=0)
    patch_size = np.maximum(np.rint(patch / total_stride), 1).astype(int) * total_stride
    return Layout(tuple(float(f"{mm:.5g}") for mm in spacing), tuple(patch_size.tolist()), tuple(levels))
