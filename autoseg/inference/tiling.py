"""Runs a network over a volume: whole where it fits, in Gaussian-blended tiles where it does not."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from autoseg.plans import Stage

OVERLAP = 0.5


def tile_size(shape: Sequence[int], stage: Stage, most_voxels: int) -> tuple[int, ...]:
    """The whole volume, rounded up to the network's stride, or the largest tile that `most_voxels` allows.

    No side is shorter than the training patch's, so the network never meets less context than it learned with.
    """
    strides, least = np.array(stage.total_stride), np.array(stage.patch_size)
    size = np.maximum(-(-np.array(shape) // strides) * strides, least)
    while size.prod() > most_voxels and (size > least).any():
        axis = np.argmax(size / least)
        size[axis] -= strides[axis]
    return tuple(size.tolist())


def tile_starts(length: int, tile: int, patch: int) -> list[int]:
    """Evenly spread starts, with neighbours overlapping by at least half a training patch."""
    count = 1 + math.ceil((length - tile) / (tile - int(patch * OVERLAP)))
    return np.linspace(0, length - tile, count).round().astype(int).tolist()


def predict_tiled(
    predict: Callable[[Tensor], Tensor],
    image: Tensor,
    stage: Stage,
    most_voxels: int,
    on_progress: Callable[[float], None] = lambda share: None,
) -> Tensor:
    """`predict`'s maps for a (channel, depth, height, width) image of any size."""
    shape = image.shape[1:]
    tile = tile_size(shape, stage, most_voxels)
    spare = [max(side - length, 0) for side, length in zip(tile, shape, strict=True)]
    padded = functional.pad(image, [amount for extra in reversed(spare) for amount in (extra // 2, extra - extra // 2)])
    inside = (slice(None), *(slice(extra // 2, extra // 2 + n) for extra, n in zip(spare, shape, strict=True)))
    starts = [tile_starts(*sizes) for sizes in zip(padded.shape[1:], tile, stage.patch_size, strict=True)]
    count = math.prod(map(len, starts))
    if count == 1:
        maps = predict(padded)
        on_progress(1)
        return maps[inside]

    # Each axis's weights are normalised alone; their product then sums to one without a volume of sums.
    blends = [_blend(axis_starts, side) for axis_starts, side in zip(starts, tile, strict=True)]
    total = None
    for corner in itertools.product(*starts):
        box = (slice(None), *(slice(start, start + side) for start, side in zip(corner, tile, strict=True)))
        maps = predict(padded[box])
        if total is None:
            total = torch.zeros(len(maps), *padded.shape[1:])
        depth, height, width = (blend[start] for blend, start in zip(blends, corner, strict=True))
        total[box].addcmul_(maps, depth[:, None, None] * height[:, None] * width)
        on_progress(1 / count)
    assert total is not None
    return total[inside]


def _blend(starts: Sequence[int], side: int) -> dict[int, Tensor]:
    bell = torch.exp(-0.5 * ((torch.arange(side) - (side - 1) / 2) / (side / 8)) ** 2)
    sums = torch.zeros(starts[-1] + side)
    for start in starts:
        sums[start : start + side] += bell
    return {start: bell / sums[start : start + side] for start in starts}
