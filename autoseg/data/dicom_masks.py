"""Finds, names and reads the RTSTRUCT and SEG files on either side of an evaluation."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from autoseg.core.errors import InputError
from autoseg.core.geometry import Grid, Orientation, Volume, canonical
from autoseg.core.labels import Label, LabelSet, RoiSettings, combinations_of
from autoseg.data import dicom_selection, dicom_studies
from autoseg.data.cases import Scan
from autoseg.data.dataset import Dataset, find_test_cases, open_dataset
from autoseg.data.dataset_labels import infer_labels
from autoseg.data.layouts import Names
from autoseg.data.legends import masks_by_name
from autoseg.data.mask_files import MaskFile, Pair, list_masks, mask_folders, structure_files_beside
from autoseg.data.masks import onto_scan, read_mask, scan_of_mask
from autoseg.data.named_masks import can_overlap
from autoseg.data.sources import series_ids, source_folders
from autoseg.io.archives import is_zip
from autoseg.io.description import Description
from autoseg.io.dicom.files import dicom_files, dicom_files_at_top, holds_dicom
from autoseg.io.dicom.index import read_export
from autoseg.io.dicom.roi_names import label_names, written_name
from autoseg.io.dicom.seg_grids import segmentation_grid, stack_for
from autoseg.io.dicom.series import Drawing, Export, Series, Structure, StructureSet
from autoseg.io.dicom.stack import Stack
from autoseg.io.dicom.structures import CUT, is_automatic, read_masks
from autoseg.io.faults import read_each
from autoseg.io.header import ImageHeader
from autoseg.io.names import matches, spelling

NAME_THEM = "Put a dataset.json beside the references, whose `labels` name the ROIs"
ADD_SERIES = "Put the series that it was drawn on in the folder of the references."


def list_sides(
    references: Path, predictions: Path, labels: LabelSet | None, faults: list[str]
) -> tuple[list[list[MaskFile]], list[MaskFile], Dataset | None]:
    """List the references and the predictions, each with its series. A dataset's test references are listed apart."""
    known, own_series = _list(references, predictions, labels, faults)
    predicted, other_series = _list(predictions, references, labels, faults)
    series = own_series + other_series
    output = predictions if predictions.is_dir() else predictions.parent
    ids = series_ids(output)
    predicted = [each if each.source else replace(each, id=ids.get(each.name, each.id)) for each in predicted]
    if not series:
        listed = source_folders(output)
        series = read_export(path for folder in listed for path in dicom_files(folder)).series
    predicted = [_with_series(each, series) for each in predicted]
    if own_series and all(each.source for each in known) and (references / "dataset.json").is_file():
        dataset = open_dataset(references)
        groups = dataset.cases, find_test_cases(dataset)
        return [[MaskFile.label_of(case) for case in cases if case.drawing] for cases in groups], predicted, dataset
    known = [_with_series(each, series) for each in known]
    if labels:
        known = [
            each
            for each in known
            if not any(_claim(other, labels) > _claim(each, labels) for other in known if other.digests & each.digests)
        ]
    return [known], predicted, None


def _list(
    side: Path, other_side: Path, labels: LabelSet | None, faults: list[str]
) -> tuple[list[MaskFile], list[Series]]:
    """List one side's masks, and the series that lie with them or, for a single file, beside it."""
    has_files = mask_folders(side) or not holds_dicom(side)
    images = [
        each for place in mask_folders(side) or [side] if has_files for each in list_masks(place, Names((), labels))
    ]
    if images:
        export = Export([], structure_files_beside(side), [])
    elif side.is_dir() or is_zip(side):
        export = read_export(dicom_files(side, lambda path: path.is_dir() and path.samefile(other_side)))
        faults += export.damaged
    else:
        export = replace(read_export(dicom_files_at_top(side.parent)), structure_files=[side])
    found = images + [MaskFile(source.path, source) for source in dicom_studies.read_structure_sets(export, faults)]
    if not found:
        raise InputError(*faults, f"{side} holds no masks. Give RTSTRUCT, SEG, NIfTI, NRRD or MHA files.")
    return found, export.series


def _with_series(masks: MaskFile, series: Sequence[Series]) -> MaskFile:
    if masks.series or not masks.source:
        return masks
    own = {each.uid: each for each in series if masks.source.refers_to(each) and not each.passed_over}
    return replace(masks, series=own.popitem()[1] if len(own) == 1 else None)


def _claim(masks: MaskFile, labels: LabelSet) -> int:
    return 2 if masks.source is None or masks.first_channel else dicom_selection.claim(masks.source, labels)


