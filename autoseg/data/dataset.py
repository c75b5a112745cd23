"""A dataset folder: its description, and which files make each case. Nothing here writes to it."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from autoseg.core.errors import InputError
from autoseg.core.labels import LabelSet
from autoseg.data import file_dataset
from autoseg.data.cases import Case, Scan, read_scan
from autoseg.data.dataset_labels import settle_labels
from autoseg.data.drafts import with_drafts
from autoseg.data.exclusions import Exclusions
from autoseg.data.file_dataset import TEST_FOLDERS, UNLABELLED
from autoseg.data.layouts import Names
from autoseg.data.masks import read_declared, read_drawing, read_mask
from autoseg.data.named_masks import is_complete
from autoseg.data.patients import guess_patients, joined, with_unlisted
from autoseg.io import folders
from autoseg.io.description import CaseFiles, Description, Layout
from autoseg.io.dicom.files import holds_dicom
from autoseg.io.dicom.series import Series
from autoseg.io.faults import read_each
from autoseg.io.images import PICTURES, count_channels, extension_of, is_in_pixels, read_image
from autoseg.io.names import Channel
from autoseg.runtime.storage import read_json

_COLOURS = {"rgb": ("R", "G", "B"), "rgb_to_0_1": ("rgb_to_0_1",) * 3}
"""The names by which one entry of `channel_names` stands for a picture's three colours."""


@dataclass(frozen=True)
class Dataset:
    root: Path
    channels: tuple[str, ...]
    labels: LabelSet
    cases: tuple[Case, ...]
    """Sorted by id."""
    patients: dict[str, str] | None = None
    """The patient of every case, if dataset.json names patients, under the id of the patient's first case."""
    notes: tuple[str, ...] = ()
    """What was inferred rather than declared."""
    labels_on_image_grid: bool = False
    left_out: Mapping[Series, str] = field(default_factory=dict)
    """The DICOM series that are in no case, each with the reason."""
    exclude: tuple[str, ...] = ()
    accept: tuple[str, ...] = ()
    """The cases that are used even if they are outliers."""
    labels_inferred: bool = False
    """Whether each value in the masks was taken for a class, as nothing said what they mean."""
    optional_channels: tuple[int, ...] = ()
    unlabelled: tuple[Case, ...] = ()
    """The scans to learn from without labels. None of them is among `cases`."""
    layout: str = ""
    """How the files were found, in words."""
    stated_layout: Layout | None = None
    in_pixels: bool = False
    """The scans are pictures without a spacing."""

    @property
    def recorded_patients(self) -> dict[str, str] | None:
        """Map each case to the first case of its patient, if DICOM headers or the layout's folders name patients."""
        if not any(map(_recorded_patient, self.cases)):
            return None
        return _grouped(self.cases)

    def patients_of(self, cases: Sequence[Case]) -> dict[str, str]:
        """Group any cases, such as training, test and unlabelled ones together, as the training cases are grouped."""
        if (declared := read_description(self.root).patient_of_case()) is None:
            return _grouped(cases)
        return joined(with_unlisted(declared, {case.id: _recorded_patient(case) or case.id for case in cases}))

    def without(self, ids: Collection[str]) -> Dataset:
        patients = self.patients and {case: patient for case, patient in self.patients.items() if case not in ids}
        cases, unlabelled = (tuple(case for case in own if case.id not in ids) for own in (self.cases, self.unlabelled))
        return replace(self, cases=cases, unlabelled=unlabelled, patients=patients)


def _recorded_patient(case: Case) -> str | None:
    return case.series[0].patient if case.series else case.patient


def _grouped(cases: Sequence[Case]) -> dict[str, str]:
    """Group the cases by their recorded patients, and by the names of their patients' folders or their own ids."""
    slices = all(extension_of(case.images[0]) in PICTURES for case in cases)
    guessed = guess_patients((case.id for case in cases if not _recorded_patient(case)), slices)
    owners = guess_patients({case.patient for case in cases if case.patient})  # A folder may be one visit's.
    by_folder = {case.id: owners[case.patient] for case in cases if case.patient}
    return joined({case.id: _recorded_patient(case) or case.id for case in cases}, guessed, by_folder)


def open_dataset(root: Path, planned: LabelSet | None = None) -> Dataset:
    """List and pair the files, or refuse with every fault. An experiment's `planned` labels keep their overlaps."""
    dataset, faults = survey_dataset(root, planned)
    if dataset is not None and not faults:
        return dataset
    if dataset is not None:
        read_each(lambda case: len(read_case(dataset, case)), dataset.cases, faults)
    raise InputError(*dict.fromkeys(faults))


