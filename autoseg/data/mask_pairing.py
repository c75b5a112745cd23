"""Pairs predictions with references in any format, and reads each pair onto one grid."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from autoseg.core.errors import InputError, first_few
from autoseg.core.geometry import Grid, canonical
from autoseg.core.labels import LabelSet
from autoseg.data import named_masks
from autoseg.data.cases import Case, Scan, mask_files, read_scan
from autoseg.data.dataset import Dataset, find_test_cases, is_dataset, open_dataset, read_description
from autoseg.data.dataset_labels import allowing_overlaps, infer_labels
from autoseg.data.layouts import Names
from autoseg.data.legends import in_common_values, share_names, with_legend
from autoseg.data.mask_files import MaskFile, Pair, involves_dicom, list_masks, without_kind
from autoseg.data.masks import is_automatic, read_declared, read_mask, scan_of_mask
from autoseg.data.named_masks import is_complete
from autoseg.data.patients import guess_patients, joined, with_unlisted
from autoseg.data.sources import series_ids
from autoseg.io import folders, regrid
from autoseg.io.description import Description
from autoseg.io.faults import read_each
from autoseg.io.header import ImageHeader
from autoseg.io.images import KNOWN_EXTENSIONS, PICTURES, extension_of, is_in_pixels
from autoseg.io.names import spelling, unpadded
from autoseg.io.patterns import has_word
from autoseg.io.viewers import read_legend

_LABEL_FOLDERS = ("labelsTr", "labelsTs")


@dataclass(frozen=True)
class Comparison:
    labels: LabelSet
    pairs: dict[str, Pair]
    patients: dict[str, str]
    notes: list[str]
    channels: tuple[str, ...]
    """The names of the channels, if the references are a dataset's."""
    labels_on_image_grid: bool

    @cached_property
    def in_pixels(self) -> bool:
        """Whether the references lie on pictures without a spacing."""
        sides = (pair.reference for pair in self.pairs.values())
        paths = [each.case.images[0] if each.case else next(iter(mask_files(each.masks)), each.path) for each in sides]
        return any(map(is_in_pixels, paths))

    def renamed(self, names: Mapping[str, str]) -> Comparison:
        pairs = {names.get(case, case): pair for case, pair in self.pairs.items()}
        return replace(self, pairs=pairs, patients={names.get(case, case): own for case, own in self.patients.items()})

    def is_automatic(self, case: str) -> bool:
        """Tell whether the reference is a contour that autoseg drew and nobody corrected."""
        pair = self.pairs[case]
        if not pair.reference.source:
            return is_automatic(pair.reference.masks, self.labels)
        from autoseg.data import dicom_masks

        return dicom_masks.has_automatic_reference(pair)

    def read(self, case: str) -> tuple[np.ndarray, np.ndarray, LabelSet, Grid]:
        """Read the reference and the prediction in the canonical orientation. A missing prediction is empty."""
        pair, labels = self.pairs[case], self.labels
        if any(side.source for side in pair.sides):
            from autoseg.data import dicom_masks

            masks, labels, grid = dicom_masks.read_pair(pair, labels)
        else:
            scan = pair.reference.case and read_scan(pair.reference.case, len(self.channels))
            masks, grid = self._on_scan(pair.sides, scan) if scan else self._on_own_grid(pair.sides)
            if pair.prediction and pair.prediction.legend:
                masks, labels = in_common_values(masks, (labels, pair.prediction.legend), labels)
        return masks[0], masks[1] if pair.prediction else np.zeros_like(masks[0]), labels, grid

    def _on_scan(self, sides: list[MaskFile], scan: Scan) -> tuple[list[np.ndarray], Grid]:
        masks = [read_mask(side.masks, side.legend or self.labels, scan, self.labels_on_image_grid) for side in sides]
        return masks, scan.grid

    def _on_own_grid(self, sides: list[MaskFile]) -> tuple[list[np.ndarray], Grid]:
        """Read the masks onto the reference's grid, grown to hold the prediction if both are crops of one scan."""
        stored = [read_declared(side.masks, side.legend or self.labels) for side in sides]
        masks = list(map(canonical, stored))
        if masks[0].grid.matches(masks[-1].grid):
            return [mask.data for mask in masks], masks[0].grid
        reference, prediction = (mask.grid for mask in stored)
        # Masks of one size that lie apart have a wrong header rather than different crops.
        cropped = sorted(reference.shape) != sorted(prediction.shape) and not regrid.header_lost(prediction, reference)
        if cropped and (grid := common_grid(masks[0].grid, masks[1].grid)):
            return self._on_scan(sides, Scan((), grid, ImageHeader(grid, ".nii.gz")))
        # The setting says that the references' headers are wrong, while a prediction has its image's.
        misplaced = self.labels_on_image_grid and reference.shape == prediction.shape
        # 3D Slicer saves an empty segmentation as one voxel, at no position.
        return self._on_scan(sides, scan_of_mask(sides[-1 if misplaced or stored[0].data.size == 1 else 0].masks))


