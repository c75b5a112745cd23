"""Which layout a folder has, and the lines for dataset.json where that is unclear."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from autoseg.core.errors import InputError, first_few
from autoseg.data import layouts
from autoseg.data.layouts import Family, Names, Sorted, fit_family, layout_lines, scan_ids, sort_files
from autoseg.data.pairing import by_case, indented
from autoseg.data.path_shapes import guess_layout
from autoseg.data.patients import are_cohorts, could_name_patient
from autoseg.io.images import PICTURES, extension_of
from autoseg.io.patterns import match_files

_MOST_COHORTS = 8
_TEST_SET = re.compile(r"(?<![a-z])(?:test(?:ing)?|val(?:id(?:ation)?)?|hold[-_]?out)(?:set)?(?![a-z])", re.IGNORECASE)


def recognise(root: Path, files: Sequence[Path], names: Names) -> list[Sorted]:
    """List the layouts that the files fit, best first. They share no masks, and either all have some or none has."""
    are_pictures = all(extension_of(path) in PICTURES for path in files)
    families = (layouts.SLICES, *layouts.BUILT_IN) if are_pictures else layouts.BUILT_IN
    fitting = [found for family in families if _is_plausible(found := fit_family(root, files, family, names))]
    fitting += _in_subfolders(root, files, names, max((len(each.pairs) for each in fitting), default=0))
    derived = [] if any(each.pairs for each in fitting) else derive(root, files, names)
    if not derived and not any(each.pairs for each in fitting):
        by_sequence = fit_family(root, files, layouts.SEQUENCE_FOLDERS, names)
        fitting += [by_sequence] if names_channels(by_sequence, names) else []
    fitting.sort(key=lambda each: (-len(each.pairs), not names_channels(each, names), -len(scan_ids(each, names))))
    distinct = fitting[:1]
    for each in fitting[1:]:
        if each.pairs and {m.path for m in each.masks}.isdisjoint(m.path for other in distinct for m in other.masks):
            distinct.append(each)
    if not derived:
        return distinct
    is_clear = names_channels if len(names.channels) > 1 else scan_ids
    return distinct if distinct and is_clear(distinct[0], names) and not derived[0].pairs else derived


def derive(root: Path, files: Sequence[Path], names: Names) -> list[Sorted]:
    """Derive a layout for each cohort from the paths, if their names leave no doubt and no file is left over."""
    found: list[Sorted] = []
    while files and len(found) < _MOST_COHORTS and (guess := guess_layout(root, files, names)) and guess.is_sure:
        found.append(own := sort_files(root, files, guess.family, names))
        used = {each.path for each in (*own.images, *own.masks)} | match_files(root, files, guess.others).keys()
        files = [path for path in files if path not in used]
    return [] if files or len({bool(each.pairs) for each in found}) > 1 else found


def _in_subfolders(root: Path, files: Sequence[Path], names: Names, paired: int) -> list[Sorted]:
    """Look in each folder such as data or train for a dataset of more cases than are `paired` already."""
    below = defaultdict(list)
    for path in files:
        below[path.parts[len(root.parts)]].append(path)
    if not paired <= len(below) <= _MOST_COHORTS:
        return []
    inner = (
        fit_family(root, own, family.under(f"{folder}/"), names)
        for folder, own in below.items()
        for family in (layouts.NNUNET, *layouts.BUILT_IN)
        if not (root / folder / "dataset.json").exists()
    )
    found = [each for each in inner if len(each.pairs) > paired and _is_plausible(each)]
    scans = {each.images[0].path.parts[len(root.parts)]: len(each.pairs) for each in reversed(found)}
    are_patients = len(below) > 1 and all(map(could_name_patient, below)) and not are_cohorts(scans)
    return [] if are_patients else found


def _is_plausible(found: Sorted) -> bool:
    """Reject folders such as train and test as patients: they have no number, are few, and hold many scans."""
    if any(each.name and layouts.is_generic(each.case) and "{channel}/" in each.pattern for each in found.images):
        return False  # In CT_007/scan, the folder is the case.
    scans = Counter(patient for patient, _ in {(each.patient, each.case) for each in found.images} if patient)
    if len(scans) == 1 and len(found.pairs) > 1 and found.name != layouts.BIDS.name:
        return False  # One folder around all the cases, such as Task01.
    are_volumes = any(extension_of(each.path) not in PICTURES for each in found.images)
    if found.pairs and are_volumes and found.name != layouts.BIDS.name and are_cohorts(scans):
        return False
    are_ids = all(map(could_name_patient, scans)) or found.name == layouts.BIDS.name
    are_names = not are_ids and len(scans) >= max(3, statistics.median(scans.values()))
    return bool(found.images) and (are_ids or (are_names and not any(map(_TEST_SET.fullmatch, scans))))


def names_channels(found: Sorted, names: Names) -> bool:
    """Tell whether most cases have a file named after each channel, and none has two that fit one equally well."""
    needed, complete = {index for index, channel in enumerate(names.channels) if not channel.optional}, []
    for own in by_case(found.images).values():
        fits = Counter(filter(None, (names.channel_of(each.name) for each in own if each.name)))
        best = dict(sorted(fits))
        if any(fits[each] > 1 for each in best.items()):
            return False
        complete.append(bool(best) and needed <= best.keys())
    return 2 * sum(complete) > len(complete)


def unknown_layout(root: Path, files: Sequence[Path], names: Names, cause: str, with_masks: bool = True) -> InputError:
    family = Family("", ["{case}/{channel}"], ["{case}/masks/{label}"])
    if guess := guess_layout(root, files, names):
        family = Family("", guess.family.images, guess.family.masks or guess.others[-1:] or family.masks)
    lines = layout_lines(images=family.images, labels=family.masks if with_masks else ())
    examples = first_few([path.relative_to(root).as_posix() for path in files])
    return InputError(
        f"{root}: {cause}; the files are {examples}. Say in {root / 'dataset.json'} where they lie, with "
        f"{{case}} for the id that a case's files share, and {{channel}} and {{label}} for names:{indented(lines)}"
    )


def several_layouts(root: Path, fitting: Sequence[Sorted]) -> InputError:
    """Offer each layout, and all together if they are cohorts of different cases."""
    fault = f"{root} fits several layouts. Add one of these to dataset.json:{indented(*map(Sorted.lines, fitting))}"
    sides = defaultdict[str, list[str]](list)
    for each in fitting:
        prefix = "test_" if _TEST_SET.search(each.masks[0].pattern) else ""
        sides[f"{prefix}images"] += each.scan_patterns
        sides[f"{prefix}labels"] += [mask.pattern for mask in each.masks]
    ids = [case for each in fitting for case in each.pairs]
    are_apart = len(ids) == len(set(ids))
    if not are_apart and len({each.images[0].pattern.partition("/")[0] for each in fitting}) == len(fitting):
        # The same ids in several folders are a patient's visits.
        for own in sides.values():
            own[:] = ["{case}/" + each.partition("/")[2].replace("{case}", "{patient}") for each in own]
        are_apart = not any("{patient}" in each.images[0].pattern for each in fitting)
    if are_apart and "images" in sides and not any(isinstance(f.scan_patterns, dict) for f in fitting):
        fault += f"\n  or, to use them all:{indented(layout_lines(**dict(sorted(sides.items()))))}"
    return InputError(fault)
