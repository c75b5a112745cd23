"""From a case on the network's grid to its contours: the one path for cross-validation and for new scans."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import nn

from autoseg.devices import Device
from autoseg.geometry import EMPTY_BOX, Box, bounding_box
from autoseg.inference.ensemble import Ensemble
from autoseg.inference.expectation import soft_dice
from autoseg.inference.locating import View, contour_candidates, find_candidates, merge_views
from autoseg.inference.region import LIKELY, keep_region
from autoseg.labels import LabelSet
from autoseg.plans import LOCATOR, Plan
from autoseg.postprocessing.margins import label_map, label_masks
from autoseg.postprocessing.steps import Postprocessing, apply_postprocessing
from autoseg.preprocessing.transform import Placement, to_scan

FAINT_PROBABILITY = 0.1
ROOM_VOXELS = 10
"""Left around the findings, for the level set to move in."""

NetworkImage = tuple[np.ndarray, Placement]


@dataclass(frozen=True)
class Findings:
    """The part of a case in which any label is more than faintly likely."""

    probabilities: np.ndarray
    image: np.ndarray
    placement: Placement

    def margins(self, labels: LabelSet) -> np.ndarray:
        return margins_of(self.probabilities, labels)

    def agreements(self, labels: LabelSet) -> list[float]:
        """For each label, how well the folds' probabilities agree with the contour of their mean.

        It falls where the folds differ, and where they share a doubt. So one fold alone has an agreement too.
        """
        masks = label_masks(self.margins(labels), labels.regions)
        return [soft_dice(*pair, FAINT_PROBABILITY) for pair in zip(self.probabilities, masks, strict=True)]

    def contour(self, postprocessing: Postprocessing, labels: LabelSet) -> tuple[np.ndarray, list[str]]:
        """The label map on the scan's upright grid, and the flags that post-processing raised."""
        margins, flags = apply_postprocessing(
            postprocessing, self.margins(labels), self.image, self.placement.spacing_mm, labels
        )
        return paint(lambda box: margins[:, *box], self.placement, labels), flags


def margins_of(probabilities: np.ndarray, labels: LabelSet) -> np.ndarray:
    # Rounding can take the sum over one, and a label that is absent must not then beat the background.
    return probabilities - np.maximum(1 - (probabilities if labels.regions else probabilities.sum(axis=0)), 0)


def paint(margins: Callable[[Box], np.ndarray], placement: Placement, labels: LabelSet) -> np.ndarray:
    mask = np.zeros(placement.scan_shape, labels.dtype)
    for slab, values in to_scan(margins, len(labels.labels), placement, outside=-1):
        mask[slab] = label_map(values, labels)
    return mask


def findings_box(probabilities: np.ndarray) -> Box:
    return bounding_box(probabilities.max(axis=0) > FAINT_PROBABILITY, ROOM_VOXELS) or EMPTY_BOX


@dataclass(frozen=True)
class Maps:
    """Each label's probability over the whole of a case's image."""

    probabilities: np.ndarray
    image: np.ndarray
    placement: Placement
    cleared_ml: list[float]
    """How much of each label was likely, but lay outside the plan's region of interest."""

    def read(self, box: Box, labels: list[int]) -> np.ndarray:
        return self.probabilities[:, *box][labels]

    def findings(self) -> Findings:
        box = findings_box(self.probabilities)
        return Findings(self.probabilities[:, *box], self.image[:, *box], self.placement.cropped(box))


@dataclass(frozen=True)
class Predictor:
    networks: Mapping[str, Sequence[nn.Module]]
    """Each fold's network, under its name in `Plan.networks`."""
    plan: Plan
    labels: LabelSet
    device: Device
    mirror_axes: Sequence[int]
    shifts: bool

    @property
    def ensemble(self) -> Ensemble:
        fine = [network for name, folds in self.networks.items() if name != LOCATOR for network in folds]
        return Ensemble(fine, self.plan, self.labels, self.device, self.mirror_axes, self.shifts)

    def __call__(
        self, prepare: Callable[[Plan], NetworkImage], on_progress: Callable[[float], None] = lambda share: None
    ) -> Maps:
        """`prepare` gives the case at a plan's spacing."""
        image, placement = prepare(self.plan)
        label_count = len(self.labels.labels)
        if LOCATOR in self.networks:
            views = self.located(image, placement, prepare, on_progress)
            maps = merge_views(views, (label_count, *image.shape[1:]))
        else:
            maps = self.ensemble(image, on_progress)
        if not self.plan.region_of_interest_mm:
            return Maps(maps, image, placement, [0] * label_count)
        kept = keep_region(maps, self.plan.region_of_interest_mm, placement.spacing_mm)
        cleared = np.count_nonzero(maps - kept > LIKELY, axis=(1, 2, 3))
        return Maps(kept, image, placement, (cleared * np.prod(placement.spacing_mm) / 1000).tolist())

    def located(
        self,
        image: np.ndarray,
        placement: Placement,
        prepare: Callable[[Plan], NetworkImage],
        on_progress: Callable[[float], None],
    ) -> Iterator[View]:
        coarse_plan = self.plan.networks[LOCATOR]
        coarse_image, coarse_placement = prepare(coarse_plan)
        coarse = Ensemble(self.networks[LOCATOR], coarse_plan, self.labels, self.device)(coarse_image, on_progress)
        candidates = find_candidates(coarse, coarse_placement, placement)
        return contour_candidates(self.ensemble, image, candidates, self.plan.patch_size)
