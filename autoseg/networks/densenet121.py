"""A DenseUnet for single slices, whose encoder is the first two dense blocks of ImageNet's DenseNet-121."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from autoseg.core.network_config import Level, NetworkConfig
from autoseg.networks.blocks import NORM_MOMENTUM, Activated, Head, Network

STEM_CHANNELS, GROWTH, BOTTLENECK = 64, 32, 128
PUBLISHED_NAMES = {
    "encoder.": "features.",
    ".stem.convolution.": ".conv0.",
    ".stem.norm.": ".norm0.",
    ".bottleneck.convolution.": ".conv1.",
    ".bottleneck.norm.": ".norm2.",
}
"""The parts of the encoder's weights' names that read otherwise in torchvision and timm."""


class DenseNet121Unet(Network):
    """The first three levels are the encoder's stem and blocks, and their widths are the decoder's.

    Any further levels add context below the encoder. The stem always strides, so where the first level has no stride,
    the slices are interpolated to twice their size.
    """

    def __init__(self, channels: int, outputs: int, levels: Sequence[Level], config: NetworkConfig) -> None:
        super().__init__()
        self._slice_axis = 2 + levels[0].kernel.index(1)
        self._interpolates = max(levels[0].stride) == 1
        self.encoder = _Encoder(channels, levels[1].layers, levels[2].layers)
        for part in self.encoder.levels[: config.frozen_levels]:
            part.requires_grad_(False)
        widths = [level.width for level in levels]
        self.skips = nn.ModuleList(_unit(*pair, kernel=1) for pair in zip(self.encoder.widths, widths, strict=False))
        self.deeper = nn.ModuleList(
            nn.Sequential(_unit(above, width, kernel=2, stride=2), _unit(width, width))
            for above, width in pairwise(widths[2:])
        )
        self.ups = nn.ModuleList(
            nn.ConvTranspose2d(below, width, 2, 2, bias=False) for width, below in pairwise(widths)
        )
        self.merges = nn.ModuleList(_unit(width, width) for width in widths[:-1])
        self.head = Head(widths[0], outputs, levels[0].kernel, levels[0].stride)

    def forward(self, image: Tensor) -> Tensor:
        stack = image.movedim(self._slice_axis, 1)
        slices = stack.flatten(0, 1)
        if self._interpolates:
            slices = functional.interpolate(slices, scale_factor=2, mode="bilinear")
        encoded = self.encoder(slices.contiguous(memory_format=torch.channels_last))
        skips = [skip(features) for skip, features in zip(self.skips, encoded, strict=True)]
        for level in self.deeper:
            skips.append(level(skips[-1]))
        features = skips.pop()
        for index in reversed(range(len(skips))):
            features = self.merges[index](self.ups[index](features) + skips[index])
        features = features.unflatten(0, stack.shape[:2]).movedim(1, self._slice_axis)
        return self.head(features.contiguous(memory_format=torch.channels_last_3d))


class _Encoder(nn.Module):
    def __init__(self, channels: int, first_layers: int, second_layers: int) -> None:
        super().__init__()
        first = STEM_CHANNELS + first_layers * GROWTH
        self.widths = STEM_CHANNELS, first, first // 2 + second_layers * GROWTH
        self.stem = _unit(channels, STEM_CHANNELS, kernel=7, stride=2)
        self.denseblock1 = _dense_block(STEM_CHANNELS, first_layers)
        self.transition1 = nn.ModuleDict({"norm": _norm(first), "conv": nn.Conv2d(first, first // 2, 1, bias=False)})
        self.denseblock2 = _dense_block(first // 2, second_layers)

    @property
    def levels(self) -> tuple[nn.Module, ...]:
        return self.stem, self.denseblock1, nn.ModuleList([self.transition1, self.denseblock2])

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        stem = self.stem(image)
        first = self.denseblock1(functional.max_pool2d(stem, 3, 2, 1))
        # Pooling before the pointwise convolution, and not after, gives the same for a quarter of the work.
        pooled = functional.avg_pool2d(self.transition1["norm"](first).relu_(), 2)
        return stem, first, self.denseblock2(self.transition1["conv"](pooled))


def _dense_block(inputs: int, layers: int) -> nn.Module:
    block = nn.Sequential()
    for index in range(layers):
        block.add_module(f"denselayer{index + 1}", _DenseLayer(inputs + index * GROWTH))
    return block


class _DenseLayer(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.norm1, self.bottleneck = _norm(inputs), _unit(inputs, BOTTLENECK, kernel=1)
        self.conv2 = nn.Conv2d(BOTTLENECK, GROWTH, 3, padding=1, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([features, self.conv2(self.bottleneck(self.norm1(features).relu_()))], dim=1)


def _unit(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> Activated:
    return Activated(nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, bias=False), _norm(outputs))


def _norm(channels: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channels, momentum=NORM_MOMENTUM)
