"""What the names in dataset.json say about ROIs and channels."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

NORMALISATION_NAMES = ("zscore", "nonorm", "rescale_to_0_1", "rgb_to_0_1")
"""Channel names by which nnU-Net's users choose a normalisation, in lower case. CT is a modality as well."""

SUV = "SUV"
OTHER_PET_UNITS = ("BQML", "CNTS", "CPS", "PROPCNTS", "PROPCPS", "LBM", "LBMJAMES128", "LBMJANMA", "IBW", "BSA")
"""DICOM's codes for units and types of SUV. A channel named like `PET [BQML]` stays in that one."""

_REGULAR_EXPRESSION = re.compile(r"[\^$|\\[]|\.[*+]")
_MODALITY_WORDS = {"CT": "ct|cect|ncct|cta|ctres", "PT": "pt|fdg|psma|pet[a-z]*|suv[a-z]*", "MR": "mri?"}
_MR_SEQUENCE = re.compile(r"t[12][a-z]*|flair|stir|dwi|adc")
_AGENT = "(?:iv[-_ ]?)?(?:contrast|cont?|c|ce|cm|gd|gad[a-z]*|enhanced)"
_SPELLINGS = {
    r"(?<=t[12])[-_ ]?w(?:eighted|i)?(?![a-z]|/o)": "",
    r"(?<=t2)(?:\*|[-_ ]?star)": " star ",
    r"dark[-_ ]?fluid|t2f(?![a-z\d])": "flair",
    r"(?<=t1)n(?![a-z\d])": " pre ",
    r"(t1.*)flair": r"\1 ir ",
    r"axial": "ax",
    rf"(?<![a-z])(?:(?:pre|non|no|without|w/?o|un)[-_ ]?{_AGENT}|native|plain|c-(?![^\s_]))(?![a-z])": " pre ",
    r"(?<![a-z])post[-_ ]?(?=op|rt|tx)": "after",
    rf"(?:(?<![a-z])(?:post[-_ ]?{_AGENT}|contrast|ce|gd|gad[a-z]*)|\+ ?{_AGENT})(?![a-z])|(?<![a-z])c\+": " post ",
    r"(?<=t1)[-_ ]?(?:c|km)(?![a-z\d]|[-_ /]sp)|(?<![a-z])(?:ce|gd)(?=t1)": " post ",
}
"""One spelling, in a channel's name and a series' description alike, for what scanners and people write in many."""
_OWN_CONTRAST = re.compile("flair|dwi|adc|(?<=t2 )star")
"""A series with one of these is no plain T1 or T2, though its description often says that too."""
_IMPLIED_CONTRAST = {"adc": "dwi", "gre": "star", "ffe": "star"}
_WHOLE_MATCH = 1000


def name_pattern(text: str) -> re.Pattern[str]:
    """Compile a name with the wildcards * and ?, or a regular expression if it has the syntax of one."""
    wildcards = re.escape(text).replace(r"\*", ".*").replace(r"\?", ".")
    return re.compile(text if _REGULAR_EXPRESSION.search(text) else wildcards, re.IGNORECASE)


def matches(text: str, name: str) -> bool:
    """Whether the whole name, in any letter case, is the text or fits it as a pattern."""
    text, name = (unicodedata.normalize("NFC", each.strip()) for each in (text, name))
    try:
        return text.casefold() == name.casefold() or bool(name_pattern(text).fullmatch(name))
    except re.error:
        return False


def spelling(name: str) -> str:
    """Give what "Spinal Cord", "spinal_cord" and "SpinalCord" have in common. Two numbers stay apart."""
    parted = re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name.strip()))
    return re.sub(r"(?<=[^\W\d])_(?=\w)|(?<=\w)_(?=[^\W\d])", "", parted).casefold()


def find_name(name: str, names: Collection[str]) -> str | None:
    """Find the one of `names` that is meant: the same, or else the only one in another letter case or spelling."""
    for key in (str, str.casefold, spelling):
        if found := [each for each in names if key(each) == key(name)]:
            return found[0] if len(found) == 1 else None
    return None


