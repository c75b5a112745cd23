"""Makes cases of the files that a layout has sorted: each with its channels in order, and its mask."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from autoseg.core.errors import InputError, first_few
from autoseg.data.cases import Case, MaskSource, StructureFiles
from autoseg.data.exclusions import Exclusions
from autoseg.data.layouts import Names, Sorted, is_number
from autoseg.io import folders
from autoseg.io.description import CaseFiles
from autoseg.io.faults import read_each
from autoseg.io.images import count_channels, extension_of
from autoseg.io.names import Channel
from autoseg.io.patterns import Match, has_word


def listed_cases(root: Path, listed: Mapping[str, CaseFiles], exclusions: Exclusions) -> list[Case]:
    """Make the cases that dataset.json lists under `dataset`."""
    cases: list[Case] = []
    for key in sorted(listed, key=folders.normal_id):
        name, files = folders.normal_id(key), listed[key]
        fault = f"{root / 'dataset.json'}: the id {name!r} under `dataset` cannot name a file. Choose another."
        is_name = name.isprintable() and Path(name).name == name != "" and name not in (case.id for case in cases)
        images = tuple(root / image for image in files.images)
        by_path = any(exclusions.has_path(path, but=listed) for path in (*images, root / files.label))
        if not exclusions.has(name) and not by_path:
            cases.append(Case(name, images, root / files.label, faults=() if is_name else (fault,)))
    return cases


def by_case(matches: Sequence[Match]) -> dict[str, list[Match]]:
    groups = defaultdict(list)
    for match in matches:
        groups[match.case].append(match)
    return dict(sorted(groups.items()))


def mask_sources(found: Sorted, faults: list[str]) -> dict[str, MaskSource]:
    """Give each case's label map, or its structures' files. Refuse if two patterns each give a case its masks."""
    sources: dict[str, MaskSource] = {}
    for case, own in by_case(found.masks).items():
        taken: dict[str, Match] = {}
        for match in own:
            first = taken.setdefault(match.name.casefold() if all(m.name for m in own) and match.name else "", match)
            if found.images and first.pattern.casefold() != match.pattern.casefold():
                options = (found.lines([each]) for each in (first, match))
                raise InputError(
                    f"{first.path} and {match.path} are both masks of the case {case}. Remove one, or add one of "
                    f"these to dataset.json:{indented(*options)}"
                )
            if first is not match:
                faults.append(folders.same_case_fault(first.path, match.path))
        files = {each.name: each.path for each in taken.values() if each.name}
        sources[case] = StructureFiles(own[0].path.parent, files) if files else own[0].path
    return sources


def indented(*lines: str) -> str:
    return "".join(f"\n    {line}" for line in lines)


def named_channels(found: Sorted) -> tuple[str, ...]:
    """List the modalities and sequences after which most cases' files are named."""
    counts = Counter(each.name.casefold() for each in found.images if each.name and Channel.named(each.name).is_plain)
    spelt = {each.name.casefold(): each.name for each in found.images if each.name}
    return tuple(spelt[name] for name in sorted(counts) if 2 * counts[name] > len(found.pairs))


def numbered_channels(found: Sorted) -> int:
    """Count the files CASE_0000, CASE_0001 and so on that most labelled cases have."""
    pairs = found.pairs
    counts = Counter(Counter(m.case for m in found.images if is_number(m.name) and m.case in pairs).values())
    return max(counts, key=lambda count: (counts[count], count), default=1)


