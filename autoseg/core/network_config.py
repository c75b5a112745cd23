"""The settings that describe a network, and the patch sizes that suit it."""

import math
from collections.abc import Collection, Sequence
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from autoseg.core.records import Record

Architecture = Literal["denseunet", "msdensenet", "densevoxnet", "unet"]
Stride = Literal[1, 2]
Kernel = Literal[1, 3]
Channels = Annotated[int, Field(ge=1, le=1024)]


class Block(Record):
    width: int = Field(ge=4, le=1024)
    """The number of output channels."""
    layers: int = Field(ge=0, le=32)
    growth: Channels | None = None
    """The channels that each dense layer adds. Without it, they follow the width."""
    bottleneck: Channels | None = None
    """The channels of a pointwise convolution before each dense layer; in a U-Net, of the first layer."""


class Level(Block):
    """One resolution of a network."""

    stride: tuple[Stride, Stride, Stride]
    kernel: tuple[Kernel, Kernel, Kernel]
    dilation: int = Field(default=1, ge=1, le=16)
    dropout: float = Field(default=0, ge=0, lt=1)
    """The dropout rate after each of the level's dense blocks, in DenseUnet and DenseVoxNet."""
    raised: Channels | None = None
    """The channels that are upsampled from the level below. By default, the width."""
    ascent: Block | None = None
    """The decoder block. By default, it is derived from the encoder block."""
    merging_layers: int = Field(default=0, ge=0, le=32)
    """In MSDenseNet, the dense layers that follow the merging of this scale with the coarser ones."""


class NetworkConfig(Record):
    stem: Channels | None = None
    margin: int = Field(default=0, ge=0)
    """The voxels that the output lacks on each side."""
    max_pooling: bool = False
    dense: bool = True
    skips: bool = True
    sub_voxel: bool = True
    """Each coarse voxel predicts the finer ones inside it, in place of a last transposed convolution."""
    preactivation: bool = False
    dropout: float = Field(default=0, ge=0, lt=1)
    auxiliary_weight: NonNegativeFloat = 0
    initial_sd: PositiveFloat | None = None
    """The standard deviation of Gaussian initial weights. By default, it follows each layer's fan-in."""
    encoder: Literal["densenet121"] | None = None
    """The contracting path has this network's shape, and works on single slices."""
    frozen_levels: int = Field(default=0, ge=0, le=3)
    """So many of the encoder's first levels keep their weights, which saves their backward pass."""


FAMILY_SETTINGS: dict[Architecture, set[str]] = {
    "denseunet": {"stem", "margin", "max_pooling", "dense", "preactivation", "encoder", "frozen_levels"},
    "msdensenet": {"stem", "skips", "sub_voxel", "preactivation"},
    "densevoxnet": {"stem", "auxiliary_weight", "dense", "preactivation"},
    "unet": {"margin", "skips"},
}


def total_stride(levels: Sequence[Level]) -> tuple[int, ...]:
    return tuple(math.prod(level.stride[axis] for level in levels) for axis in range(3))


def check_network(
    architecture: Architecture, levels: Sequence[Level], config: NetworkConfig, patch: Sequence[int]
) -> None:
    changed = config.model_dump(exclude_defaults=True, exclude={"dropout", "initial_sd"})
    if unused := sorted(set(changed) - FAMILY_SETTINGS[architecture]):
        raise ValueError(f"{architecture} has no use for wiring.{unused[0]}")
    if min(patch) <= 2 * config.margin:
        raise ValueError(f"patch_size must be over twice wiring.margin, {config.margin}")
    if config.encoder:
        _check_encoder(levels, changed)
    elif config.frozen_levels:
        raise ValueError("wiring.frozen_levels needs wiring.encoder")
    if architecture == "unet":
        if levels[0].stride != (1, 1, 1) or not all(level.layers for level in levels):
            raise ValueError("a unet needs layers at every level, and a stride of 1 at the first")
    elif config.margin:
        _check_unpadded(levels, config.margin, patch)
    elif any(size % stride for size, stride in zip(patch, total_stride(levels), strict=True)):
        raise ValueError(f"patch_size must be a multiple of the levels' strides, {list(total_stride(levels))}")


def _check_encoder(levels: Sequence[Level], config: Collection[str]) -> None:
    if set(config) - {"encoder", "frozen_levels"}:
        raise ValueError("wiring.encoder goes with no other key of wiring but frozen_levels")
    kernel = levels[0].kernel
    stride = tuple(1 if side == 1 else 2 for side in kernel)
    if sorted(kernel) != [1, 3, 3] or any(level.kernel != kernel for level in levels):
        raise ValueError("with wiring.encoder, every level needs a kernel of 3 in one plane only")
    if levels[0].stride not in (stride, (1, 1, 1)) or any(level.stride != stride for level in levels[1:]):
        raise ValueError("with wiring.encoder, every level after the first needs a stride of 2 in that plane only")
    if len(levels) < 3 or levels[1].layers != 6 or levels[2].layers > 12:
        raise ValueError("with wiring.encoder, the second level has 6 layers, and the third at most 12")


def _check_unpadded(levels: Sequence[Level], margin: int, patch: Sequence[int]) -> None:
    strides = [level.stride for level in levels]
    if strides != [(1, 1, 1)] + [(2, 2, 2)] * (len(levels) - 1) or any(
        level.kernel != (3, 3, 3) or not level.layers for level in levels
    ):
        raise ValueError("with a margin, every level needs layers and kernels of 3, and all but the first strides of 2")
    step = 2 ** (len(levels) - 1)
    for size in patch:
        output = (size - 2) // step
        for _ in levels[1:]:
            output = 2 * (output - 2) + 1
        if size - (output - 2) != 2 * margin:
            raise ValueError(
                f"these levels turn {size} voxels into {output - 2}, which wiring.margin {margin} does not match: "
                f"change patch_size in steps of {step}"
            )
