"""A dataset folder: its description, and which files make each case. Nothing here writes to it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from autoseg.errors import InputError
from autoseg.io import folders
from autoseg.io.cases import Case, Scan, find_cases
from autoseg.io.description import Description
from autoseg.io.images import count_channels, read_image
from autoseg.io.masks import WHITE, read_declared, read_mask, read_whole_numbers
from autoseg.labels import Label, LabelSet
from autoseg.storage import read_json

T = TypeVar("T")

_MAX_INFERRED_LABELS = 200
_READING_THREADS = 4


@dataclass(frozen=True)
class Dataset:
    root: Path
    channels: tuple[str, ...]
    labels: LabelSet
    cases: tuple[Case, ...]
    """Sorted by id."""
    patients: dict[str, str] | None = None
    """The patient of every case, if dataset.json names patients."""
    notes: tuple[str, ...] = ()
    """What was inferred rather than declared."""
    labels_on_image_grid: bool = False


def open_dataset(root: Path) -> Dataset:
    """List and pair the files, or refuse with every fault. Voxels are read only to infer labels, or to refuse."""
    description = _read_description(root)
    faults: list[str] = []
    notes: list[str] = []
    channels = description.channels()
    if description.dataset:
        cases = [
            Case(folders.normal_id(name), tuple(root / image for image in files.images), root / files.label)
            for name, files in sorted(description.dataset.items())
        ]
        faults += [
            f"{root / 'dataset.json'}: the id {case.id!r} under `dataset` cannot name a file. Choose another."
            for case in cases
            if not case.id or Path(case.id).name != case.id
        ]
    else:
        cases = _pair(root / "imagesTr", root / "labelsTr", len(channels) if channels else None, faults)
    if channels is None and cases:
        count = sum(_read_each(count_channels, cases[0].images, faults))
        channels = tuple(f"channel_{index}" for index in range(count))
        notes.append(f"dataset.json names no channels; the files have {count}")
    label_paths = [case.label for case in cases if case.label]
    labels = description.label_set() or _infer_labels(label_paths, faults, notes)
    patients = _patients(description, root, cases, faults)
    if faults or not channels or not labels:
        # The dataset is refused anyway, so take the time to find the damaged files too.
        _read_each(lambda path: len(read_image(path)), [path for case in cases for path in case.images], faults)
        if declared := description.label_set():
            _read_each(lambda path: read_declared(path, declared).grid, label_paths, faults)
        raise InputError(*dict.fromkeys(faults))
    return Dataset(root, channels, labels, tuple(cases), patients, tuple(notes), description.labels_on_image_grid)


def find_test_cases(dataset: Dataset) -> list[Case]:
    """The cases of imagesTs, each with its label if labelsTs has one."""
    images, labels = dataset.root / "imagesTs", dataset.root / "labelsTs"
    if not images.is_dir() or not folders.list_images(images):
        return []
    faults: list[str] = []
    references = folders.by_stem(folders.list_images(labels), faults) if labels.is_dir() else {}
    # X_0000 is a whole id where a label has that name, or where the training ids are of that form.
    stems = {folders.stem_of(path) for path in folders.list_images(images)}
    whole_names = any(name.endswith("_0000") for name in stems & set(references)) or all(
        folders.stem_of(case.images[0]) == case.id and folders.split_channel(case.id) for case in dataset.cases
    )
    cases = find_cases(images, len(dataset.channels), separate=whole_names or None)
    cases = [replace(case, label=references.pop(case.id, None)) for case in cases]
    faults += [_no_image_fault(path, images) for path in references.values()]
    if faults:
        raise InputError(*faults)
    return cases


def read_label(dataset: Dataset, case: Case, scan: Scan) -> np.ndarray:
    """The case's label map on `scan.grid`, in the declared values."""
    if case.label is None:
        raise ValueError(f"the case {case.id} has no label")
    return read_mask(case.label, dataset.labels, scan, dataset.labels_on_image_grid)


def _read_description(root: Path) -> Description:
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Give the folder that holds imagesTr and labelsTr.")
    path = root / "dataset.json"
    if not path.exists():
        return Description()
    return read_json(path, Description, "Correct the file; datasets_spec/README.md describes its keys.")


