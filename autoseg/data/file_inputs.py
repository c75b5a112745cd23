"""The cases in the image files that a model is given."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from autoseg.core.errors import InputError, first_few
from autoseg.data import file_dataset, layouts, pairing
from autoseg.data.cases import Found
from autoseg.data.exclusions import Exclusions
from autoseg.data.layouts import Family, Names, Sorted
from autoseg.data.recognition import names_channels, unknown_layout
from autoseg.io import folders
from autoseg.io.description import Layout
from autoseg.io.images import KNOWN_EXTENSIONS, extension_of
from autoseg.io.patterns import Match, has_word


def find_files(path: Path, layout: Layout | None, names: Names, separate: bool | None = None) -> Found:
    """List the cases in an image file, or in a folder of any layout. Masks are passed over."""
    if path.suffix.lower() == ".img":
        path = path.with_suffix(".hdr" if path.suffix.islower() else ".HDR")
    if not path.is_dir():
        files, parts = [path], [_sort_one_file(path, names)]
    elif not layout and (files := folders.own_images(path)):
        parts = [sort_top(path, files, names)]
    else:
        nothing = Exclusions(path, ())
        parts, files = file_dataset.sort_training(path, layout, names, nothing)
        parts.append(file_dataset.sort_tests(path, layout, names, nothing))
        parts.append(file_dataset.sort_unlabelled(path, names, (), nothing))
        if not layout and (patient := _sort_sequence_folders(path, files, names)):
            parts = [patient]
    faults: list[str] = []
    masks = [each for part in parts for each in part.masks]
    images = list(dict.fromkeys(each for part in parts for each in part.images))
    cases = pairing.Scans(names, {each.case for each in masks}).cases(images, faults, separate)
    if faults:
        raise InputError(*faults)
    if not cases:
        folders.require_no_jpeg(path, files)
    if not cases and files:
        raise unknown_layout(path, files, names, "no file is a scan by a known layout", with_masks=False)
    if not cases:
        raise InputError(
            f"{path} holds no image files ({KNOWN_EXTENSIONS}) and no DICOM. Give the folder that has the images in it."
        )
    used = {file for case in cases for file in case.images} | {each.path for each in masks if each.path.parent != path}
    if rest := [file.relative_to(path).as_posix() for file in files if file not in used and file != path]:
        return Found(cases, warnings=[f"Not contoured, as masks or other scans by their names: {first_few(rest)}."])
    return Found(cases)


def sort_top(folder: Path, files: Sequence[Path], names: Names) -> Sorted:
    """Read a folder's own image files as one patient's, if they are named by their kind, or else as many cases."""
    flat, name = layouts.fit_family(folder, files, layouts.ONE_FOLDER, names), folder.resolve().name
    below = folders.images_in(folder, [path.name for path in folder.iterdir() if has_word("masks", path.name)])
    patient = _as_one_patient(folder, [*files, *below], layouts.PATIENTS, names)
    scans = [each.name for each in patient.images if each.name and names.is_scan(each.name)]
    has_masks = any(
        has_word("masks", str(each.path.relative_to(folder))) or names.is_label(str(each.name))
        for each in patient.masks
    )
    channels = {found[0] for found in map(names.channel_of, scans) if found}
    # A lone ct.nii.gz keeps its own name, unless the folder's is an id such as pt001.
    is_whole = len(channels) > 1 or (len(scans) == len(files) and re.fullmatch(r"\D{0,12}\d\d+", name))
    others = {each.case for each in flat.images if each.case in flat.pairs or layouts.is_number(each.name)} - {name}
    has_ids = any(not names.is_kind(case.removeprefix(name).lstrip("-_. ")) for case in others)
    by_kind = scans and all(map(names.is_kind, scans)) and (has_masks or is_whole)
    # Longer names, such as "3 t1_mprage", count beside a mask, or where the files make no cases among themselves.
    no_cases = has_masks or (len(names.channels) > 1 and not names_channels(flat, names))
    unmasked = [each for each in patient.images if not has_word("masks", each.name or "")]
    by_fit = (no_cases and names_channels(patient, names)) or (has_masks and len(unmasked) == 1)
    if (by_kind or by_fit) and not has_ids:
        return patient
    return flat if flat.pairs else layouts.sort_files(folder, files, replace(layouts.ONE_FOLDER, masks=()), names)


def _as_one_patient(folder: Path, files: Sequence[Path], family: Family, names: Names) -> Sorted:
    """Read a folder's files as they would be read in a folder of patients."""
    inside = {folder.resolve().name / path.relative_to(folder): path for path in files}
    found = layouts.fit_family(Path(), list(inside), family, names)
    sides = ([replace(each, path=inside[each.path]) for each in side] for side in (found.images, found.masks))
    return Sorted(found.name, *sides)


def _sort_sequence_folders(folder: Path, files: Sequence[Path], names: Names) -> Sorted | None:
    """Read a folder as one patient's, if it is a BIDS subject or its subfolders are named after the channels."""
    name = folder.resolve().name
    if name.startswith("sub-"):
        subject = (_as_one_patient(folder, files, family, names) for family in (layouts.BIDS, layouts.BIDS_RUNS))
        if found := next((each for each in subject if names_channels(each, names)), None):
            return found
    family = Family(name, ["{case}/<image_folder>/{channel}", *layouts.SEQUENCE_FOLDERS.images], layouts.PATIENTS.masks)
    found = _as_one_patient(folder, files, family, names)
    scans = [each for each in found.images if names.channel_of(str(each.name))]
    # Any other name may be another patient's id, as in t1/p1 beside t2/p2, or CT/ct beside p2/ct.
    subfolders = {path.relative_to(folder).parts[0] for path in files if path.parent != folder}
    words = [folders.stem_of(each.path) for each in scans]
    words += [each for each in subfolders if not (has_word("masks", each) or has_word("images", each))]
    rests = (word.removeprefix(name).lstrip("-_. ") for word in words)
    return found if names_channels(found, names) and all(map(names.is_kind, filter(None, rests))) else None


def _sort_one_file(path: Path, names: Names) -> Sorted:
    """Read a file alone or, if it is one channel of several, with the others of its case that lie beside it."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Give an image file or a folder of them.")
    if not extension_of(path):
        raise InputError(f"{path} is not a known kind of image. Convert it to one of {KNOWN_EXTENSIONS}.")
    if not folders.holds_channels(path, len(names.channels)):
        found = sort_top(path.parent, folders.list_images(path.parent), names)
        if own := [each.case for each in found.images if each.path.name == path.name]:
            return Sorted(found.name, [each for each in found.images if each.case == own[0]])
    case, number = folders.split_channel(folders.stem_of(path)) or (folders.stem_of(path), None)
    return Sorted("", [Match(path, "{case}", case, None, None if number is None else f"{number:04d}", 0)])
