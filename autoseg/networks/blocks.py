"""The parts that both network families are made of."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

POINT = (1, 1, 1)


class Convolution(nn.Conv3d):
    """A convolution whose output is its input's size over the stride."""

    def __init__(
        self, inputs: int, outputs: int, kernel: Sequence[int], stride: Sequence[int] = POINT, bias: bool = False
    ) -> None:
        padding = tuple((k - s) // 2 for k, s in zip(kernel, stride, strict=True))
        super().__init__(inputs, outputs, tuple(kernel), tuple(stride), padding, bias=bias)  # type: ignore[arg-type]

    def forward(self, maps: Tensor) -> Tensor:
        if maps.is_cpu and any(size < kernel for size, kernel in zip(maps.shape[2:], self.kernel_size, strict=True)):
            # On the CPU, a convolution that pads an axis shorter than its kernel gets wrong bfloat16 weight gradients.
            padded = functional.pad(maps, [int(side) for side in self.padding[::-1] for _ in range(2)])
            return functional.conv3d(padded, self.weight, self.bias, self.stride)
        return super().forward(maps)


class Unit(nn.Module):
    """Convolution, batch normalisation and ReLU."""

    def __init__(self, inputs: int, outputs: int, kernel: Sequence[int], stride: Sequence[int] = POINT) -> None:
        super().__init__()
        self.convolution: nn.Conv3d = Convolution(inputs, outputs, kernel, stride)
        self.norm: nn.Module = nn.BatchNorm3d(outputs, momentum=0.04)

    def forward(self, maps: Tensor) -> Tensor:
        return self.norm(self.convolution(maps)).relu_()

    def fold_norm(self) -> None:
        if isinstance(self.norm, nn.BatchNorm3d):
            self.convolution, self.norm = fuse_conv_bn_eval(self.convolution, self.norm), nn.Identity()


class DenseBlock(nn.Module):
    """Layers that each see the block's input and every earlier layer, closed by a pointwise transition."""

    def __init__(self, inputs: int, outputs: int, kernel: Sequence[int], layers: int) -> None:
        super().__init__()
        growth = growth_rate(outputs / 2)
        self.layers = nn.ModuleList(Unit(inputs + index * growth, growth, kernel) for index in range(layers))
        self.transition = Unit(inputs + layers * growth, outputs, POINT)

    def forward(self, maps: Tensor) -> Tensor:
        for layer in self.layers:
            maps = torch.cat([maps, layer(maps)], dim=1)
        return self.transition(maps)


def growth_rate(maps: float) -> int:
    """Vector units and tensor cores work on 16 maps at a time, so fewer would cost the same."""
    return 16 * max(round(maps / 16), 1)


def stem(channels: int, width: int, kernel: Sequence[int], stride: Sequence[int]) -> Unit:
    """The first convolution. Along a strided axis its windows overlap, so that it sees across their seams."""
    return Unit(channels, width, [k if s == 1 else 2 * s for k, s in zip(kernel, stride, strict=True)], stride)


def upsampling(inputs: int, outputs: int, stride: tuple[int, int, int]) -> nn.Module:
    return nn.ConvTranspose3d(inputs, outputs, stride, stride, bias=False)


class Head(nn.Module):
    """Logits at the input's resolution: where the stem strided, each voxel predicts the finer voxels inside it."""

    def __init__(self, inputs: int, outputs: int, kernel: Sequence[int], stride: Sequence[int]) -> None:
        super().__init__()
        self.stride = tuple(stride)
        finer = math.prod(stride)
        self.convolution = Convolution(inputs, outputs * finer, kernel if finer > 1 else POINT, bias=True)

    def forward(self, maps: Tensor) -> Tensor:
        batch, _, *size = maps.shape
        cells = self.convolution(maps).unflatten(1, (-1, *self.stride)).permute(0, 1, 5, 2, 6, 3, 7, 4)
        logits = cells.to(torch.float32, memory_format=torch.contiguous_format)
        return logits.reshape(batch, -1, *(n * s for n, s in zip(size, self.stride, strict=True)))
