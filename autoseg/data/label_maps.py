"""Checks a recognised layout against its masks' contents: a name alone cannot tell a label map from one structure."""

import re
from pathlib import Path

from autoseg.core.errors import InputError
from autoseg.data.layouts import Names, Sorted, layout_lines
from autoseg.data.named_masks import list_masks
from autoseg.data.pairing import by_case, indented
from autoseg.io.dicom.roi_names import is_common_name
from autoseg.io.faults import read_each
from autoseg.io.folders import stem_of
from autoseg.io.mask_values import read_whole_numbers
from autoseg.io.patterns import Match, has_word, path_text


def require_right_masks(root: Path, found: Sorted, names: Names) -> None:
    """Refuse masks that are not what the layout takes them for, and give the lines that would accept them."""
    state, scans = f"say so in {root / 'dataset.json'}:", by_case(found.images)
    as_found = state + indented(found.lines())
    own_words = {
        each.path: _words_beyond(each, path_text(root, scans[each.case][0].path))
        for each in found.masks
        if not each.name and each.case in scans
    }
    for path, words in own_words.items():
        if has_word("prediction", words):
            raise InputError(f"{path} is named as a prediction. If such files are the labels, {as_found}")
    others = [path for path, words in own_words.items() if _names_another_structure(path, words, names)]
    if names.labels and others and not any(_holds_several(path) or _has_segments(path) for path in others):
        raise InputError(
            f"{others[0]} is named as a mask of {own_words[others[0]]}, which is not among the labels "
            f"({', '.join(names.labels.names)}). Add the right masks or, if these are right, {as_found}"
        )
    first = next(iter(by_case(found.masks).values()), [])
    is_unclaimed = not any(not each.name or names.is_label(each.name) for each in found.masks)
    if first and is_unclaimed and all(_holds_several(each.path) for each in first):
        patterns = (each.pattern.replace("{label}", str(each.name)) for each in first)
        options = (layout_lines(images=found.scan_patterns, labels=[pattern]) for pattern in patterns)
        raise InputError(
            f"{first[0].path} is named as one structure, but holds several. To take the labels from such files, "
            f"{state}{indented(*options)}"
        )


def _words_beyond(mask: Match, scan: str) -> str:
    """Give the words of a mask's name that are not in its scan's path."""
    ours, theirs = (re.findall(r"[^\W\d_]+", text.lower()) for text in (stem_of(mask.path), scan))
    return " ".join(word for word in ours if word not in theirs and not has_word("masks", word))


def _names_another_structure(path: Path, words: str, names: Names) -> bool:
    """Tell Heart_mask from final_mask. Without a word for a mask, as in p1_drawn, only a known structure counts."""
    return names.may_be_aid(words) and (has_word("masks", stem_of(path)) or is_common_name(words))


def _holds_several(path: Path) -> bool:
    """Tell whether a file has several values or volumes. A damaged one is refused when its case is read."""
    return any(len(volumes) > 1 or len(volumes[0][1]) > 1 for volumes in read_each(read_whole_numbers, [path], []))


def _has_segments(path: Path) -> bool:
    return any(read_each(list_masks, [path], []))
