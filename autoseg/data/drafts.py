"""Corrected drafts: whatever a dataset's layout, a contour that autoseg wrote labels its scan from labelsTr."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from autoseg.core.geometry import canonical
from autoseg.core.labels import LabelSet
from autoseg.data import layouts, pairing
from autoseg.data.cases import Case, MaskSource, StructureFiles, mask_files
from autoseg.data.exclusions import Exclusions
from autoseg.data.named_masks import list_masks
from autoseg.data.sources import series_ids
from autoseg.io import folders
from autoseg.io.dicom.series import Drawing, Series
from autoseg.io.images import read_texts
from autoseg.io.marks import mark_of, marks_in

DRAFTS = "labelsTr"
_AS_WRITTEN = layouts.Family("", [], [f"{DRAFTS}/{{case}}", f"{DRAFTS}/{{case}}/{{label}}"])


def find_drafts(root: Path, exclusions: Exclusions, faults: list[str]) -> dict[str, MaskSource]:
    """Give the masks in labelsTr by their cases' ids, without the excluded ones."""
    files = [path for path in folders.images_in(root, [DRAFTS]) if not exclusions.has_path(path)]
    masks = pairing.mask_sources(layouts.sort_files(root, files, _AS_WRITTEN, layouts.Names()), faults)
    # With --folder-names, only the sources.csv beside a draft tells its scan.
    for name, series in series_ids(root / DRAFTS).items():
        if name in masks and series not in masks:
            masks[series] = masks.pop(name)
    return {case: mask for case, mask in masks.items() if not exclusions.has(case)}


def with_drafts(
    cases: Sequence[Case], unlabelled: Sequence[Case], drafts: Mapping[str, MaskSource]
) -> tuple[list[Case], list[Case]]:
    """Move each unlabelled scan that has a draft to the labelled cases."""
    labelled = [*cases, *(replace(case, label=drafts[case.id]) for case in unlabelled if case.id in drafts)]
    return sorted(labelled, key=lambda case: case.id), [case for case in unlabelled if case.id not in drafts]


def is_partly_corrected(case: Case, labels: LabelSet) -> bool:
    """Tell whether someone redrew, added or deleted a structure beside those that are still autoseg's own."""
    if case.drawing:
        return _is_partly_redrawn(case.drawing, case.series[case.drawing.channel])
    if case.label is None or (masks := list_masks(case.label)) is None:
        return False  # A label map has one mark for all its labels.
    marks = {mark for path in mask_files(case.label) for mark in marks_in(read_texts(path))}
    expected = sum(not label.is_partial for label in labels.labels)
    lost_a_file = isinstance(case.label, StructureFiles) and len(case.label.files) < expected
    return lost_a_file or marks != {mark_of(canonical(mask.read()).data) for mask in masks}


def _is_partly_redrawn(drawing: Drawing, series: Series) -> bool:
    from autoseg.io.dicom.marks import EMPTY
    from autoseg.io.dicom.seg_grids import stack_for
    from autoseg.io.dicom.structures import is_automatic

    source, stack = drawing.source, stack_for(drawing.source, series.require_stack())
    deleted = sum(each.drawn for each in source.structures) < len(source.marks - {EMPTY})
    groups = filter(None, (*drawing.groups, drawing.ignored))
    return deleted or not all(is_automatic(replace(drawing, groups=(group,)), stack) for group in groups)