def _pair(images: Path, labels: Path, channel_count: int | None, faults: list[str]) -> list[Case]:
    """The cases that have images and a label. The labels' names decide the ids."""
    absent = [folder for folder in (images, labels) if not folder.is_dir() or not folders.list_images(folder)]
    if absent:
        way_out = "Put the scans in imagesTr and their masks in labelsTr, as NIfTI, NRRD or MHA files."
        raise InputError(*(f"{folder} is missing or holds no image files. {way_out}" for folder in absent))
    label_files = folders.by_stem(folders.list_images(labels), faults)
    whole: dict[str, Path] = {}
    numbered: dict[str, folders.ChannelFiles] = defaultdict(dict)
    for stem, path in folders.by_stem(folders.list_images(images), faults).items():
        parts = folders.split_channel(stem)
        if stem in label_files:
            whole[stem] = path
        elif parts and parts[0] in label_files:
            numbered[parts[0]][parts[1]] = path
        else:
            name = parts[0] if parts and (parts[1] == 0 or (channel_count or 1) > 1) else stem
            faults.append(f"{path} has no label. Add {labels / name} with any image ending, or remove the image.")
    if channel_count is None:
        counts = Counter(map(len, numbered.values()))
        channel_count = max(counts, key=lambda count: (counts[count], count), default=1)
    cases = []
    for name, label in sorted(label_files.items()):
        files = numbered.get(name)
        if name in whole:
            cases.append(Case(name, (whole[name],), label))
            faults += [folders.same_case_fault(whole[name], files[min(files)])] if files else []
        elif files:
            cases.append(Case(name, tuple(files[index] for index in sorted(files)), label))
            faults += folders.channel_faults(name, files, channel_count)
        else:
            faults.append(_no_image_fault(label, images))
    return cases


def _no_image_fault(label: Path, images: Path) -> str:
    return (
        f"{label} has no image. Add {images / folders.stem_of(label)}_0000 with any image ending, or remove the label."
    )


def _infer_labels(paths: list[Path], faults: list[str], notes: list[str]) -> LabelSet | None:
    def values_in(path: Path) -> set[int]:
        values = read_whole_numbers(path)[1]
        if len(values) > _MAX_INFERRED_LABELS or not all(0 < value < 2**32 for value in values):
            raise InputError(
                f"{path} holds {len(values)} values from {min(values)} to {max(values)}, which is unlike a mask. "
                "Give a mask with 0 for background and a positive value for each structure."
            )
        return values

    per_case = _read_each(values_in, paths, faults)
    values = sorted(set().union(*per_case))
    if not values:
        if not faults:
            faults.append(
                f"{paths[0].parent} holds only empty masks, so there is nothing to learn. Check their export."
            )
        return None
    notes.append(f"dataset.json names no labels; the masks hold {', '.join(map(str, values))}")
    if values == [1, WHITE] and {1, WHITE} not in per_case:
        values = [1]
        notes.append(f"no mask holds both 1 and {WHITE}, so they are read as one structure")
    return LabelSet(labels=tuple(Label(name=f"label_{value}", value=value, members=(value,)) for value in values))


def _patients(description: Description, root: Path, cases: list[Case], faults: list[str]) -> dict[str, str] | None:
    declared = description.patient_of_case()
    if declared is None:
        return None
    known = {case.id for case in cases}
    for path in folders.list_images(root / "imagesTs") if (root / "imagesTs").is_dir() else ():
        stem = folders.stem_of(path)
        known |= {stem, (folders.split_channel(stem) or (stem,))[0]}
    if unknown := sorted(set(declared) - known):
        faults.append(
            f"{root / 'dataset.json'}: `patients` lists {', '.join(unknown)}, but there is no such case. "
            "Use the names of the label files without their endings, or remove those entries."
        )
    return {case.id: declared.get(case.id, case.id) for case in cases}


def _read_each(read: Callable[[Path], T], paths: Iterable[Path], faults: list[str]) -> list[T]:
    """The results for the files that are accepted. The others add to `faults`."""
    results = []
    with ThreadPoolExecutor(_READING_THREADS) as pool:
        for future in [pool.submit(read, path) for path in paths]:
            try:
                results.append(future.result())
            except InputError as error:
                faults += error.faults
    return results
