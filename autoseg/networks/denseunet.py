"""DenseUnet (Yousefi et al. 2018): dense blocks along a contracting and an expanding path."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from autoseg.networks.blocks import DenseBlock, Head, Unit, stem, upsampling
from autoseg.plans import Level


class DenseUnet(nn.Module):
    def __init__(self, channels: int, outputs: int, levels: Sequence[Level]) -> None:
        super().__init__()
        first = levels[0]
        entries = [stem(channels, first.width, first.kernel, first.stride)]
        entries += [Unit(fine.width, coarse.width, coarse.stride, coarse.stride) for fine, coarse in pairwise(levels)]
        self.contracting = nn.ModuleList(
            nn.Sequential(entry, DenseBlock(level.width, level.width, level.kernel, level.layers))
            if level.layers
            else entry
            for entry, level in zip(entries, levels, strict=True)
        )
        self.expanding = nn.ModuleList(_Ascent(coarse, fine) for fine, coarse in reversed(list(pairwise(levels))))
        self.head = Head(first.width, outputs, first.kernel, first.stride)

    def forward(self, maps: Tensor) -> Tensor:
        skips = []
        for level in self.contracting:
            maps = level(maps)
            skips.append(maps)
        for ascent, skip in zip(self.expanding, reversed(skips[:-1]), strict=True):
            maps = ascent(maps, skip)
        return self.head(maps)


class _Ascent(nn.Module):
    """A level without dense layers adds its skip instead of appending it, which halves its one convolution."""

    def __init__(self, coarse: Level, fine: Level) -> None:
        super().__init__()
        self.dense = fine.layers > 0
        self.up = upsampling(coarse.width, fine.width, coarse.stride)
        self.merge = (
            DenseBlock(2 * fine.width, fine.width, fine.kernel, (fine.layers + 1) // 2)
            if self.dense
            else Unit(fine.width, fine.width, fine.kernel)
        )

    def forward(self, maps: Tensor, skip: Tensor) -> Tensor:
        raised = self.up(maps)
        return self.merge(torch.cat([raised, skip], dim=1) if self.dense else raised + skip)
