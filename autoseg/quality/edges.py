"""How much of a structure lies on the faces of its scan."""

from collections.abc import Sequence

import numpy as np

from autoseg.core.geometry import Box


def cross_sections(mask: np.ndarray) -> list[np.ndarray]:
    """Count the mask's voxels in each slice, along each axis."""
    return [mask.sum(axis=others) for others in ((1, 2), (0, 2), (0, 1))]


def edge_contact(sections: Sequence[np.ndarray], box: Box, shape: Sequence[int]) -> np.ndarray:
    """A structure's area at both ends of each axis, as a share of its largest cross-section parallel to that face.

    `sections` are its `cross_sections` in `box` of a scan of `shape`. A single slice has no faces across it.
    """
    contact = np.zeros((3, 2))
    for axis, (areas, side, size) in enumerate(zip(sections, box, shape, strict=True)):
        if size > 1 and areas.any():
            contact[axis] = np.where([side.start == 0, side.stop == size], areas[[0, -1]] / areas.max(), 0)
    return contact