def common_grid(first: Grid, second: Grid) -> Grid | None:
    """Find the smallest grid of which both are crops, if they overlap and there is one."""
    start = np.rint(second.index_map(first)[:3, 3]).astype(int)
    stop = start + second.shape

    def crop(low: np.ndarray, high: np.ndarray) -> Grid:
        affine = first.affine.copy()
        affine[:, 3] = first.affine @ [*low, 1]
        return Grid(tuple((high - low).tolist()), affine)

    if not crop(start, stop).matches(second) or (start >= first.shape).any() or (stop <= 0).any():
        return None
    return crop(np.minimum(start, 0), np.maximum(stop, first.shape))


def compare(references: Path, predictions: Path, labels: LabelSet | None = None) -> Comparison:
    """Pair the files, or refuse with every fault. Undeclared labels are inferred from the masks' values or ROIs."""
    description = _find_description(references, predictions)
    labels = labels or description.label_set()
    faults: list[str] = []
    notes: list[str] = []
    if dicom := involves_dicom(references, predictions):
        from autoseg.data import dicom_masks

        parts, predicted, dataset = dicom_masks.list_sides(references, predictions, labels, faults)
    else:
        parts, dataset = _list_references(references, labels)
        names = Names((), dataset.labels if dataset else labels)
        predicted = _list_images(predictions, names, [each.name for part in parts for each in part])
    known = [each for part in parts for each in part]
    pairs = _pair(known, predicted, references.is_file() and predictions.is_file())
    matches = {pair.reference: pair.prediction for pair in pairs if pair.prediction}
    if not matches:
        raise InputError(
            *faults,
            f"Nothing in {predictions}{_listed(predicted)} is named like a reference in {references} "
            f"({first_few([pair.id for pair in pairs])}), or belongs to the series of a reference. Give each "
            "prediction the name of its reference.",
        )
    # Predictions for a dataset's test cases are not missing its training cases, nor is one file missing the others.
    expected = {each for part in parts if not matches.keys().isdisjoint(part) for each in part}
    pairs = [pair for pair in pairs if pair.prediction or (predictions.is_dir() and pair.reference in expected)]

    if dataset and (labels.names == dataset.labels.names if labels else not dicom and not dataset.labels_inferred):
        labels = dataset.labels  # They have the values that the dataset's models give to overlaps.
    legend = read_legend(predictions if predictions.is_dir() else predictions.parent)
    if dicom:
        labels = labels or description.with_settings(
            dicom_masks.infer_roi_labels([pair for pair in pairs if pair.prediction], notes)
        )
        pairs = dicom_masks.match_rois(pairs, labels, faults, notes)
    else:
        pairs.sort(key=lambda pair: pair.id)
        scored = [*(pair.reference for pair in pairs), *matches.values()]
        if legend and all(named_masks.list_masks(pair.reference.masks) for pair in pairs):
            scored = [pair.reference for pair in pairs]
        is_declared = labels is not None
        labels = labels or infer_labels([each.masks for each in scored], description, faults, notes, {1})
        if faults or labels is None:
            raise InputError(*faults)
        if legend and len(scored) == len(pairs) and len(labels.labels) > 1 and not is_declared:
            _require_named_alike(legend, labels, predictions)
        pairs = _with_complete_references(pairs, labels if is_declared else _as_drawn(labels, known), faults, notes)
        unsettled = [] if dataset and labels is dataset.labels else [each.masks for each in known]
        labels = allowing_overlaps(unsettled, labels, notes, [each.masks for pair in pairs for each in pair.sides])
    used = set(matches.values())
    if references.is_dir() and (unused := [each for each in predicted if each not in used]):
        notes.append(f"{len(unused)} prediction(s){_listed(unused)} have no reference, and are not scored")

    by_id: dict[str, Pair] = {}
    for pair in sorted(pairs, key=lambda pair: pair.id):
        pair = replace(pair, prediction=with_legend(pair.prediction, legend, labels))
        if (earlier := by_id.setdefault(pair.id, pair)) is not pair:
            faults.append(f"{earlier.reference.path} and {pair.reference.path} are references of one case. Keep one.")
    if faults:
        raise InputError(*faults)
    if dicom:
        recorded = {case: pair.patient or case for case, pair in by_id.items()}
        patients = joined(with_unlisted((dataset and dataset.patients) or {}, recorded))
    elif (declared := description.patient_of_case()) is not None:
        patients = {case: declared.get(case, case) for case in by_id}
    else:
        cases = [pair.reference.case for pair in by_id.values() if pair.reference.case]
        slices = all(extension_of(pair.reference.path) in PICTURES for pair in by_id.values())
        patients = dataset.patients_of(cases) if dataset else guess_patients(by_id, slices)
    channels = dataset.channels if dataset else ()
    return Comparison(labels, by_id, patients, notes, channels, description.labels_on_image_grid)


