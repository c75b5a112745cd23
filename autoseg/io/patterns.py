"""Path patterns such as `{case}/{case}_{channel}`, which say what a file is from where it lies."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from autoseg.io.folders import normal_id, slicer_extension, stem_of
from autoseg.io.images import extension_of

WORDS = {
    "_": r"[-_. ]+",
    "any": r"(?:[^/]*?[-_. ])??",
    "folders": r"(?:[^/]+/)*?",
    "derived": r"(?:(?!(?:ses|task|acq|ce|rec|dir|run)-)[^/_]+_)*?",
    "type": "anat|ct|pet|dwi|perf",
    "image": r"(?:im(?:age|aging|g)?|vol(?:ume)?|scan|data|raw|input)",
    "mask": r"(?:d?seg(?:mentation|m)?|ma?sk|label(?:[-_]?map)?|lbl|gt|(?:ground[-_ ]?)?truth|annotation|contour|roi"
    r"|manual|oar|struct)s?",
    "prediction": "pred(?:ict(?:ed|ion))?s?|auto(?:matic|seg|contour)?s?|inference",
}
"""The built-in patterns write `<mask>` for any of the usual words for a mask, and so on."""
WORDS["images"] = rf"(?:{WORDS['image']}|original)s?"
WORDS["masks"] = rf"(?:{WORDS['mask']}|structures?|organs|targets?|rtstruct)"
_QUALIFIED = r"(?![^/]*(?:test|val|pred))(?:[a-z]+[-_ ])?{}(?:tr|[-_ ][a-z]+)?"
WORDS["image_folder"], WORDS["mask_folder"] = (_QUALIFIED.format(WORDS[kind]) for kind in ("images", "masks"))

_WILDCARDS = {"*": "[^/]*?", "**/": WORDS["folders"]}
_PART = re.compile(rf"(\{{\w*\}}|<(?:{'|'.join(WORDS)})>|\*\*/|\*)")
_MOST_WORDS_IN_A_NAME = 5


@dataclass(frozen=True)
class Match:
    """One way to read a file's path."""

    path: Path
    pattern: str
    """The pattern, with its words spelt as this path spells them."""
    case: str
    patient: str | None
    name: str | None
    """What stands for {channel} or {label}."""
    skipped: int
    """How many characters the wildcards took."""


def placeholders(pattern: str) -> set[str]:
    return set(re.findall(r"\{(\w*)\}", pattern))


def path_text(root: Path, path: Path) -> str:
    """Give the text that patterns are matched against: the path within `root`, without its extension."""
    return "/".join([*map(normal_id, path.parts[len(root.parts) : -1]), stem_of(path)])


def match_files(root: Path, files: Iterable[Path], patterns: Iterable[str]) -> dict[Path, list[Match]]:
    """List every reading of each file that fits a pattern. Letter case does not count."""
    compiled = [_compiled(pattern) for pattern in patterns]
    by_depth: dict[int, list[_Pattern]] = {}
    found = {}
    for path in files:
        key = path_text(root, path)
        depth = key.count("/")
        if depth not in by_depth:
            by_depth[depth] = [each for each in compiled if each.depth in (None, depth)]
        if readings := [match for each in by_depth[depth] for match in each.readings(path, key)]:
            found[path] = readings
    return found


class _Pattern:
    def __init__(self, text: str) -> None:
        self._extension = slicer_extension(Path(text)) or extension_of(Path(text)) or ""
        body = normal_id(text[: len(text) - len(self._extension)])
        self._parts = _PART.split(body)
        self.depth = None if "**/" in body or "<folders>" in body else body.count("/")
        names = ["[^/]+?"]
        # In p_1_t1_post, the case may end at any separator, so each split is a reading.
        component = next((each for each in body.split("/") if "{case}" in each), "")
        if placeholders(component) & {"channel", "label"} or re.search(r"\{label\}.*(<any>|\*)", body):
            names = [rf"[^-_. /]+(?:[-_. ]+[^-_. /]+){{{count}}}" for count in range(_MOST_WORDS_IN_A_NAME)]
        self._expressions = [re.compile(self._expression(name), re.IGNORECASE) for name in names]

    def _expression(self, name: str) -> str:
        pieces, seen = [], set()
        for index, part in enumerate(self._parts):
            if index % 2 == 0:
                pieces.append(re.escape(part))
            elif part.startswith("{"):
                group, text = ("name", name) if part in ("{channel}", "{label}") else (part[1:-1], "[^/]+?")
                pieces.append(f"(?P={group})" if group in seen else f"(?P<{group}>{text})")
                seen.add(group)
            else:
                pieces.append(f"(?P<part{index}>{_WILDCARDS.get(part) or WORDS[part[1:-1]]})")
        return "".join(pieces)

    def readings(self, path: Path, key: str) -> Iterator[Match]:
        if not path.name.lower().endswith(self._extension):
            return
        for expression in self._expressions:
            if found := expression.fullmatch(key):
                groups = found.groupdict()
                texts = [(part, groups.get(f"part{index}", part)) for index, part in enumerate(self._parts)]
                spelt = "".join(text if part.startswith("<") else part for part, text in texts) + self._extension
                skipped = sum(len(text) for part, text in texts if part in ("*", "<any>"))
                case, patient = groups["case"], groups.get("patient")
                if patient and not _holds_patient(case, patient):
                    case = f"{patient}_{case}"
                yield Match(path, spelt, case, patient, groups.get("name"), skipped)


def _holds_patient(case: str, patient: str) -> bool:
    """Tell whether a case's name has its patient's in it. A bare number, which any date may hold, must begin it."""
    start = "^" if patient.isdigit() else r"(?<![^\W_])"
    return bool(re.search(rf"{start}{re.escape(patient)}(?!\d)", case, re.IGNORECASE))


_compiled = lru_cache(maxsize=1024)(_Pattern)


def has_word(kind: str, text: str) -> bool:
    """Tell whether one of the usual words of that kind, such as those for a mask, stands in the text."""
    return bool(re.search(rf"(?<![a-z])(?:{WORDS[kind]})(?:t[rs])?(?![a-z])", text, re.IGNORECASE))
