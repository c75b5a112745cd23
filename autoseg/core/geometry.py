"""Voxel grids in patient coordinates, the canonical orientation, and boxes."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autoseg.core.units import PATIENT, Units

AXES = PATIENT.axes
"""The array axes of the canonical orientation. Indices grow towards the head, the back and the patient's left."""

Box = tuple[slice, ...]
EMPTY_BOX: Box = (slice(0, 0),) * 3


@dataclass(frozen=True, eq=False)
class Grid:
    """`affine` takes the array index (i, j, k, 1) to DICOM patient coordinates (LPS) in millimetres."""

    shape: tuple[int, ...]
    affine: np.ndarray
    units: Units = PATIENT
    """How sizes and directions on a scan's grid are worded."""

    @classmethod
    def canonical(cls, shape: tuple[int, ...], spacing_mm: tuple[float, ...]) -> Grid:
        """A grid in the canonical orientation, with its first voxel at the origin."""
        affine = np.eye(4)
        affine[:3, :3] = np.diag(spacing_mm)[::-1]
        return cls(tuple(shape), affine)

    @property
    def spacing_mm(self) -> tuple[float, ...]:
        return tuple(np.linalg.norm(self.affine[:3, :3], axis=0).tolist())

    @property
    def voxel_ml(self) -> float:
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000

    @property
    def slice_axis(self) -> int:
        """The axis across the slices that people look at and draw on: the first, unless one is much the coarsest."""
        if self.shape.count(1) == 1:
            return self.shape.index(1)
        _, second, coarsest = sorted(self.spacing_mm)
        return self.spacing_mm.index(coarsest) if coarsest > 1.75 * second else 0

    def index_map(self, other: Grid) -> np.ndarray:
        """The 4 x 4 matrix that takes an index of this grid to the index of the same place in `other`."""
        return np.linalg.solve(other.affine, self.affine)

    def matches(self, other: Grid) -> bool:
        """Whether the two differ by header rounding alone: no voxel moves by a twentieth of its size."""
        if self.shape != other.shape:
            return False
        corners = np.array([(*corner, 1) for corner in itertools.product(*((-0.5, n - 0.5) for n in self.shape))]).T
        return bool(np.abs(self.index_map(other) @ corners - corners).max() < 0.05)


@dataclass(frozen=True, eq=False)
class Volume:
    data: np.ndarray
    grid: Grid


@dataclass(frozen=True)
class Orientation:
    """The transposition, then the flips, that bring a stored array nearest to the canonical orientation."""

    order: tuple[int, ...]
    flipped: tuple[int, ...]

    @classmethod
    def of(cls, grid: Grid) -> Orientation:
        cosines = (grid.affine[:3, :3] / grid.spacing_mm)[::-1]
        # Ties, as at 45 degrees, are settled by direction, never by the order of storage.
        weight = np.abs(cosines) + 1e-4 * np.abs(np.array([1.0, 0.31, 0.097]) @ cosines) * [[3], [1], [0]]
        order = max(itertools.permutations(range(3)), key=lambda axes: weight[range(3), axes].sum())
        return cls(order, tuple(axis for axis in range(3) if cosines[axis, order[axis]] < 0))

    def apply(self, stored: np.ndarray) -> np.ndarray:
        return np.flip(stored.transpose(self.order), self.flipped)

    def undo(self, canonical: np.ndarray) -> np.ndarray:
        return np.flip(canonical, self.flipped).transpose(np.argsort(self.order).tolist())

    def grid(self, stored: Grid) -> Grid:
        shape = tuple(stored.shape[axis] for axis in self.order)
        affine = stored.affine[:, [*self.order, 3]].copy()
        for axis in self.flipped:
            affine[:, 3] += affine[:, axis] * (shape[axis] - 1)
            affine[:, axis] *= -1
        return Grid(shape, affine)


def canonical(volume: Volume) -> Volume:
    """A view of the volume in the canonical orientation."""
    orientation = Orientation.of(volume.grid)
    return Volume(orientation.apply(volume.data), orientation.grid(volume.grid))


def bounding_box(mask: np.ndarray, margin: int = 0) -> Box | None:
    """The smallest box around the mask, grown by `margin` voxels within the array; None for an empty mask."""
    plane = np.asarray(mask.any(axis=0))
    if not plane.any():
        return None
    occupied = [np.flatnonzero(line) for line in (mask.any(axis=(1, 2)), plane.any(axis=1), plane.any(axis=0))]
    return grow_box(tuple(slice(int(line[0]), int(line[-1]) + 1) for line in occupied), margin, mask.shape)


def grow_box(box: Box, margin: int, shape: Sequence[int]) -> Box:
    return tuple(
        slice(max(side.start - margin, 0), min(side.stop + margin, size)) for side, size in zip(box, shape, strict=True)
    )


def hull(boxes: Sequence[Box]) -> Box:
    return tuple(slice(min(s.start for s in sides), max(s.stop for s in sides)) for sides in zip(*boxes, strict=True))


def centred(side: slice, length: int, size: int) -> slice:
    """Return a slice of `length` voxels centred on `side`, shifted or cut to fit an axis of `size`."""
    length = min(length, size)
    start = min(max((side.start + side.stop - length) // 2, 0), size - length)
    return slice(start, start + length)


def whole(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in box)


def within(inner: Box, outer: Box) -> Box:
    """Convert a box from indices of the `outer` box to indices of the whole array."""
    return tuple(slice(o.start + i.start, o.start + i.stop) for i, o in zip(inner, outer, strict=True))


def relative(box: Box, outer: Box) -> Box:
    """Convert a box from indices of the whole array to indices of the `outer` box."""
    return tuple(slice(side.start - o.start, side.stop - o.start) for side, o in zip(box, outer, strict=True))
