"""Label maps whose values are a model's own. Each dataset numbers its structures and their overlaps in its own way."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from autoseg.core.labels import LabelSet, combinations_of, run_ends
from autoseg.data.mask_files import MaskFile
from autoseg.data.named_masks import can_overlap, list_masks
from autoseg.io.names import find_name, spelling


def share_names(legend: LabelSet, labels: LabelSet) -> bool:
    """Tell whether one of the two has all the names of the other."""
    ours, theirs = (set(map(spelling, each.names)) for each in (labels, legend))
    return ours <= theirs or theirs <= ours


def with_legend(prediction: MaskFile | None, legend: LabelSet | None, labels: LabelSet) -> MaskFile | None:
    """Give a plain label map the legend, if that has the labels' names but other values."""
    if not prediction or not legend or prediction.source or can_overlap(prediction.masks):
        return prediction
    ours, theirs = (
        {spelling(label.name): (label.members, label.overlap_code) for label in each.labels}
        for each in (labels, legend)
    )
    applies = ours != theirs and share_names(legend, labels)
    return replace(prediction, legend=legend) if applies and list_masks(prediction.masks) is None else prediction


def masks_by_name(label_map: np.ndarray, own: LabelSet, labels: LabelSet) -> list[np.ndarray]:
    """Give a mask for each of `labels` from a map in the values of `own`."""
    by_name = {label.name: label for label in own.labels}
    found = (by_name.get(find_name(name, by_name) or name) for name in labels.names)
    return [label.mask(label_map) if label else np.zeros(label_map.shape, bool) for label in found]


def in_common_values(
    label_maps: Sequence[np.ndarray], legends: Sequence[LabelSet], labels: LabelSet
) -> tuple[list[np.ndarray], LabelSet]:
    """Restate label maps, each in its own legend's values, in labels that hold the overlaps of them all."""
    values = [np.unique(run_ends(each)[1]) for each in label_maps]
    masks = [masks_by_name(own[None, None], legend, labels) for own, legend in zip(values, legends, strict=True)]
    labels = labels.allowing(each for own in masks for each in combinations_of(own))
    restated = []
    for label_map, legend, found, own in zip(label_maps, legends, values, masks, strict=True):
        table, labelled = labels.paint(own)[0, 0], label_map != 0
        table[found == (legend.ignore_value or 0)] = labels.ignore_value or 0
        restated.append(np.zeros(label_map.shape, labels.dtype))
        restated[-1][labelled] = table[found.searchsorted(label_map[labelled])]
    return restated, labels
