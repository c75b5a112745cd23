"""The training, test and unlabelled cases of a folder of image files."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from autoseg.core.errors import InputError, first_few
from autoseg.data import layouts, pairing, recognition
from autoseg.data.cases import Case, MaskSource, StructureFiles, mask_files
from autoseg.data.drafts import DRAFTS, find_drafts
from autoseg.data.exclusions import Exclusions
from autoseg.data.label_maps import require_right_masks
from autoseg.data.layouts import Family, Names, Sorted
from autoseg.io import folders
from autoseg.io.description import Description, Layout
from autoseg.io.images import KNOWN_EXTENSIONS
from autoseg.io.names import Channel
from autoseg.io.patterns import Match, has_word
from autoseg.runtime.ownership import RECORDS

TEST_FOLDERS = ("imagesTs", "labelsTs")
UNLABELLED = "imagesUnlabelled"
_VALIDATION_FOLDERS = ("imagesVa", "labelsVa", "imagesVal", "labelsVal")


@dataclass(frozen=True)
class Listing:
    cases: list[Case]
    unlabelled: list[Case]
    channels: tuple[str, ...] | None
    """As declared, or else as the files are named."""
    layout: str
    """The layout's name and patterns, and the image files that it leaves out."""
    drafts: dict[str, MaskSource]


def is_nnunet(root: Path) -> bool:
    return bool(folders.images_in(root, ["imagesTr"]))


def names_of(description: Description, channels: Sequence[str] | None = None) -> Names:
    channels = channels or description.channels() or ()
    optional = description.optional_indices(channels) if channels else ()
    return Names(Channel.each_named(channels, optional), description.label_set())


def sort_training(
    root: Path, layout: Layout | None, names: Names, exclusions: Exclusions
) -> tuple[list[Sorted], list[Path]]:
    """Read the folder by its stated layout, or by each built-in one that fits. Also list its image files."""
    if not layout and is_nnunet(root):
        files = _kept(folders.images_in(root, ["imagesTr", "labelsTr"]), exclusions)
        found = layouts.fit_family(root, files, layouts.NNUNET, names)
        derived = [] if found.pairs or not found.masks else recognition.derive(root, files, names)
        unread = _kept(folders.images_in(root, _VALIDATION_FOLDERS), exclusions)
        return [each for each in derived if each.pairs] or [found], files + unread
    stated = repr((layout.images, layout.labels)) if layout else ""
    apart = {root / name for name in (*TEST_FOLDERS, UNLABELLED) if name not in stated}
    files = _kept(
        folders.list_images(root, folders.MAX_DEPTH, lambda path: path in apart or (not layout and _is_output(path))),
        exclusions,
    )
    if not layout:
        # In a layout that is whole without it, labelsTr holds drafts, and is no patient's folder.
        others = [path for path in files if not path.is_relative_to(root / DRAFTS)]
        if others != files and (fitting := recognition.recognise(root, others, names)) and fitting[0].pairs:
            return fitting, files
        return recognition.recognise(root, files, names), files
    tests = layouts.sort_files(root, files, Family("", layout.test_images, layout.test_labels), names)
    files = sorted(set(files) - {each.path for each in (*tests.images, *tests.masks)})
    family = Family("as dataset.json states it", layout.images, layout.labels)
    return [layouts.sort_files(root, files, family, names)], files


def sort_tests(root: Path, layout: Layout | None, names: Names, exclusions: Exclusions) -> Sorted:
    if layout and layout.test_images:
        files = _kept(folders.list_images(root, folders.MAX_DEPTH), exclusions)
        found = layouts.sort_files(root, files, Family("", layout.test_images, layout.test_labels), names)
    else:
        files = folders.images_in(root, TEST_FOLDERS) if folders.images_in(root, TEST_FOLDERS[:1]) else []
        found = layouts.fit_family(root, _kept(files, exclusions), layouts.TEST, names)
    return _without_excluded(found, exclusions)


def sort_unlabelled(root: Path, names: Names, known: Collection[str], exclusions: Exclusions) -> Sorted:
    files = _kept(folders.images_in(root, [UNLABELLED]), exclusions)
    return _without_excluded(layouts.sort_files(root, files, layouts.UNLABELLED, names, known), exclusions)


def _is_output(folder: Path) -> bool:
    """Tell whether autoseg wrote the folder, and nobody has made it one of labels."""
    return (folder / RECORDS).is_dir() and not has_word("masks", folder.name)


def _kept(files: Sequence[Path], exclusions: Exclusions) -> list[Path]:
    return [path for path in files if not exclusions.has(folders.stem_of(path)) and not exclusions.has_path(path)]


def _without_excluded(found: Sorted, exclusions: Exclusions) -> Sorted:
    def kept(side: Sequence[Match]) -> list[Match]:
        return [each for each in side if not exclusions.has(each.case, each.patient or each.case)]

    return Sorted(found.name, kept(found.images), kept(found.masks))


def has_pairs(root: Path, description: Description) -> bool:
    """Tell whether a layout finds a scan with its mask in the folder."""
    fitting, _ = sort_training(root, description.layout, names_of(description), Exclusions(root, ()))
    return any(each.pairs for each in fitting)


