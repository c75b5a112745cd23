"""The plan: everything that configures preprocessing, training and prediction. Triples follow `geometry.AXES`."""

import hashlib
import math
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from autoseg.storage import Record

Architecture = Literal["denseunet", "msdensenet"]
Loss = Literal["dice", "cross_entropy", "dice_cross_entropy", "tversky_cross_entropy"]
Share = Annotated[float, Field(ge=0, le=1)]
Spacing = tuple[PositiveFloat, PositiveFloat, PositiveFloat]
Size = tuple[PositiveInt, PositiveInt, PositiveInt]
Stride = Literal[1, 2]
Kernel = Literal[1, 3]

LOCATOR = "locator"


class Normalisation(Record):
    """`(value - centre) / scale`, with the scan's own mean and standard deviation unless the scheme fixes them."""

    scheme: Literal["zscore", "fixed", "hounsfield"]
    centre: float = 0.0
    scale: PositiveFloat = 1.0
    compress: bool = True
    """Take the inverse hyperbolic sine afterwards, which tames bone, air and hot spots without erasing them."""


class Level(Record):
    """One resolution of a network."""

    stride: tuple[Stride, Stride, Stride]
    kernel: tuple[Kernel, Kernel, Kernel]
    width: int = Field(ge=4, le=1024)
    layers: int = Field(ge=0, le=32)


class Augmentation(Record):
    rotation_degrees: tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat]
    """The largest turn about each axis."""
    zoom: float = Field(ge=1, le=2)
    stretch: float = Field(ge=1, le=2)
    """A further zoom, drawn for each axis."""
    spatial_share: Share
    """The share of patches that are turned and zoomed."""
    gain: float = Field(ge=1, le=4)
    offset: NonNegativeFloat
    noise: NonNegativeFloat


class Stage(Record):
    """The settings in which a locating network differs from the contouring one."""

    spacing: Spacing
    patch_size: Size
    batch_size: PositiveInt
    steps: PositiveInt
    foreground_share: Share
    levels: tuple[Level, ...] = Field(min_length=2, max_length=8)

    @property
    def total_stride(self) -> tuple[int, ...]:
        return tuple(math.prod(level.stride[axis] for level in self.levels) for axis in range(3))

    @model_validator(mode="after")
    def _patch_suits_network(self) -> Self:
        if any(size % stride for size, stride in zip(self.patch_size, self.total_stride, strict=True)):
            raise ValueError(f"patch_size must be a multiple of the levels' strides, {list(self.total_stride)}")
        if self.batch_size * math.prod(self.patch_size) < 2 * math.prod(self.total_stride):
            raise ValueError("batch normalisation needs two voxels at the last level: raise patch_size or batch_size")
        return self


class Plan(Stage):
    format_version: Literal[1] = 1
    architecture: Architecture
    second_architecture: Architecture | None
    loss: Loss
    normalisation: tuple[Normalisation, ...] = Field(min_length=1)
    skip_air: bool
    mirror_axes: tuple[Literal[0, 1, 2], ...]
    test_mirror_axes: tuple[Literal[0, 1, 2], ...]
    augmentation: Augmentation
    learning_rate: PositiveFloat
    weight_decay: NonNegativeFloat
    frozen_norm_share: float = Field(ge=0, lt=1)
    """The last steps, in which batch normalisation uses its running statistics, as it will at prediction."""
    locator: Stage | None
    selection_seconds: NonNegativeFloat
    seed: NonNegativeInt
    budget_seconds: PositiveFloat | None = None
    reasons: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _mirrors_agree(self) -> Self:
        if len(set(self.mirror_axes)) < len(self.mirror_axes):
            raise ValueError("mirror_axes names an axis twice")
        return self

    @property
    def architectures(self) -> tuple[Architecture, ...]:
        return tuple(dict.fromkeys(name for name in (self.architecture, self.second_architecture) if name))

    @property
    def networks(self) -> dict[str, "Plan"]:
        """The settings of each network that a fold trains, by its name."""
        plans: dict[str, Plan] = {name: self.model_copy(update={"architecture": name}) for name in self.architectures}
        if self.locator:
            plans[LOCATOR] = self.model_copy(update=dict(self.locator))
        return plans

    @property
    def tested_mirror_axes(self) -> tuple[int, ...]:
        """A mirror image that training never saw is never asked for at test time."""
        return tuple(axis for axis in self.mirror_axes if axis in self.test_mirror_axes)

    @property
    def training_digest(self) -> str:
        """Changes with every setting that trained weights depend on."""
        later = {"reasons", "budget_seconds", "selection_seconds", "test_mirror_axes", "second_architecture", "locator"}
        return hashlib.sha256(self.model_dump_json(exclude=later).encode()).hexdigest()[:16]
