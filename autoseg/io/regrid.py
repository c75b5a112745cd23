"""Bringing a second file of a case onto the grid of the first, by their headers."""

import numpy as np

from autoseg.geometry import Grid, Volume, bounding_box


def describe(grid: Grid) -> str:
    """A stored grid as a viewer shows it, with the file's fastest axis first."""
    size, spacing = (" x ".join(f"{value:.4g}" for value in row[::-1]) for row in (grid.shape, grid.spacing_mm))
    origin = ", ".join(f"{value:.1f}" for value in grid.affine[:3, 3] + 0.0)
    return f"{size} voxels of {spacing} mm from ({origin})"


def same_voxels(grid: Grid, other: Grid) -> bool:
    """Whether each voxel's nearest neighbour in the other grid is the one with the same index."""
    corners = _lattice(np.zeros(3), np.subtract(grid.shape, 1), 2)
    return grid.shape == other.shape and bool(np.abs(_moved(corners, grid, other) - corners).max() < 0.5)


def header_lost(stored: Grid, reference: Grid) -> bool:
    """Whether a stored grid that is not `reference` looks like what a library gives to a bare array."""
    axes = stored.affine[:3, :3][::-1]
    if stored.affine[:3, 3].any() or np.count_nonzero(axes - np.diag(np.diag(axes))):
        return False
    unit_voxels = np.allclose(stored.spacing_mm, 1)
    return sorted(stored.shape) == sorted(reference.shape) or (unit_voxels and bool(reference.affine[:3, 3].any()))


def reference_lost(stored: Grid, reference: Grid) -> bool:
    """The reverse, on stronger evidence, since a true 1 mm scan at the origin may well have a cropped label."""
    return stored.shape == reference.shape and np.allclose(reference.spacing_mm, 1) and header_lost(reference, stored)


def overlap(grid: Grid, other: Grid) -> float:
    """The share of the smaller field of view that lies inside the larger."""
    small, large = sorted((grid, other), key=lambda each: each.voxel_ml * np.prod(each.shape))
    samples = 24
    inset = np.divide(small.shape, 2 * samples)
    points = _lattice(inset - 0.5, np.subtract(small.shape, 0.5) - inset, samples)
    return float(_inside(_moved(points, small, large), large).mean())


def count_outside(mask: Volume, grid: Grid) -> int:
    """How many of the mask's non-zero voxels lie wholly outside the grid."""
    box = bounding_box(mask.data)
    if box is None:
        return 0
    reach = np.abs(mask.grid.index_map(grid)[:3, :3]).sum(axis=1) / 2 - 1e-3
    first, last = np.array([(side.start, side.stop - 1) for side in box]).T
    if _inside(_moved(_lattice(first, last, 2), mask.grid, grid), grid, reach).all():
        return 0
    planes = (np.insert(np.argwhere(mask.data[index]), 0, index, axis=1) for index in range(first[0], last[0] + 1))
    return sum(int((~_inside(_moved(points, mask.grid, grid), grid, reach)).sum()) for points in planes)


def resample_mask(mask: Volume, grid: Grid) -> np.ndarray:
    """Nearest neighbours, and background outside the mask's own grid."""
    from scipy import ndimage

    matrix = grid.index_map(mask.grid)
    matrix[:3, 3] += 1e-3  # Header rounding must not decide between two equally near voxels.
    return ndimage.affine_transform(mask.data, matrix, output_shape=grid.shape, order=0, mode="grid-constant")


def resample_channel(channel: Volume, grid: Grid) -> np.ndarray:
    """Linear interpolation, and the channel's lowest value where it has no data."""
    from scipy import ndimage

    matrix = grid.index_map(channel.grid)
    data = ndimage.affine_transform(
        channel.data, matrix, output_shape=grid.shape, output=np.float32, order=1, mode="nearest"
    )
    if not _inside(
        _moved(_lattice(np.zeros(3), np.subtract(grid.shape, 1), 2), grid, channel.grid), channel.grid
    ).all():
        covered = resample_mask(Volume(np.ones(channel.grid.shape, bool), channel.grid), grid)
        finite = channel.data[np.isfinite(channel.data)]
        data[~covered] = finite.min() if finite.size else 0
    return data


def _lattice(first: np.ndarray, last: np.ndarray, count: int) -> np.ndarray:
    return np.stack(np.meshgrid(*np.linspace(first, last, count).T), axis=-1).reshape(-1, 3)


def _moved(indices: np.ndarray, source: Grid, target: Grid) -> np.ndarray:
    matrix = source.index_map(target)
    return indices @ matrix[:3, :3].T + matrix[:3, 3]


def _inside(indices: np.ndarray, grid: Grid, margin: np.ndarray | float = 0.0) -> np.ndarray:
    half = np.divide(grid.shape, 2)
    return np.all(np.abs(indices + 0.5 - half) <= half + margin, axis=1)
