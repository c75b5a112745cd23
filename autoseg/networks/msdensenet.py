"""MSDenseNet (Soomro et al. 2019): dense paths side by side at several scales, each feeding the next coarser one."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from autoseg.networks.blocks import POINT, Head, Unit, growth_rate, stem, upsampling
from autoseg.plans import Level


class MSDenseNet(nn.Module):
    def __init__(self, channels: int, outputs: int, levels: Sequence[Level]) -> None:
        super().__init__()
        # A first level without layers has no path here: the stem strides past it.
        skipped = int(levels[0].layers == 0)
        stem_stride = [math.prod(level.stride[axis] for level in levels[: skipped + 1]) for axis in range(3)]
        self.scales = scales = levels[skipped:]
        growths = [growth_rate(scale.width / 4) for scale in scales]
        self.stem = stem(channels, growths[0], scales[0].kernel, stem_stride)
        widths = [growths[0]] * len(scales)
        self.paths = nn.ModuleList(nn.ModuleList() for _ in scales)
        for _ in range(1 + max(scale.layers for scale in scales)):
            for index, (path, scale) in enumerate(zip(self.paths, scales, strict=True)):
                widths[index] += growths[index - 1] if index else 0
                path.append(Unit(widths[index], growths[index], scale.kernel))  # type: ignore[operator]
                widths[index] += growths[index]
        self.ups = nn.ModuleList(
            upsampling(coarse.width, fine.width, coarse.stride) for fine, coarse in pairwise(scales)
        )
        self.merges = nn.ModuleList(
            Unit(width + (scale.width if index < len(self.ups) else 0), scale.width, POINT)
            for index, (width, scale) in enumerate(zip(widths, scales, strict=True))
        )
        self.head = Head(scales[0].width, outputs, scales[0].kernel, stem_stride)

    def forward(self, image: Tensor) -> Tensor:
        features = [self.stem(image)]
        for scale in self.scales[1:]:
            features.append(functional.max_pool3d(features[-1], scale.stride))
        for layers in zip(*self.paths, strict=True):
            new = layers[0](features[0])
            features[0] = torch.cat([features[0], new], dim=1)
            for index in range(1, len(layers)):
                fed = torch.cat([features[index], functional.max_pool3d(new, self.scales[index].stride)], dim=1)
                new = layers[index](fed)
                features[index] = torch.cat([fed, new], dim=1)
        maps = self.merges[-1](features[-1])
        for index in reversed(range(len(self.ups))):
            maps = self.merges[index](torch.cat([features[index], self.ups[index](maps)], dim=1))
        return self.head(maps)
