"""Layouts: the path patterns that say which files are scans and which are masks."""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from autoseg.core.labels import LabelSet
from autoseg.io.folders import slicer_extension, split_channel
from autoseg.io.names import Channel, matches, spelling, unpadded
from autoseg.io.patterns import WORDS, Match, has_word, match_files
from autoseg.io.viewers import mask_file_name


@dataclass(frozen=True)
class Family:
    """Patterns that occur together. A folder's layout is those of them that its files use."""

    name: str
    images: Sequence[str] | Mapping[str, str]
    masks: Sequence[str]

    def under(self, folder: str) -> Family:
        return Family(self.name, _each([folder], list(self.images)), _each([folder], self.masks))


def _each(*parts: Sequence[str]) -> list[str]:
    return ["".join(chosen) for chosen in itertools.product(*parts)]


_SCANS_IN_ONE_FOLDER = ["{case}", "{case}<_>{channel}", "<image><_>{case}", "{channel}<_>{case}"]


def _in_folders(name: str, images: str, masks: str) -> Family:
    scans = [*_SCANS_IN_ONE_FOLDER, "{case}/{channel}", "{case}/{case}<_>{channel}"]
    maps = ["{case}", "{case}<_><mask>", "<mask><_>{case}", "{case}/<mask>", "{case}/{case}<_><mask>"]
    structures = ["{case}/{label}", "{case}/{case}<_>{label}", "{case}<_>{label}", "{label}/{case}"]
    return Family(name, _each([images], [*scans, "{channel}/{case}"]), _each([masks], maps + structures))


_TARGETS = r"tumou?r|lesion|[gcp]tv|cancer|nodule|metasta|oma\b"
_VERSIONS = re.compile(
    "final|new|corrected|edited|reviewed|approved|expert|reader|rater|consensus|ref(?:erence)?|ground|true|combined"
    "|merged|all|multi|binary|bin|resampled|registered|cropped|segment(?:ed)?|volume|map|desc|space|[a-z]"
)
"""Words in a mask's name that say how it was made, and not what it outlines."""
_OWN = ["", "{case}<_>"]
_IN_A_PATIENTS_FOLDER = ["<mask>", "<mask><_>{label}", "{label}<_><mask>", "{label}", "*.seg.nrrd"]
_IN_ONE_FOLDER = ["{case}<_><mask>", "<mask><_>{case}", "{case}.seg.nrrd", "{case}<_>{label}"]
_OWN_MASKS = ["{case}", "{case}<_>{label}", "<mask>", "<mask><_>{case}", "<mask><_>{label}", "{label}"]
_BIDS_CASES = ["{case}/**/{case}_", "{patient}/{case}/**/{patient}_{case}_"]
_BIDS_SCANS = _each(["", "rawdata/"], ["{case}/<type>/{case}_", "{patient}/{case}/<type>/{patient}_{case}_"])
_BIDS_KINDS = ["<mask>", "label-{label}_<any><mask>", "desc-{label}_<any><mask>"]
_BIDS_MASKS = _each(["<any>"], _BIDS_KINDS)

