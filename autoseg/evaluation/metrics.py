"""How well a predicted label map matches its reference, in millimetres on the scan's own grid."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.spatial import cKDTree

from autoseg.geometry import EMPTY_BOX, Box, Grid, bounding_box
from autoseg.labels import LabelSet

# Headers store spacing as float32, and two voxels of 1.0000001 mm must still lie within 2 mm.
_HEADER_ROUNDING = 1 + 1e-5


@dataclass(frozen=True)
class LabelScores:
    """One label in one case. Overlaps and distances are None if both masks are empty, and the worst if one is."""

    label: str
    dice: float | None
    precision: float | None
    recall: float | None
    assd_mm: float | None
    hd95_mm: float | None
    surface_dice: float | None
    iou: float | None
    hd_mm: float | None
    reference_ml: float
    prediction_ml: float
    volume_error_ml: float
    """Prediction minus reference."""
    lesions_found: int
    lesions_missed: int
    lesions_invented: int
    tp: int
    fp: int
    fn: int
    tn: int


def score_case(
    reference: np.ndarray, prediction: np.ndarray, labels: LabelSet, grid: Grid, tolerance_mm: float = 2.0
) -> list[LabelScores]:
    """Score each label, in order. Voxels that the reference marks as ignored belong to neither mask."""
    if not reference.shape == prediction.shape == tuple(grid.shape):
        raise ValueError(f"reference {reference.shape}, prediction {prediction.shape} and grid {grid.shape} differ")
    voxels = reference.size
    box = _shared_box(reference, prediction)
    reference, prediction = np.ascontiguousarray(reference[box]), np.ascontiguousarray(prediction[box])
    if labels.ignore_value is not None:
        ignored = reference == labels.ignore_value
        prediction = np.where(ignored, 0, prediction)
        voxels -= int(np.count_nonzero(ignored))
    return [
        _score_masks(label.name, label.mask(reference), label.mask(prediction), voxels, grid, tolerance_mm)
        for label in labels.labels
    ]


def find_lesions(mask: np.ndarray) -> tuple[np.ndarray, int]:
    """Number the parts of a mask that share no face, edge or corner, from 1, and count them."""
    if not mask.size:
        return np.zeros(mask.shape, np.int32), 0
    return ndimage.label(mask, np.ones((3, 3, 3), bool))


def _shared_box(first: np.ndarray, second: np.ndarray) -> Box:
    return bounding_box(np.logical_or(first, second)) or EMPTY_BOX


def _score_masks(
    name: str, reference: np.ndarray, prediction: np.ndarray, voxels: int, grid: Grid, tolerance_mm: float
) -> LabelScores:
    box = _shared_box(reference, prediction)
    reference, prediction = reference[box], prediction[box]
    overlap = reference & prediction
    tp, in_reference, in_prediction = (int(np.count_nonzero(mask)) for mask in (overlap, reference, prediction))
    fp, fn = in_prediction - tp, in_reference - tp
    found, missed = _count_lesions(reference, overlap)
    _, invented = _count_lesions(prediction, overlap)

    def share(part: int, whole: int) -> float | None:
        return part / max(whole, 1) if in_reference or in_prediction else None

    assd_mm = hd_mm = hd95_mm = surface_dice = None
    if in_reference and in_prediction:
        directed = _surface_distances_mm(reference, prediction, grid)
        pooled = np.concatenate(directed)
        assd_mm, hd_mm = float(pooled.mean()), float(pooled.max())
        hd95_mm = max(float(np.percentile(distances, 95)) for distances in directed)
        surface_dice = float(np.mean(pooled <= tolerance_mm * _HEADER_ROUNDING))
    elif in_reference or in_prediction:
        assd_mm = hd_mm = hd95_mm = _diagonal_mm(grid)
        surface_dice = 0.0

    return LabelScores(
        label=name,
        dice=share(2 * tp, in_reference + in_prediction),
        precision=share(tp, in_prediction),
        recall=share(tp, in_reference),
        assd_mm=assd_mm,
        hd95_mm=hd95_mm,
        surface_dice=surface_dice,
        iou=share(tp, tp + fp + fn),
        hd_mm=hd_mm,
        reference_ml=in_reference * grid.voxel_ml,
        prediction_ml=in_prediction * grid.voxel_ml,
        volume_error_ml=(fp - fn) * grid.voxel_ml,
        lesions_found=found,
        lesions_missed=missed,
        lesions_invented=invented,
        tp=tp,
        fp=fp,
        fn=fn,
        tn=voxels - tp - fp - fn,
    )


def _count_lesions(mask: np.ndarray, overlap: np.ndarray) -> tuple[int, int]:
    """How many of the mask's lesions reach into the overlap, and how many do not."""
    box = bounding_box(mask)
    if box is None:
        return 0, 0
    numbers, count = find_lesions(mask[box])
    touched = int(np.count_nonzero(np.bincount(numbers[overlap[box]])))
    return touched, count - touched


def _surface(mask: np.ndarray) -> np.ndarray:
    """The voxels with a face neighbour outside the mask or beyond the array."""
    inner = (slice(1, -1),) * 3
    buried = np.ones_like(mask[inner])
    for axis in range(3):
        for side in (slice(None, -2), slice(2, None)):
            buried &= mask[(*inner[:axis], side, *inner[axis + 1 :])]
    surface = mask.copy()
    surface[inner] &= ~buried
    return surface


def _surface_distances_mm(first: np.ndarray, second: np.ndarray, grid: Grid) -> list[np.ndarray]:
    """For each of the two masks, the distance from each of its surface voxels to the other's surface."""
    surfaces = [_surface(first), _surface(second)]
    indices = [np.flatnonzero(surface) for surface in surfaces]
    points = [np.column_stack(np.unravel_index(flat, first.shape)) @ grid.affine[:3, :3].T for flat in indices]
    directed = []
    for source, target in ((0, 1), (1, 0)):
        apart = ~surfaces[target].ravel()[indices[source]]
        tree = cKDTree(points[target], leafsize=32, balanced_tree=False)
        distances = np.zeros(len(apart))
        distances[apart] = tree.query(points[source][apart])[0]
        directed.append(distances)
    return directed


def _diagonal_mm(grid: Grid) -> float:
    """The longest of the four diagonals, which differ on a sheared grid."""
    diagonals = np.array([(1, 1, 1), (1, 1, -1), (1, -1, 1), (-1, 1, 1)]) * grid.shape @ grid.affine[:3, :3].T
    return float(np.linalg.norm(diagonals, axis=1).max())