def compare_cases(dataset: Dataset, cases: Sequence[Case], contours: Mapping[str, Path]) -> Comparison:
    """Pair a dataset's labelled cases with the label maps that a model of that dataset drew for them."""
    predictions = {case: MaskFile(path, legend=dataset.labels) for case, path in contours.items()}
    pairs = {case.id: Pair(MaskFile.label_of(case), predictions.get(case.id)) for case in cases}
    files = [pair.reference.masks for pair in pairs.values() if not pair.reference.source]
    labels, patients = allowing_overlaps([], dataset.labels, [], files), dataset.patients_of(cases)
    return Comparison(labels, pairs, patients, [], dataset.channels, dataset.labels_on_image_grid)


def _with_complete_references(pairs: list[Pair], labels: LabelSet, faults: list[str], notes: list[str]) -> list[Pair]:
    complete = dict(read_each(lambda pair: (pair, is_complete(pair.reference.masks, labels)), pairs, faults))
    notes += [
        f"{pair.id} lacks a label, and is left out, as dataset.json says" for pair in complete if not complete[pair]
    ]
    if not faults and not any(complete.values()):
        faults.append(f"{pairs[0].reference.path} and the other references all lack a label. Check `absent`.")
    return [pair for pair in complete if complete[pair]]


def _require_named_alike(legend: LabelSet, inferred: LabelSet, predictions: Path) -> None:
    if not share_names(legend, inferred):
        raise InputError(
            f"{predictions} holds {first_few(legend.names)}, but the references hold {first_few(inferred.names)}. "
            "Name those to score under `labels` in a dataset.json beside the references."
        )


def _as_drawn(inferred: LabelSet, references: Sequence[MaskFile]) -> LabelSet:
    """Leave out the labels that only predictions have."""
    drawn = {spelling(mask.name) for each in references for mask in named_masks.list_masks(each.masks) or ()}
    return inferred.model_copy(update={"labels": tuple(own for own in inferred.labels if spelling(own.name) in drawn)})


def folder_names(masks: Comparison, predictions: Path) -> dict[str, str]:
    """Give the names that `--folder-names` gave the predictions of DICOM cases, by the cases' ids."""
    named = series_ids(predictions if predictions.is_dir() else predictions.parent)
    names = {
        case: folders.stem_of(pair.prediction.path).removesuffix(".dcm")
        for case, pair in masks.pairs.items()
        if pair.reference.source and pair.prediction
    }
    counts = Counter([*masks.pairs, *names.values()])
    return {case: name for case, name in names.items() if name in named and counts[name] == 1}