NNUNET = _in_folders("nnU-Net's", "imagesTr/", "labelsTr/")
TEST = _in_folders("nnU-Net's", "imagesTs/", "labelsTs/")
UNLABELLED = replace(_in_folders("nnU-Net's", "imagesUnlabelled/", ""), masks=())
_BESIDE = _in_folders("images beside masks", "<image_folder>/", "<mask_folder>/")
ONE_FOLDER = Family(
    "one folder",
    _SCANS_IN_ONE_FOLDER,
    [*_IN_ONE_FOLDER, "{case}<_>{label}<_><mask>", *_BESIDE.masks, "labels/final/{case}"],
)
PATIENTS = Family(
    "a folder per patient",
    ["{case}/{case}", *_each(["{case}/"], ["", "<image_folder>/"], _OWN, ["{channel}"])],
    ["{case}/<mask_folder>/{case}", *_each(["{case}/"], ["", "<mask_folder>/"], _OWN, _IN_A_PATIENTS_FOLDER)],
)
BIDS = Family(
    "BIDS",
    _each(_BIDS_SCANS, ["{channel}"]),
    _each(
        [*_each(["derivatives/<folders>"], [*_BIDS_CASES, "{case}_", "{patient}_{case}_"]), *_BIDS_SCANS], _BIDS_MASKS
    ),
)
BIDS_RUNS = Family(
    BIDS.name,
    [*BIDS.images, *_each(["", "rawdata/"], ["{patient}/**/<type>/{patient}_{case}_{channel}"])],
    [
        *_each(["", "rawdata/", "derivatives/<folders>"], ["{patient}/**/{patient}_{case}_<derived>"], _BIDS_KINDS),
        *BIDS.masks,
    ],
)
MASKS_ALONE = Family(
    "a folder of masks per case",
    [],
    [
        *_each(["{case}/"], ["", "<mask_folder>/"], _OWN_MASKS),
        *_each(_BIDS_CASES, _BIDS_MASKS),
    ],
)
SLICES = Family(
    "a folder of slices per patient",
    ["{patient}/<image_folder>/{case}", "<image_folder>/{patient}/{case}"],
    _each(["{patient}/<mask_folder>/", "<mask_folder>/{patient}/"], ["{case}", "{case}<_><mask>"]),
)
_VISITS = Family(
    "images beside masks, with a folder per patient",
    _each(list(SLICES.images), ["", "/{channel}", "<_>{channel}"]),
    [*SLICES.masks, "<mask_folder>/{case}", *_each(["<mask_folder>/{patient}/{case}/"], ["<mask>", "{label}"])],
)
SEQUENCE_FOLDERS = Family("a folder per patient and sequence", ["{case}/{channel}/*"], PATIENTS.masks)
BUILT_IN = (
    BIDS,
    BIDS_RUNS,
    replace(_BESIDE, images=[*_BESIDE.images, "{channel}/{case}", "{channel}/{case}<_>{channel}"]),
    PATIENTS,
    replace(PATIENTS.under("{patient}/"), name="a folder per patient and scan"),
    Family("a folder per patient, with several scans", ["{patient}/{case}"], _each(["{patient}/"], _IN_ONE_FOLDER)),
    ONE_FOLDER,
    _VISITS,
)


class Names:
    """What the names of files say, given the channels and labels that are declared."""

    def __init__(self, channels: Sequence[Channel] = (), labels: LabelSet | None = None) -> None:
        self.channels, self.labels = channels, labels
        self.fits, self.is_scan, self.is_label = cache(self._fits), cache(self._is_scan), cache(self._is_label)

    def _fits(self, name: str) -> list[int]:
        """Score a file's name as each channel. A word such as `imaging` may be any."""
        fits = [channel.fit_file(name) for channel in self.channels]
        if has_word("masks", name):
            return [fit if fit == 3 else 0 for fit in fits]
        return [max(fit, is_generic(name)) for fit in fits]

    def channel_of(self, name: str) -> tuple[int, int] | None:
        """Give the one channel that a file's name fits best, and how well."""
        if is_number(name):
            return (int(name), 3) if int(name) < len(self.channels) else None
        fits = self.fits(name)
        best = max(fits, default=0)
        return (fits.index(best), best) if best and fits.count(best) == 1 else None

    def is_kind(self, name: str) -> bool:
        """Tell whether a name says only what kind of scan a file is, as `imaging` and `flair` do."""
        return is_generic(name) or max(self.fits(name), default=0) == 3 or Channel.named(name).is_plain

    def may_be_aid(self, name: str) -> bool:
        """Tell whether a mask's name says what it outlines, and that is no tumour, scan or declared label."""
        declared = re.findall("[a-z]{3,}", " ".join(self.labels.names if self.labels else ()).lower())
        words = re.findall(r"[^\W_]+", name.lower())
        words = [word for word in words if not has_word("masks", word) and not _VERSIONS.fullmatch(word)]
        is_target = re.search("|".join([_TARGETS, *declared]), name.lower())
        return bool(words) and not is_target and not any(map(self.is_scan, words))

    def _is_scan(self, name: str) -> bool:
        return is_number(name) or (not split_channel(name) and (any(self.fits(name)) or self.is_kind(name)))

    def _is_label(self, name: str) -> bool:
        return any(
            matches(text, name) or spelling(mask_file_name(text)) == spelling(f"{name}.nii.gz")
            for label in (self.labels.labels if self.labels else ())
            for text in (label.name, label.roi.name or label.name, *label.roi_names)
        )


def is_number(name: str | None) -> bool:
    return bool(re.fullmatch("[0-9]{4}", name or ""))


def is_generic(name: str) -> bool:
    return bool(re.fullmatch(WORDS["image"], name, re.IGNORECASE))