def infer_roi_labels(pairs: Sequence[Pair], notes: list[str]) -> LabelSet:
    """Make labels of the ROIs that both sides name alike or, if no file has several structures, of that one."""
    sides = [[pair.sides[index] for pair in pairs] for index in (0, 1)]
    sources = [[each.source for each in side if each.source] for side in sides]
    ours, theirs = (
        {spelling(each.name): each for s in side for each in s.structures if each.drawn or side is sources[1]}
        for side in sources
    )
    files = [each.masks for side in sides for each in side if not each.source]
    if not files and (shared := [each for key, each in ours.items() if key in theirs]):
        labels = [
            Label(name=name, value=value, members=(value,), roi_names=_spellings(each.name, sources[0]))
            for value, (each, name) in enumerate(zip(shared, label_names(shared, sources[0]), strict=True), 1)
        ]
        notes.append(f"both sides name {', '.join(label.name for label in labels)}")
        return LabelSet(labels=tuple(labels))
    values = infer_labels(files, Description(), [], []) if files else None
    several = [source for side in sources for source in side if sum(each.drawn for each in source.structures) > 1]
    named = list((ours or theirs).values())
    if several or not named or (values and len(values.labels) > 1):
        example = (several or sources[0] or sources[1])[0]
        raise InputError(
            f"{example.path} holds {example.names}, and it is unclear which to compare with what. {NAME_THEM}."
        )
    name = label_names(named, sources[0] + sources[1])[0]
    notes.append(f"each file has one structure, which is scored as {name}")
    value, names = values.labels[0].value if values else 1, tuple(each.name for each in named)
    return LabelSet(labels=(Label(name=name, value=value, members=(value,), roi_names=names),))


def match_rois(pairs: Sequence[Pair], labels: LabelSet, faults: list[str], notes: list[str]) -> list[Pair]:
    """Find each label's ROIs in each file, and leave out the references that are not to be scored."""
    sources = [pair.prediction.source for pair in pairs if pair.prediction and pair.prediction.source]
    as_predicted = _as_predicted(labels, sources, notes)
    wanted = [pair for pair in pairs if pair.prediction or _claim(pair.reference, labels)]
    kept = []
    for pair in read_each(lambda pair: _with_drawings(pair, labels, as_predicted), wanted, faults):
        if dicom_selection.lacks_required(pair.reference.drawing, labels):
            notes.append(f"{pair.id} lacks a label, and is left out, as dataset.json says")
        else:
            kept.append(pair)
    return kept


def _as_predicted(labels: LabelSet, sources: Sequence[StructureSet], notes: list[str]) -> dict[StructureSet, LabelSet]:
    """Restate the labels in each prediction's own ROI names. There, a missing ROI is an empty result."""
    renamed: dict[StructureSet, list[Label]] = {source: [] for source in sources}
    for label in labels.labels if sources else ():
        choices = [(written_name(label),), label.roi_names, (label.name,), _spellings(label.name, sources)]
        # Beside an ROI with the name that autoseg writes, one with a reference's name is likely that reference.
        if label.roi.name and any(_named(choices[0], source) for source in sources):
            del choices[1:]
        if not any(_named(names, source) for names in choices for source in sources):
            if len(labels.labels) > 1 or max(len(source.structures) for source in sources) != 1:
                raise InputError(
                    f"No prediction has an ROI {label.name}; {sources[0].path} holds {sources[0].names}. {NAME_THEM}."
                )
            notes.append(f"each prediction's only structure is scored as {label.name}")
            choices = [("*",)]
        if lacking := sum(not any(_named(names, source) for names in choices) for source in renamed):
            notes.append(f"{lacking} prediction(s) have no ROI {label.name}, which counts as an empty result")
        settings = RoiSettings(absent="empty", merge=label.roi.merge, name=label.roi.name)
        for source, own in renamed.items():
            names = next((names for names in choices if _named(names, source)), choices[0])
            own.append(label.model_copy(update={"roi_names": names, "roi": settings}))
    return {source: LabelSet(labels=tuple(own)) for source, own in renamed.items()}


def _spellings(name: str, sources: Sequence[StructureSet]) -> tuple[str, ...]:
    found = (each.name for source in sources for each in source.structures)
    return tuple(dict.fromkeys(each for each in found if spelling(each) == spelling(name)))


def _named(names: Sequence[str], source: StructureSet) -> list[Structure]:
    return [each for each in source.structures if any(matches(name, each.name) for name in names)]