def _pair(references: Sequence[MaskFile], predictions: Sequence[MaskFile], as_given: bool) -> list[Pair]:
    """Pair by series and by name. Between two DICOM files, only the series counts."""
    dicom = any(each.source for each in (*references, *predictions))
    name_counts = Counter(each.name for each in references)
    series_counts = Counter(digest for each in references for digest in each.digests)
    by_name, by_series = defaultdict(list), defaultdict(list)
    for each in predictions:
        by_name[each.name].append(each)
        for digest in each.digests if dicom else ():
            by_series[digest].append(each)
    shortened = {} if dicom else match_names(name_counts, by_name)
    # A tool that was given the folder of images names its masks after them.
    scans = {each.name: folders.stem_of(each.case.images[0]) for each in references if each.case}
    if len(set(scans.values())) == len(scans):
        shortened = {name: scan for name, scan in scans.items() if scan in by_name and scan not in scans} | shortened

    pairs = []
    for reference in references:
        named = predictions if as_given else by_name[shortened.get(reference.name, reference.name)]
        fitting = {each for each in named if not (each.source and reference.source)}
        fitting.update(each for digest in reference.digests for each in by_series[digest])
        if len(fitting) > 1:
            first, second, *_ = sorted(each.path for each in fitting)
            raise InputError(f"{first} and {second} are predictions of one case. Keep one.")
        prediction = fitting.pop() if fitting else None
        if prediction and name_counts[reference.name] > 1 and not (dicom and prediction.digests):
            way_out = "Name it by its case's id." if dicom else "Give either labelsTr or labelsTs as the references."
            raise InputError(f"{prediction.path} is named like several references. {way_out}")
        pairs.append(Pair(reference, prediction, any(series_counts[digest] > 1 for digest in reference.digests)))
    return pairs


def match_names(references: Iterable[str], predictions: Iterable[str]) -> dict[str, str]:
    """Match equal names, and then names without their leading zeros and suffixes such as _seg or _0000."""
    unmatched = set(references), set(predictions)
    matches = {name: name for name in unmatched[0] & unmatched[1]}
    groups: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, names in enumerate(unmatched):
        for name in sorted(names - set(matches)):
            groups[unpadded(without_kind(name))][side].append(name)
    for cases, candidates in groups.values():
        if len(cases) == len(candidates) == 1:
            matches[cases[0]] = candidates[0]
        elif cases and candidates:
            raise InputError(
                f"It is unclear which of the predictions {', '.join(candidates)} belongs to which of the references "
                f"{', '.join(cases)}. Give each prediction the name of its reference."
            )
    return matches


def _find_description(references: Path, predictions: Path) -> Description:
    """Read the references' dataset.json, their dataset's, or the one that nnU-Net leaves beside its predictions."""
    beside, theirs = (path if path.is_dir() else path.parent for path in (references.absolute(), predictions))
    places = [beside, beside.parent, theirs] if has_word("masks", beside.name) else [beside, theirs]
    return next((read_description(place) for place in places if (place / "dataset.json").is_file()), Description())


def _list_references(references: Path, labels: LabelSet | None) -> tuple[list[list[MaskFile]], Dataset | None]:
    """List a dataset's training and test references apart, or else a plain folder's references."""
    if is_dataset(references):
        dataset = open_dataset(references)
        has_tests = (references / "labelsTs").is_dir() or (dataset.stated_layout and dataset.stated_layout.test_labels)
        groups = dataset.cases, find_test_cases(dataset) if has_tests else []
        return [[MaskFile.label_of(case) for case in cases if case.label] for cases in groups], dataset
    places = [references / name for name in _LABEL_FOLDERS if (references / name).is_dir()] or [references]
    return [_list_images(place, Names((), labels)) for place in places], None


def _list_images(path: Path, names: Names, known: Collection[str] = ()) -> list[MaskFile]:
    if not (found := list_masks(path, names, known)):
        folders.require_no_jpeg(path, ())
        raise InputError(f"{path} is not a mask, and holds none. Give {KNOWN_EXTENSIONS}, RTSTRUCT or SEG files.")
    return found


def _listed(files: Sequence[MaskFile]) -> str:
    """Name a few of the image files, in brackets. A DICOM file's name is often its patient's."""
    names = [each.path.name for each in files if not each.source]
    return f" ({first_few(names)})" if names else ""