@dataclass(frozen=True)
class Sorted:
    """A folder's files, each read by the pattern that fits it best."""

    name: str
    images: list[Match] = field(default_factory=list)
    masks: list[Match] = field(default_factory=list)

    @property
    def pairs(self) -> set[str]:
        return {each.case for each in self.images} & {each.case for each in self.masks}

    @property
    def scan_patterns(self) -> list[str] | dict[str, str]:
        """The patterns of the scans that have masks, by channel if each has its own."""
        paired = [each for each in self.images if each.case in pairs] if (pairs := self.pairs) else self.images
        by_channel = {each.name: each.pattern for each in paired if each.name and "{channel}" not in each.pattern}
        return by_channel or [each.pattern for each in paired]

    def lines(self, masks: Iterable[Match] | None = None) -> str:
        """Write the layout as dataset.json states it."""
        return layout_lines(images=self.scan_patterns, labels=[each.pattern for each in masks or self.masks])


def layout_lines(**sides: Sequence[str] | Mapping[str, str]) -> str:
    def stated(patterns: Sequence[str] | Mapping[str, str]) -> object:
        distinct = sorted({pattern.casefold(): pattern for pattern in patterns}.values())
        return patterns if isinstance(patterns, Mapping) else distinct[0] if len(distinct) == 1 else distinct

    return f'"layout": {json.dumps({key: stated(own) for key, own in sides.items() if own}, ensure_ascii=False)}'


def sort_files(root: Path, files: Sequence[Path], family: Family, names: Names, known: Collection[str] = ()) -> Sorted:
    """Read each file by the family's patterns. The masks' names, and the `known` ids, decide the scans' ids."""
    return _sorted(
        family.name, _scan_readings(root, files, family), match_files(root, files, family.masks), names, known
    )


Readings = Mapping[Path, Sequence[Match]]


def _scan_readings(root: Path, files: Sequence[Path], family: Family) -> Readings:
    files = [path for path in files if not slicer_extension(path)]
    if not isinstance(family.images, Mapping):
        return match_files(root, files, family.images)
    return {
        path: [replace(each, name=channel) for each in readings]
        for channel, pattern in family.images.items()
        for path, readings in match_files(root, files, [pattern]).items()
    }


def _sorted(name: str, as_scans: Readings, as_masks: Readings, names: Names, known: Collection[str] = ()) -> Sorted:
    def unexplained(match: Match, is_known: Callable[[str], bool]) -> int:
        return match.skipped + (len(match.name) if match.name and not is_known(match.name) else 0)

    def as_mask(match: Match) -> tuple[int, ...]:
        declared = bool(match.name and names.is_label(match.name))
        explained = declared or not match.name
        return match.case in scanned, explained, -unexplained(match, names.is_label), declared, len(match.case)

    def as_scan(match: Match) -> tuple[int, ...]:
        paired = match.case in ids
        explained = not match.name or names.is_scan(match.name) or (paired and len(names.channels) > 1)
        _, fit = (match.name and names.channel_of(match.name)) or (0, 0)
        # Where no mask settles the id, p1_ct is a whole id for one channel, but p1_t1 is a channel of several.
        split = 0 if paired else 4 if is_number(match.name) else fit if len(names.channels) > 1 else 0
        return explained, paired, split, len(match.case), -len(match.name or "")

    scanned = {each.case for own in as_scans.values() for each in own if not each.name or names.is_scan(each.name)}
    scanned = scanned or {each.case for own in as_scans.values() for each in own}
    spellings = defaultdict(list)
    for case in scanned:
        spellings[unpadded(case)].append(case)

    def as_scanned(match: Match) -> Match:
        """Give a mask the id of its scan, where that is padded or spelt otherwise."""
        alike = [] if match.case in scanned else spellings[unpadded(match.case)]
        return replace(match, case=alike[0]) if len(alike) == 1 else match

    masks = {}
    for path, readings in as_masks.items():
        best = max(map(as_scanned, readings), key=as_mask)
        rest = (len(each.case) + unexplained(each, names.is_scan) for each in as_scans.get(path, ()))
        # A file that fits both kinds of pattern is read by the one that leaves less of its name open.
        closer = len(best.case) + unexplained(best, names.is_label) <= min(rest, default=0)
        worded = not best.name and best.case in scanned and has_word("masks", best.pattern.rpartition("/")[2])
        if path not in as_scans or worded or (closer and any(as_mask(best)[:2])):
            masks[path] = best
    ids = {*known, *(each.case for each in masks.values())}
    images = [max(readings, key=as_scan) for path, readings in as_scans.items() if path not in masks]
    return Sorted(name, images, list(masks.values()))