def _with_drawings(pair: Pair, labels: LabelSet, as_predicted: Mapping[StructureSet, LabelSet]) -> Pair:
    def drawn(side: MaskFile, wanted: LabelSet) -> MaskFile:
        if side.source is None:
            return side
        drawing = dicom_selection.match_labels(side.source, wanted)
        if series := side.series or pair.series:
            dicom_selection.require_same_frame(drawing, series)
        return replace(side, drawing=drawing)

    if prediction := pair.prediction:
        prediction = drawn(prediction, as_predicted[prediction.source]) if prediction.source else prediction
    return replace(pair, reference=drawn(pair.reference, labels), prediction=prediction)


def has_automatic_reference(pair: Pair) -> bool:
    """Tell whether the reference is autoseg's own uncorrected contour. A faulty one is refused when it is read."""
    drawing = pair.reference.drawing
    if not drawing or not drawing.source.by_autoseg:
        return False
    try:
        return any(is_automatic(drawing, stack) for stack in _stacks(pair.reference, drawing, _grid_of(pair)))
    except InputError:
        return False


def read_pair(pair: Pair, labels: LabelSet) -> tuple[list[np.ndarray], LabelSet, Grid]:
    """Read each side's label map, in labels that have a value for each of this case's overlaps."""
    scan = _grid_of(pair)
    drawn = [_drawn(s, s.drawing, scan, s is pair.reference) if s.drawing else [] for s in pair.sides]
    # An image file has one value in a voxel, so that of an ROI inside another stands for both.
    stored = labels
    if drawn[0] and not all(drawn) and not stored.regions:
        stored = stored.allowing(combinations_of(drawn[0][:-1]))
    sides = [masks or _stored(side, stored, scan) for side, masks in zip(pair.sides, drawn, strict=True)]
    labels = labels.allowing(each for masks in sides for each in combinations_of(masks[:-1]))
    label_maps = [labels.paint(masks[:-1]) for masks in sides]
    if labels.ignore_value is not None:
        label_maps[0][sides[0][-1]] = labels.ignore_value
    return label_maps, labels, scan.grid


def _stored(side: MaskFile, labels: LabelSet, scan: Scan) -> list[np.ndarray]:
    """Read an image file as a mask for each label, followed by the mask of the ignored voxels."""
    if can_overlap(side.masks) and not labels.overlap_freely:
        labels = labels.with_overlap_codes()
    own = side.legend or labels
    label_map = read_mask(side.masks, own, scan)
    return [*masks_by_name(label_map, own, labels), label_map == (own.ignore_value or -1)]


def _drawn(side: MaskFile, drawing: Drawing, scan: Scan, is_reference: bool) -> list[np.ndarray]:
    """Rasterise each label's ROIs, then the ignored ones. Without the series, the other side's grid must hold them."""
    groups, refusals = (*drawing.groups, drawing.ignored), []
    for stack in _stacks(side, drawing, scan):
        try:
            notes: list[str] = []
            masks = list(read_masks(drawing.source, groups, stack, notes.append, is_reference or not side.series))
            if not side.series and any(note.endswith(CUT) for note in notes):
                raise InputError(f"{side.path} reaches beyond the mask that it is compared with. {ADD_SERIES}")
            return [onto_scan(side.path, canonical(Volume(mask, stack.grid)), scan) for mask in masks]
        except InputError as error:
            refusals.append(error)
    raise refusals[0]


def _grid_of(pair: Pair) -> Scan:
    if not pair.series and (file := next((side.masks for side in pair.sides if side.source is None), None)):
        return scan_of_mask(file)
    segmentations = [side.path for side in pair.sides if side.source and side.source.modality == "SEG"]
    grid = pair.series.require_stack().grid if pair.series else segmentation_grid(segmentations)
    if grid is None:
        raise InputError(f"{pair.reference.path} has no voxel grid without its images. {ADD_SERIES}")
    return Scan((), Orientation.of(grid).grid(grid), ImageHeader(grid, ".nii.gz"))


def _stacks(side: MaskFile, drawing: Drawing, scan: Scan) -> Iterator[Stack]:
    """List the slice stacks that the file may be drawn on, since an image file need not keep the series' axes."""
    if side.series:
        stacks = [side.series.require_stack()]
    else:
        orders = ((0, 1, 2), (1, 0, 2), (2, 0, 1))
        stacks = [Stack.even(Orientation(order, ()).grid(scan.header.grid)) for order in orders]
    return (stack_for(drawing.source, each) for each in stacks)