def list_training(
    root: Path, description: Description, exclusions: Exclusions, faults: list[str], series: Collection[str] = ()
) -> Listing:
    """List the cases that have a scan and a mask, and those to learn from without one. Refuse an unclear layout.

    A mask may also be named after one of the DICOM `series`.
    """
    if description.dataset:
        listed = pairing.listed_cases(root, description.dataset, exclusions)
        unnamed = [f"channel_{index}" for case in listed[:1] for index in range(len(case.images))]
        ids, names = {case.id for case in listed}, names_of(description, description.channels() or unnamed)
        further = [case for case in list_unlabelled(root, names, ids, exclusions, faults) if case.id not in ids]
        drafts = find_drafts(root, exclusions, []) if further or series else {}
        return Listing(listed, further, description.channels(), "as dataset.json lists the cases", drafts)
    fitting, files = sort_training(root, description.layout, names_of(description), exclusions)
    whole = _require_one(root, description, fitting, files)
    found = _without_excluded(whole, exclusions)
    channels = description.channels() or pairing.named_channels(found) or None
    names = names_of(description, channels or [f"channel_{n}" for n in range(pairing.numbered_channels(found))])
    masks = pairing.mask_sources(found, faults)
    scans = {case.id: case for case in pairing.Scans(names, masks).cases(found.images, faults)}
    further = list_unlabelled(root, names, masks, exclusions, faults)
    cases, unlabelled = [], []
    for _, case in sorted(({case.id: case for case in further} | scans).items()):
        if case.id in masks:
            cases.append(replace(case, label=masks.pop(case.id)))
        elif description.unlabelled or case.id not in scans:
            unlabelled.append(case)
        elif all(each.name for each in whole.masks):
            cases.append(replace(case, label=StructureFiles(case.images[0].parent, {})))
        else:
            expected = _expected(root, whole.masks, case.id, case.patient)
            faults.append(
                f"{case.images[0]} has no label. Add {expected} in any image format, "
                'remove the image, or set "unlabelled": true in dataset.json to learn from such scans without labels.'
            )
    drafts = find_drafts(root, exclusions, []) if unlabelled or series else {}
    of_series = [drafts[case] for case in series if case in drafts]
    orphans = {case: label for case, label in masks.items() if case not in series and label not in of_series}
    faults += [_no_image_fault(root, whole, case, label) for case, label in orphans.items()]
    used = {path for case in scans.values() for path in case.images}
    lines = replace(found, images=[each for each in found.images if each.path in used]).lines()
    layout = found.name if description.layout else f"{found.name}, {lines}"
    used |= {each.path for each in (*whole.masks, *set(whole.images) - set(found.images))}
    used |= {path for case in (*series, *(each.id for each in unlabelled)) for path in mask_files(drafts.get(case))}
    unused = [path.relative_to(root).as_posix() for path in files if path not in used]
    return Listing(
        cases, unlabelled, channels, f"{layout}; not used: {first_few(unused)}" if unused else layout, drafts
    )


def _require_one(root: Path, description: Description, fitting: Sequence[Sorted], files: Sequence[Path]) -> Sorted:
    if fitting and fitting[0].pairs:
        if len(fitting) > 1:
            raise recognition.several_layouts(root, fitting)
        if not description.layout:
            require_right_masks(root, fitting[0], names_of(description))
        return fitting[0]
    folders.require_no_jpeg(root, files)
    if not files:
        left = " that `exclude` leaves" if description.exclude else ""
        raise InputError(
            f"{root} holds no image files ({KNOWN_EXTENSIONS}){left} and no DICOM. Put the scans in imagesTr and their "
            "masks in labelsTr, or see datasets_spec/README.md for other layouts."
        )
    if not description.layout and is_nnunet(root):
        if fitting[0].masks:
            return fitting[0]
        if not folders.images_in(root, ["labelsTr"]):
            raise InputError(f"{root / 'labelsTr'} is missing or holds no image files. Put the scans' masks there.")
    cause = "the layout in dataset.json pairs no scan with a mask" if description.layout else "no known layout fits"
    raise recognition.unknown_layout(root, files, names_of(description), cause)


def _expected(root: Path, others: Sequence[Match], case: str, patient: str | None) -> Path:
    """Show where a case's file would lie, by the example of another case."""
    pattern = others[0].pattern.replace("{patient}", patient or "").replace("{channel}", others[0].name or "")
    is_joined = patient and ("{patient}_{case}" in others[0].pattern or others[0].case not in str(others[0].path))
    return root / pattern.replace("{case}", case.removeprefix(f"{patient}_") if is_joined else case)


def _no_image_fault(root: Path, found: Sorted, case: str, label: MaskSource) -> str:
    patient = next(each.patient for each in found.masks if each.case == case)
    expected = _expected(root, found.images, case, patient) if found.images else "its scan"
    return f"{label} has no image. Add {expected} in any image format, or remove the label."


def list_unlabelled(
    root: Path, names: Names, known: Collection[str], exclusions: Exclusions, faults: list[str]
) -> list[Case]:
    return pairing.Scans(names, known).cases(sort_unlabelled(root, names, known, exclusions).images, faults)


def list_tests(
    root: Path, layout: Layout | None, names: Names, training: Sequence[Case], exclusions: Exclusions
) -> list[Case]:
    """List the test cases, each with its label if there is one."""
    found, faults = sort_tests(root, layout, names, exclusions), list[str]()
    masks = pairing.mask_sources(found, faults)
    # X_0000 is a whole id where the training ids are of that form.
    whole_names = all(
        folders.stem_of(each.images[0]) == each.id and folders.split_channel(each.id) for each in training
    )
    cases = pairing.Scans(names, masks).cases(found.images, faults, whole_names or None)
    cases = [replace(case, label=masks.pop(case.id, None)) for case in cases]
    faults += [fault for case in cases for fault in case.faults]
    faults += [_no_image_fault(root, found, case, label) for case, label in masks.items()]
    if faults:
        raise InputError(*faults)
    return cases