def fit_family(root: Path, files: Sequence[Path], family: Family, names: Names, known: Collection[str] = ()) -> Sorted:
    """Read the files by those of the family's patterns that they bear out."""
    as_scans, readings = _scan_readings(root, files, family), match_files(root, files, family.masks)
    as_masks = {
        path: own
        for path, own in readings.items()
        if not any(is_by_product(m.pattern, m.name or "", names) for m in own)
    }

    def using(patterns: Collection[str]) -> Sorted:
        kept = {path: [m for m in own if not m.name or m.pattern in patterns] for path, own in as_masks.items()}
        return _sorted(family.name, as_scans, {path: own for path, own in kept.items() if own}, names, known)

    named = defaultdict(list)
    for match in _sorted(family.name, as_scans, as_masks, names, known).masks:
        if match.name:
            named[match.pattern].append(match)
    # Any name fits {label}, so such a pattern counts only with a declared label, or where nothing else is a mask.
    worded = {pattern for pattern in named if has_word("masks", pattern.replace("{label}", ""))}
    declared = {pattern for pattern, own in named.items() if any(names.is_label(str(m.name)) for m in own)}
    found = using(declared if names.labels else {each for each in worded if each.endswith("/{label}")})
    if found.pairs and (declared or _has_clear_scans(found, names) or not any(m.name for m in found.masks)):
        return found
    weak = using(worded)
    spelt = (" ".join(sorted({each.name or "" for each in side})) for side in (weak.images, weak.masks))
    if weak.pairs and _has_clear_scans(weak, names) and not differ_in_number(*spelt):
        return using(()) if _may_be_aids(weak, names) else replace(weak, masks=_as_label_maps(weak.masks))
    if not names.labels and "{case}/{label}" in family.masks and (bare := using(named)).pairs:
        return bare
    return using(()) if found.pairs else found


def _has_clear_scans(found: Sorted, names: Names) -> bool:
    """Tell a case's folder from one such as train, whose many files are named as no kind of scan."""
    return bool(found.pairs & scan_ids(found, names)) or len({m.case for m in found.images}) == len(found.images)


def _may_be_aids(found: Sorted, names: Names) -> bool:
    """Tell whether masks such as couch_mask name no label, while a file of unknown kind beside them might be one."""
    others = {each.name for each in found.images if each.name and not names.is_scan(each.name)}
    return bool(others and scan_ids(found, names)) and all(names.may_be_aid(each.name or "") for each in found.masks)


def differ_in_number(first: str, second: str) -> bool:
    """Tell whether two names are of different scans, as visit1 and visit2 are. T1 and T2 are of one."""
    ours, theirs = (dict(re.findall(r"([a-z]+)[-_ ]?(\d+)", text.lower())) for text in (first, second))
    return any(theirs.get(word, number) != number for word, number in ours.items() if word != "t")


def is_by_product(pattern: str, name: str, names: Names) -> bool:
    """Tell whether a file such as brain_mask is what preprocessing leaves, rather than a declared label."""
    word = re.search("(brain|body|head|skull|lung|foreground)[-_]?mask", pattern.replace("{label}", name).lower())
    declared = " ".join(names.labels.names).lower() if names.labels else None
    return bool(word and declared and word[1] not in declared and not names.is_label(name))


def _as_label_maps(masks: list[Match]) -> list[Match]:
    """Take files such as p1_tumour_mask for label maps, if each case has one and their names tell no labels apart."""
    spelt = {str(each.name).casefold() for each in masks}
    one_each = len({each.case for each in masks}) == len(masks) and len(spelt) in (1, len(masks))
    if not one_each or any(each.pattern.endswith(("/{label}", "{label}/{case}")) for each in masks):
        return masks
    return [
        replace(each, name=None, pattern=each.pattern.replace("{label}", str(each.name) if len(spelt) == 1 else "*"))
        for each in masks
    ]


def scan_ids(found: Sorted, names: Names) -> set[str]:
    """Give the cases that have a file whose name is a scan's."""
    return {each.case for each in found.images if not each.name or names.is_scan(each.name)}
