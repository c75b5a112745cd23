"""What an experiment was planned from, so that a change to the data is noticed."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Literal

from pydantic import Field

from autoseg.core.errors import InputError, first_few
from autoseg.core.labels import LabelSet
from autoseg.core.records import Record
from autoseg.data.cases import Case
from autoseg.data.dataset import Dataset, open_dataset, read_description
from autoseg.data.patients import joined, with_unlisted
from autoseg.io import archives
from autoseg.runtime.resources import parallel_map
from autoseg.runtime.storage import digest

PSEUDONYM_DIGITS = 5
"""Enough to tell a dataset's patients apart, and so few that many of a hospital's ids give each pseudonym."""


class CaseOrigin(Record):
    patient: str
    known_patient: str
    """The patient as declared or recorded, without any guess from the case's id."""
    stamp: str
    """The files' sizes and times. While these stand, the files are not read again."""
    digest: str


class UnlabelledOrigin(Record):
    stamp: str
    digest: str
    voxel_digest: str
    patient: str = ""
    fellows: tuple[str, ...] = ()
    """The labelled cases of the same patient."""
    kept_from: str | None = None
    """The fold that does not learn from the scan, so that it can hold it out once it is labelled."""


class Origin(Record):
    format_version: Literal[1] = 1
    dataset: Path
    request: str
    """The planner's options, by which `autoseg run` knows its own experiment again."""
    channels: tuple[str, ...]
    labels: LabelSet
    declared_patients: dict[str, str] | None
    """Only which cases share a patient counts, not what the patient is called."""
    cases: dict[str, CaseOrigin]
    excluded: tuple[str, ...] = ()
    """Cases of the dataset that were kept out of this experiment."""
    labels_on_image_grid: bool = False
    optional_channels: tuple[int, ...] = ()
    unlabelled: dict[str, UnlabelledOrigin] = Field(default_factory=dict)
    pseudonyms: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """Each scan's, by which its patient is known again after it has left the dataset."""

    def unlabelled_for(self, fold: str, held_out: Collection[str]) -> list[str]:
        """The unlabelled scans that a fold may learn from: none of a patient whom it holds out, or may later."""
        scans, held = self.unlabelled.items(), set(held_out)
        return [case for case, scan in scans if scan.kept_from != fold and held.isdisjoint(scan.fellows)]

    def reopen(self, path: Path, as_planned: bool = True) -> Dataset:
        """The dataset as it is now. `path` is this record's file. `as_planned` keeps the labels' encoding."""
        if not self.dataset.is_dir():
            raise InputError(f"The dataset is no longer at {self.dataset}. Set `dataset` in {path} to its new place.")
        return open_dataset(self.dataset, self.labels if as_planned else None).without(self.excluded)

    def require_unchanged(self, dataset: Dataset, unlabelled_too: bool = False) -> None:
        changes = self.changes(dataset)
        if unlabelled_too:
            changes += _changes(self.unlabelled, [case for case in dataset.unlabelled if case.id in self.unlabelled])
        if changes:
            raise InputError(
                f"{self.dataset} has changed since planning: {first_few(changes)}. Undo that, or plan again; if the "
                "model is trained, `autoseg update` takes the changes in."
            )

    def changes(self, dataset: Dataset) -> list[str]:
        changes = _changes(self.cases, dataset.cases)
        if (dataset.channels, dataset.labels) != (self.channels, self.labels) or not self._same_patients(dataset):
            changes.append("its channels, labels or patients differ")
        if dataset.labels_on_image_grid != self.labels_on_image_grid:
            changes.append("labels_on_image_grid differs")
        if dataset.optional_channels != self.optional_channels:
            changes.append("optional_channels differs")
        return changes

    def _same_patients(self, dataset: Dataset) -> bool:
        now, then = dataset.patients, self.declared_patients
        if not now or not then:
            return now == then
        # An older record has an unlisted scan under its PatientID, apart from that patient's listed scans.
        recorded = dataset.recorded_patients or {}
        listed = {case: patient for case, patient in then.items() if patient not in then}
        return joined(now) == joined(then) or (bool(listed) and joined(now) == joined(with_unlisted(listed, recorded)))


def _changes(recorded: Mapping[str, CaseOrigin | UnlabelledOrigin], cases: Sequence[Case]) -> list[str]:
    def change(case: Case) -> str | None:
        planned = recorded.get(case.id)
        if planned is None:
            return f"{case.id} was added"
        if file_stamp(case) == planned.stamp:
            return None
        same = all(map(archives.exists, case.files)) and file_digest(case) == planned.digest
        return None if same else f"{case.id} was edited"

    removed = [f"{case} was removed" for case in sorted(set(recorded) - {case.id for case in cases})]
    return [*removed, *filter(None, parallel_map(change, cases))]


def pseudonyms_of(dataset: Dataset, cases: Sequence[Case]) -> dict[str, tuple[str, ...]]:
    """Digest what dataset.json, a header or a folder calls each case's patient, unless it calls several people so."""
    declared, patients = read_description(dataset.root).patient_of_case() or {}, dataset.patients_of(cases)
    bearers = defaultdict[str, list[str]](list)
    for case in cases:
        for name in filter(None, (declared.get(case.id), case.series[0].patient if case.series else case.patient)):
            bearers[name].append(case.id)
    found: dict[str, tuple[str, ...]] = {}
    for name, own in bearers.items():
        if len({patients[case] for case in own}) == 1:
            found |= {case: (*found.get(case, ()), digest(name)[:PSEUDONYM_DIGITS]) for case in own}
    return found


def reading_key(dataset: Dataset, case: Case) -> tuple[object, ...]:
    """Give a key that changes with everything that decides what `read_case` returns."""
    return (
        case.id,
        file_stamp(case),
        case.files,
        case.flags,
        dataset.channels,
        dataset.optional_channels,
        dataset.labels,
        dataset.labels_on_image_grid,
    )


def file_stamp(case: Case) -> str:
    times = list(map(archives.stamp, filter(archives.exists, case.files)))
    return hashlib.sha256(repr(times).encode()).hexdigest()[:24]


def file_digest(case: Case) -> str:
    whole = hashlib.sha256()
    for path in case.files:
        with archives.open_file(path) as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())  # type: ignore[call-overload]
    return whole.hexdigest()[:24]
