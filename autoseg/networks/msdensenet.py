"""MSDenseNet (Soomro et al. 2019): dense paths side by side at several scales, each feeding the next coarser one."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from autoseg.core.network_config import Block, Level, NetworkConfig, total_stride
from autoseg.networks.blocks import (
    POINT,
    DenseBlock,
    Head,
    Network,
    activated_upsampling,
    growth_rate,
    layer,
    stem,
    transition,
    upsampling,
)


class MSDenseNet(Network):
    """An MSDenseNet, in which each scale has an opening layer and then its level's `layers`."""

    def __init__(self, channels: int, outputs: int, levels: Sequence[Level], config: NetworkConfig) -> None:
        super().__init__()
        # A first level without layers has no path here: the stem strides past it.
        skipped = int(levels[0].layers == 0)
        stem_stride = total_stride(levels[: skipped + 1])
        self.scales = scales = levels[skipped:]
        self._skips = config.skips
        growths = [scale.growth or growth_rate(scale.width / 4) for scale in scales]
        widths = [config.stem or growths[0]] * len(scales)
        self.stem = stem(channels, widths[0], scales[0].kernel, stem_stride)
        paths = [nn.ModuleList() for _ in scales]
        self.paths = nn.ModuleList(paths)
        # Without skips, a layer counts only if the next coarser path is still there to take it.
        self._depths = [1 + scale.layers for scale in scales]
        for index in reversed(range(len(scales) - 1)) if not config.skips else ():
            self._depths[index] = min(self._depths[index : index + 2])
        for depth in range(max(self._depths)):
            for index, scale in enumerate(scales):
                if depth < self._depths[index]:
                    widths[index] += growths[index - 1] if index and depth < self._depths[index - 1] else 0
                    paths[index].append(layer(widths[index], growths[index], scale, config, scale.bottleneck))
                    widths[index] += growths[index]
        upsampled = [scale.raised or scale.width for scale in scales[:-1]]
        self.ups = nn.ModuleList(
            upsampling(coarse.width, channel_count, coarse.stride)
            for channel_count, coarse in zip(upsampled, scales[1:], strict=True)
        )
        merged = [width + up if config.skips else up for width, up in zip(widths, upsampled, strict=False)] + widths[
            -1:
        ]
        self.merges = nn.ModuleList(_merge(*pair, config) for pair in zip(merged, scales, strict=True))
        self.head = (
            Head(scales[0].width, outputs, POINT if scales[0].merging_layers else scales[0].kernel, stem_stride)
            if config.sub_voxel
            else nn.Sequential(
                activated_upsampling(scales[0].width, levels[0].width, stem_stride), Head(levels[0].width, outputs)
            )
        )

    def forward(self, image: Tensor) -> Tensor:
        features = [self.stem(image)]
        for scale in self.scales[1:]:
            features.append(functional.max_pool3d(features[-1], scale.stride))
        for depth in range(max(self._depths)):
            new = None
            for index, path in enumerate(self.paths):
                if depth >= self._depths[index]:
                    new = None
                    continue
                fed = features[index]
                if new is not None:
                    fed = torch.cat([fed, functional.max_pool3d(new, self.scales[index].stride)], dim=1)
                new = path[depth](fed)  # type: ignore[index]
                features[index] = torch.cat([fed, new], dim=1)
        feature_maps = self.merges[-1](features[-1])
        for index in reversed(range(len(self.ups))):
            feature_maps = self.ups[index](feature_maps)
            feature_maps = self.merges[index](
                torch.cat([features[index], feature_maps], dim=1) if self._skips else feature_maps
            )
        return self.head(feature_maps)


def _merge(inputs: int, scale: Level, config: NetworkConfig) -> nn.Module:
    merge = transition(inputs, scale.width, config)
    if not scale.merging_layers:
        return merge
    block = Block(width=scale.width, layers=scale.merging_layers, growth=scale.growth)
    return nn.Sequential(merge, DenseBlock(scale.width, block, scale, config))
