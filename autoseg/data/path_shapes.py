"""Derives a layout from the files themselves, for a folder that fits no built-in one.

A path's shape is the path with {case} in place of an id. The right ids are those that bring the most files together.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from autoseg.data.layouts import Family, Names, differ_in_number, is_by_product
from autoseg.io.folders import slicer_extension
from autoseg.io.names import Channel, unpadded
from autoseg.io.patterns import has_word, path_text

_SAMPLE = 400
_MOST_TOKENS_IN_AN_ID = 24


@dataclass(frozen=True)
class Guess:
    family: Family
    others: Sequence[str]
    """The shapes of the cases' other files."""
    is_sure: bool
    """The names say which files are the masks, if any, and which are each channel."""


def guess_layout(root: Path, files: Sequence[Path], names: Names) -> Guess | None:
    """Guess from the shapes of path that several cases share. Without such shapes, give None."""
    # Sorting by number keeps a case's files together in the sample, whichever folders they lie in.
    sample = sorted(files, key=lambda path: sorted(map(int, re.findall(r"\d+", str(path))), reverse=True))[:_SAMPLE]
    if not (examples := _shared_shapes(root, sample, names)):
        return None
    parts = _telling_parts(list(examples))
    structures = {
        shape: "{label}".join(shape.rsplit(part, 1)) for shape in parts for part in parts[shape] if names.is_label(part)
    }
    worded = [shape for shape in parts if shape not in structures and has_word("masks", " ".join(parts[shape]))]
    scans = [shape for shape in parts if shape not in (*structures, *worded)]
    chosen = _by_channel(scans, parts, names)
    spare = sorted(set(scans) - set(chosen.values()), key=lambda shape: (-examples[shape].lstat().st_size, shape))
    spare.sort(key=lambda shape: not _names_a_scan(parts[shape]))

    if len(scans) == 1 and not chosen:  # The file may hold all channels.
        named_otherwise = names.channels and any(Channel.named(part).modality for part in parts[scans[0]])
        images: Sequence[str] | Mapping[str, str] = [spare.pop()]
        is_sure = _names_a_scan(parts[scans[0]]) and not named_otherwise
    elif len(names.channels) > 1:
        is_sure = all(index in chosen or channel.optional for index, channel in enumerate(names.channels))
        images = {
            channel.name: chosen.get(index) or (spare.pop(0) if spare else "{case}/NAME")
            for index, channel in enumerate(names.channels)
            if index in chosen or not channel.optional
        }
    else:
        images, is_sure = [chosen.get(0) or (spare.pop(0) if spare else "{case}/NAME")], bool(chosen)

    masks = sorted(set(structures.values())) or worded[:1]
    if not structures and worded:
        is_sure &= len(worded) == 1 and not has_word("prediction", worded[0])
        is_sure &= not is_by_product(worded[0], "", names) and not differ_in_number(worded[0], " ".join(scans))
        mask_name = worded[0].rpartition("/")[2].replace("{case}", "")
        is_sure &= not names.may_be_aid(mask_name) or all(_names_a_scan(parts[shape]) for shape in spare)
    is_sure &= not any("*" in shape for shape in examples)
    others = [*spare, *(shape for shape in worded if shape not in masks)]
    return Guess(Family("told by the files' names", images, masks), others, is_sure)


def _shared_shapes(root: Path, files: Sequence[Path], names: Names) -> dict[str, Path]:
    """Find the shapes of one set of ids, each with one of its files."""
    exact = defaultdict[str, dict[str, Path]](dict)
    for path in files:
        for case, shape in _readings(path_text(root, path)):
            if not _is_name(case, names):
                exact[shape + (slicer_extension(path) or "")][unpadded(case)] = path
    loose = defaultdict[str, list[tuple[str, Path]]](list)
    for shape, own in _with_batches_joined(exact).items():  # A date or a serial number may differ from file to file.
        loose[shape if len(own) > 1 else re.sub(r"\d\d+", "*", shape)] += own.items()
    shapes, files_of = {}, defaultdict[str, set[Path]](set)
    for shape, found in loose.items():
        if len(found) == len(own := dict(found)) > 1:
            shapes[shape] = own
            for case, path in own.items():
                files_of[case].add(path)

    def merit(shape: str) -> tuple[int, ...]:
        ids = list(shapes[shape])
        together = set[Path]().union(*(files_of[case] for case in ids if len(files_of[case]) > 1))
        numbered = all(re.search(r"\d", case) for case in ids)
        ends_a_word = not re.search(r"\{case\}[^\W_]", shape)
        return len(together), numbered, len(ids), "*" not in shape, ends_a_word, sum(map(len, ids))

    ids = shapes[max(shapes, key=merit)].keys() if shapes else set[str]()
    return {shape: min(own.values()) for shape, own in sorted(shapes.items()) if 2 * len(own.keys() & ids) > len(own)}


def _with_batches_joined(shapes: Mapping[str, dict[str, Path]]) -> dict[str, dict[str, Path]]:
    """Make one shape of those whose folders are numbered, as part1 and part2 are, and hold different cases."""
    batches, joined = defaultdict(list), dict(shapes)
    for shape, own in shapes.items():
        if len(own) > 1:
            batches[re.sub(r"\d+(?=.*/)", "*", shape)].append(shape)
    for starred, alike in batches.items():
        cases = {case: path for shape in alike for case, path in shapes[shape].items()}
        if len(alike) > 1 and len(cases) == sum(len(shapes[shape]) for shape in alike):
            for shape in alike:
                del joined[shape]
            joined[starred] = cases
    return joined


def _readings(text: str) -> Iterator[tuple[str, str]]:
    """Give each run of words and numbers that may be an id, with the shape that it leaves."""
    tokens = [f"\0{token}\0" for token in re.findall(r"\d+|[^\W\d_]+|.", text)]
    whole, words = "".join(tokens), [index for index, token in enumerate(tokens) if token[1].isalnum()]
    for start, stop in itertools.combinations_with_replacement(words, 2):
        if stop - start < _MOST_TOKENS_IN_AN_ID and "/" not in (case := "".join(tokens[start : stop + 1])):
            yield case.replace("\0", ""), whole.replace(case, "{case}").replace("\0", "")


def _is_name(text: str, names: Names) -> bool:
    return has_word("masks", text) or names.is_kind(text) or names.is_label(text)


def _telling_parts(shapes: Sequence[str]) -> dict[str, list[str]]:
    """Give the fixed parts of each shape, but for those that all have."""
    parts = {shape: [part.strip("-_. ") for part in re.split(r"/|\{case\}", shape)] for shape in shapes}
    shared = set.intersection(*map(set, parts.values())) if len(shapes) > 1 else set()
    return {shape: [part for part in own if part and part not in shared] for shape, own in parts.items()}


def _by_channel(scans: Sequence[str], parts: Mapping[str, list[str]], names: Names) -> dict[int, str]:
    """Give each channel the shape that names it better than any other does."""
    fitting = defaultdict(list)
    for shape in scans:
        if found := max(filter(None, map(names.channel_of, parts[shape])), key=lambda each: each[1], default=None):
            fitting[found[0]].append((found[1], shape))
    return {index: max(own)[1] for index, own in fitting.items() if [fit for fit, _ in own].count(max(own)[0]) == 1}


def _names_a_scan(parts: Sequence[str]) -> bool:
    return not parts or any(has_word("images", part) or Channel.named(part).modality for part in parts)