class Scans:
    """Gathers image files into cases, by the channels' numbers or names and never by their order."""

    def __init__(self, names: Names, labelled: Collection[str] = ()) -> None:
        self._names, self._labelled = names, labelled
        self._count = len(names.channels)

    def cases(self, images: Sequence[Match], faults: list[str], separate: bool | None = None) -> list[Case]:
        """List the cases by id. `separate` takes X_0000 and X_0001 for two cases, and False for channels of X."""
        chosen = self._channel_of_names(images)
        cases: dict[str, Case] = {}
        for name, own in by_case(images).items():
            has_scan = any(not each.name or each.name in chosen or self._names.is_scan(each.name) for each in own)
            if not has_scan and name not in self._labelled:
                continue
            for case in self._alone(name, own, separate, faults) or [self._case(name, own, chosen, faults)]:
                if (earlier := cases.setdefault(case.id, case)) is not case:
                    faults.append(folders.same_case_fault(earlier.images[0], case.images[0]))
        return [cases[name] for name in sorted(cases) if not self._is_time_series(cases[name], cases)]

    def _is_time_series(self, case: Case, ids: Collection[str]) -> bool:
        """Tell whether a file such as p1_4d is the series that the frames beside it were taken from."""
        named = re.fullmatch(r"(.+[-_. ])(?:4d|cine)", case.id, re.IGNORECASE)
        if not named or case.id in self._labelled or sum(each.startswith(named[1]) for each in ids) < 2:
            return False
        return any(count > self._count for count in read_each(count_channels, case.images, []))

    def _channel_of_names(self, images: Sequence[Match]) -> dict[str, tuple[int, int]]:
        """Give the channel and the fit of each name. A loose fit counts only if no file names that channel better."""
        names = {each.name for each in images if each.name and not is_number(each.name)}
        fitting = {name: found for name in names if (found := self._names.channel_of(name))}
        sure = {index for index, fit in fitting.values() if fit > 1}
        if self._count == 1 and not any(not each.name or self._names.is_scan(each.name) for each in images):
            return dict.fromkeys([name for name in names if not has_word("masks", name)] or names, (0, 1))
        return {name: (index, fit) for name, (index, fit) in fitting.items() if fit > 1 or index not in sure}

    def _alone(self, name: str, own: Sequence[Match], separate: bool | None, faults: list[str]) -> list[Case]:
        """Take numbered files that no mask explains for whole scans, if each has all the channels."""
        files = {int(each.name): each.path for each in own if each.name and is_number(each.name)}
        if name in self._labelled or not files or any(folders.stem_of(m.path) == m.name for m in own):
            return []
        first, *others = (files[index] for index in sorted(files))
        if not folders.holds_channels(first, self._count):
            return []
        rest = [Case(name, (each.path,)) for each in own if not each.name]
        if separate is False and self._count == 1:
            if 0 not in files:
                faults.append(f"{first} has no {name}_0000 beside it. Add that file, or leave out --first-channel.")
            return [Case(name, (first,)), *rest]
        if 0 in files and not separate and len(own) == 1 + len(rest):
            return [Case(name, (first,)), *rest]
        if 0 in files and others and separate is None and self._count == 1 and not self._labelled:
            faults.append(
                f"{first} and {others[0].name} may be separate cases or channels of the case {name}, and "
                "the model takes one channel. Pass --separate-cases to contour each file, "
                f"or --first-channel to contour {first.name} alone."
            )
        return [*(Case(folders.stem_of(each.path), (each.path,)) for each in own if each.name), *rest]

    def _case(self, name: str, own: Sequence[Match], chosen: Mapping[str, tuple[int, int]], faults: list[str]) -> Case:
        candidates = defaultdict(list)
        for each in own:
            if not each.name or is_number(each.name):
                candidates[int(each.name) if each.name else -1].append((3, each.path))
            elif each.name in chosen:
                candidates[chosen[each.name][0]].append((chosen[each.name][1], each.path))
        case, files = Case(name, (own[0].path,), patient=own[0].patient), {}
        for index, found in sorted(candidates.items()):
            files[index], *rivals = (path for fit, path in found if fit == max(found)[0])
            if rivals and folders.stem_of(rivals[0]) != folders.stem_of(files[index]):
                return replace(case, faults=(self._unclear(own, f"has several files for {self._title(index)}", index),))
            faults += [folders.same_case_fault(files[index], rival) for rival in rivals]
        if -1 in files:
            faults += [folders.same_case_fault(files[-1], path) for path in list(files.values())[1:2]]
            return replace(case, images=(files[-1],))
        whole = [each.path for each in own if not is_number(each.name) or set(files) == {0}]
        if self._count > 1 and len(files) < 2 and len(whole) == 1 and folders.holds_channels(whole[0], self._count):
            return replace(case, images=(whole[0],))
        missing = tuple(index for index in range(self._count) if index not in files)
        needed = [index for index in missing if not (files and self._names.channels[index].optional)]
        own_faults = [self._missing(own, index) for index in needed]
        own_faults += [
            f"{path} is numbered as a channel, but the last channel is _{self._count - 1:04d}. "
            "Remove the file or, for training, add the channel to `channel_names` in dataset.json."
            for index, path in files.items()
            if index >= self._count
        ]
        return replace(case, images=tuple(files.values()) or case.images, missing=missing, faults=tuple(own_faults))

    def _title(self, index: int) -> str:
        return f"the channel {self._names.channels[index].name}" if 0 <= index < self._count else "its scan"

    def _missing(self, own: Sequence[Match], index: int) -> str:
        first, channel = own[0], json.dumps([self._names.channels[index].name], ensure_ascii=False)
        optional = f' To train a model that does without it, set "optional_channels": {channel} in dataset.json.'
        if is_number(first.name):
            expected = first.path.with_name(f"{first.case}_{index:04d}{extension_of(first.path)}")
            fault = (
                f"{expected} is missing: each case needs {self._count} channel(s), numbered from _0000. "
                "Add the file, or remove the case."
            )
            return fault + optional if self._count > 1 else fault
        return self._unclear(own, f"has no file for {self._title(index)}", index, optional if self._count > 1 else "")

    def _unclear(self, own: Sequence[Match], cause: str, index: int, advice: str = "") -> str:
        spelt = [each.pattern.replace("{channel}", each.name or "") for each in own]
        place = {
            found[0]: pattern
            for each, pattern in zip(own, spelt, strict=True)
            if each.name and (found := self._names.channel_of(each.name))
        }
        spare = iter(pattern for pattern in spelt if pattern not in place.values())
        unknown = own[0].pattern.replace("{channel}", "NAME")
        stated = {each.name: place.get(i) or next(spare, unknown) for i, each in enumerate(self._names.channels)}
        return (
            f"{own[0].path.parent}: the case {own[0].case} {cause}, among {first_few([m.path.name for m in own])}."
            f"{advice} Add or rename a file, or say which is which under `layout` in dataset.json, as in "
            f'"images": {json.dumps(stated, ensure_ascii=False)}.'
        )