def unpadded(case: str) -> str:
    """Give what the ids case_007, Case-7 and case7 have in common."""
    return re.sub(r"(?<!\d)0+(?=\d)", "", spelling(case))


def _normalised(text: str) -> str:
    text = text.lower()
    for spellings, word in _SPELLINGS.items():
        text = re.sub(spellings, word, text)
    return text


def _contains_word(description: str, word: str) -> bool:
    """Tell whether a description contains a word. Short words must stand alone, or FS would be found in FSE."""
    alone = word.isalpha() and (len(word) < 3 or word in ("pre", "post"))
    return bool(re.search(rf"(?<![a-z]){word}(?![a-z])" if alone else rf"{re.escape(word)}(?!\d)", description))


@dataclass(frozen=True)
class Channel:
    name: str
    modality: str | None
    """CT, MR or PT; None if any will do."""
    words: tuple[str, ...]
    """What the name says beyond the modality, and a series' description should say too."""
    unit: str = SUV
    """What a PET series is brought to."""
    optional: bool = False

    @classmethod
    def named(cls, name: str, otherwise: str | None = None) -> Channel:
        """Parse a channel's name. `otherwise` is the modality if the name gives none."""
        if stated := re.fullmatch(rf"(.+?) ?\[({'|'.join(OTHER_PET_UNITS)})\]", name):
            return replace(cls.named(stated[1], "PT"), unit=stated[2])
        if name.lower() in NORMALISATION_NAMES or re.fullmatch(r"channel_\d+", name):
            return cls(name, otherwise, ())
        words = re.findall(r"[^\W_]+", _normalised(name))
        said = {
            word: modality
            for modality, pattern in _MODALITY_WORDS.items()
            for word in words
            if re.fullmatch(rf"(?:\d+f?)?(?:{pattern})\d*", word)
        }
        implied = "MR" if any(map(_MR_SEQUENCE.fullmatch, words)) else otherwise
        return cls(name, next(iter(said.values()), implied), tuple(word for word in words if word not in said))

    @classmethod
    def each_named(cls, names: Sequence[str], optional: Collection[int] = ()) -> list[Channel]:
        return [replace(cls.named(name), optional=index in optional) for index, name in enumerate(names)]

    def takes(self, modality: str) -> bool:
        return self.modality in (None, modality)

    @property
    def is_plain(self) -> bool:
        """Whether the name is a modality or a sequence, and says nothing else."""
        return bool(self.modality) and all(_MR_SEQUENCE.fullmatch(w) or w in ("pre", "post") for w in self.words)

    def fit_file(self, name: str) -> int:
        """Score a file's name: 3 for the channel's own, 2 for another spelling, 1 if it may be the channel, else 0."""
        if matches(self.name, name) or re.sub(r"[\W_]", "", self.name).lower() == re.sub(r"[\W_]", "", name).lower():
            return 3
        said = Channel.named(name)
        ours, theirs = ({w for w in each.words if w != "t2" or "flair" not in each.words} for each in (self, said))
        if (said.modality and not self.takes(said.modality)) or "post" in theirs - ours:
            return 0
        if ours == theirs and (ours or self.modality):
            return 2
        return int(bool(self.fit(name) or (said.modality and not (ours and theirs))))

    def fit(self, description: str) -> int:
        """Score how well a series' description matches the channel's name. 0 means no match."""
        if not self.words:
            return 0
        if matches(self.name, description):
            return _WHOLE_MATCH + len(self.name)
        said = _normalised(description)
        named = {*_OWN_CONTRAST.findall(_normalised(self.name)), *map(_IMPLIED_CONTRAST.get, self.words)}
        other_contrast = set(_OWN_CONTRAST.findall(said)) - named
        return (
            sum(map(len, self.words))
            if all(_contains_word(said, word) for word in self.words) and not other_contrast
            else 0
        )