def survey_dataset(root: Path, planned: LabelSet | None = None) -> tuple[Dataset | None, list[str]]:
    """Return the dataset of the sound cases, and the faults of the rest. Without channels or labels, it is None."""
    description = read_description(root)
    exclusions, faults = Exclusions(root, description.exclude), list[str]()
    if description.dataset or description.layout or file_dataset.is_nnunet(root) or not holds_dicom(root):
        dataset = _survey_files(root, description, exclusions, faults, planned)
    else:
        dataset = _survey_studies(root, description, exclusions, faults, planned)
        if dataset is None and file_dataset.has_pairs(root, description):  # The scans' DICOM was kept beside them.
            faults.clear()
            dataset = _survey_files(root, description, exclusions, faults, planned)
    if dataset is None:
        return None, faults
    dataset = replace(
        dataset,
        optional_channels=description.optional_indices(dataset.channels),
        stated_layout=description.layout,
        exclude=tuple(description.exclude),
        accept=tuple(map(folders.normal_id, description.accept)),
    )
    if exclusions.faults():  # The entries may name test cases.
        read_each(lambda found: _test_cases(found, exclusions), [dataset], [])
    faults += exclusions.faults()
    faults += [fault for case in (*dataset.cases, *dataset.unlabelled) for fault in case.faults]
    patients = _patients(description, dataset, exclusions, faults)
    if not dataset.cases and not faults:
        faults.append(f"{root} has no case left to train on. Check `exclude`, `labels` and `channel_names`.")
    sound = replace(dataset, patients=patients).without({case.id for case in dataset.cases if case.faults})
    return sound, faults


def read_case(dataset: Dataset, case: Case) -> tuple[Scan, np.ndarray]:
    """Read the scan and its label map, or refuse with the faults of both."""
    try:
        scan = read_scan(case, len(dataset.channels))
    except InputError as error:
        faults = list(error.faults)
        if case.label and not case.drawing:
            read_each(lambda path: read_declared(path, dataset.labels).grid, [case.label], faults)
        raise InputError(*faults) from None
    return scan, read_label(dataset, case, scan)


def read_label(dataset: Dataset, case: Case, scan: Scan) -> np.ndarray:
    """Read the case's label map onto `scan.grid`, in the declared values."""
    if case.drawing:
        return read_drawing(case.drawing, case.series[case.drawing.channel], dataset.labels, scan)
    if case.label is None:
        raise ValueError(f"the case {case.id} has no label")
    return read_mask(case.label, dataset.labels, scan, dataset.labels_on_image_grid)


def is_dataset(root: Path) -> bool:
    """Tell whether a folder holds image files with their masks, rather than scans or masks alone."""
    if not root.is_dir():
        return False
    own = read_description(root)
    return bool(own.dataset or own.layout or (root / "imagesTr").is_dir() or file_dataset.has_pairs(root, own))


def read_description(root: Path) -> Description:
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Give the folder that holds the scans and their masks.")
    path = root / "dataset.json"
    if not path.exists():
        return Description()
    description = read_json(path, Description, "Correct the file; datasets_spec/README.md describes its keys.")
    listed = {
        case: CaseFiles(images=[_expanded(image, root) for image in files.images], label=_expanded(files.label, root))
        for case, files in (description.dataset or {}).items()
    }
    exclude = [_expanded(entry, root) for entry in description.exclude]
    return description.model_copy(update={"dataset": listed or None, "exclude": exclude}).read_from(path)


def _expanded(path: str, root: Path) -> str:
    """Fill in environment variables, as nnU-Net does. Unless it is set, nnUNet_raw is the dataset's parent folder."""
    if "$" not in path or (root / path).exists():
        return path
    filled = re.sub(r"\$nnUNet_raw\b|\$\{nnUNet_raw\}", lambda _: str(root.resolve().parent), os.path.expandvars(path))
    if unset := re.match(r"\$\{?(\w+)\}?[/\\]", filled):
        raise InputError(
            f"{root / 'dataset.json'}: a path begins with ${unset[1]}, which is not set. Set that environment "
            "variable, or write the path out."
        )
    return filled


def find_test_cases(dataset: Dataset) -> list[Case]:
    """List the cases of imagesTs, each with its label if there is one."""
    return _test_cases(dataset, Exclusions(dataset.root, dataset.exclude))


def _test_cases(dataset: Dataset, exclusions: Exclusions) -> list[Case]:
    images, labels = (dataset.root / name for name in TEST_FOLDERS)
    names = Names(Channel.each_named(dataset.channels, dataset.optional_channels), dataset.labels)
    cases = file_dataset.list_tests(dataset.root, dataset.stated_layout, names, dataset.cases, exclusions)
    if cases or not holds_dicom(images):
        faults: list[str] = []
        scored = read_each(lambda case: bool(case.label and is_complete(case.label, dataset.labels)), cases, faults)
        if faults:
            raise InputError(*faults)
        return [case if own else replace(case, label=None) for case, own in zip(cases, scored, strict=True)]
    from autoseg.data import dicom_dataset

    return dicom_dataset.find_test_cases(
        filter(Path.is_dir, (images, labels)), dataset.channels, dataset.optional_channels, dataset.labels, exclusions
    )


def _survey_studies(
    root: Path, description: Description, exclusions: Exclusions, faults: list[str], planned: LabelSet | None
) -> Dataset | None:
    from autoseg.data import dicom_dataset

    notes: list[str] = []
    try:
        channels, labels, found = dicom_dataset.find_training_cases(
            root, TEST_FOLDERS, description, exclusions, faults, notes, planned
        )
    except InputError as error:
        faults += error.faults
        return None
    files = file_dataset.list_unlabelled(root, file_dataset.names_of(description, channels), (), exclusions, faults)
    dataset = Dataset(root, channels, labels, tuple(found.cases), notes=tuple(notes), left_out=found.left_out)
    return replace(dataset, unlabelled=(*found.unlabelled, *files), layout="DICOM studies")


def _survey_files(
    root: Path, description: Description, exclusions: Exclusions, faults: list[str], planned: LabelSet | None
) -> Dataset | None:
    notes: list[str] = []
    export, declared = None, description.label_set()
    if holds_dicom(root / UNLABELLED):
        from autoseg.data import dicom_dataset

        export = dicom_dataset.read_unlabelled(root, exclusions, faults)
    series = {each.id for each in export.series} if export else ()
    listing = file_dataset.list_training(root, description, exclusions, faults, series)
    drafts, channels = listing.drafts, listing.channels
    cases, unlabelled = with_drafts(listing.cases, listing.unlabelled, drafts)
    if channels and not description.channels():
        notes.append(f"dataset.json names no channels; the files are named {', '.join(channels)}")
    if channels is None and cases and (counts := read_each(count_channels, cases[0].images, faults)):
        channels = tuple(f"channel_{index}" for index in range(sum(counts)))
        notes.append(f"dataset.json names no channels; the files have {len(channels)}")
    if (colours := _COLOURS.get(" ".join(channels or ()).lower())) and cases:
        channels = colours if folders.holds_channels(cases[0].images[0], len(colours)) else channels
    labels, cases, inferred = settle_labels(root, cases, description, faults, notes, planned)
    # No later step reads these cases, and their damaged files belong in the same list.
    unread = [case for case in cases if case.faults or not channels or not labels]
    read_each(lambda path: len(read_image(path)), [path for case in unread for path in case.images], faults)
    if declared:
        read_each(lambda path: read_declared(path, declared).grid, [c.label for c in unread if c.label], faults)
    if not channels or not labels:
        faults += [fault for case in cases for fault in case.faults]
        faults += [] if faults else [f"{root} has no case left to train on. Check `exclude` in dataset.json."]
        return None
    if export:
        named = file_dataset.names_of(description, channels).channels
        studies = dicom_dataset.cases_of(export, named, labels, exclusions, faults)
        cases += [case for case in studies if case.label]
        cases, unlabelled = with_drafts(cases, unlabelled + [case for case in studies if not case.label], drafts)
    dataset = Dataset(root, channels, labels, tuple(cases), None, tuple(notes), description.labels_on_image_grid)
    dataset = replace(dataset, in_pixels=_in_pixels(cases, faults))
    return replace(dataset, labels_inferred=inferred, unlabelled=tuple(unlabelled), layout=listing.layout)


def _in_pixels(cases: Sequence[Case], faults: list[str]) -> bool:
    pictures = [case.images[0] for case in cases if extension_of(case.images[0]) in PICTURES]
    examples = dict(read_each(lambda path: (is_in_pixels(path), path), pictures, []))
    if len(examples) > 1:
        faults.append(f"{examples[True]} has no spacing file, but {examples[False]} has. Give one to all, or to none.")
    return True in examples


def _patients(
    description: Description, dataset: Dataset, exclusions: Exclusions, faults: list[str]
) -> dict[str, str] | None:
    declared, root = description.patient_of_case(), dataset.root
    if declared is None:
        return None
    known = {case.id for case in (*dataset.cases, *dataset.unlabelled)} | {series.id for series in dataset.left_out}
    if set(declared) - known:
        known |= {case.id for found in read_each(find_test_cases, [dataset], faults) for case in found}
    if unknown := sorted(case for case in set(declared) - known if not exclusions.has(case)):
        faults.append(
            f"{root / 'dataset.json'}: `patients` lists {', '.join(unknown)}, but there is no such case. "
            "Use the ids that `autoseg check` shows, or remove those entries."
        )
    unlisted = dataset.recorded_patients or {case.id: case.id for case in dataset.cases}
    # The declared names may identify people, and experiments are passed around.
    return joined(with_unlisted(declared, unlisted))
