"""Cross-validation folds that keep each patient on one side."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ConfigDict, field_validator

from autoseg.core.errors import InputError, first_few
from autoseg.data.patients import guess_patients, joined
from autoseg.planning.case_facts import CaseFacts
from autoseg.runtime.storage import read_json

DEFAULT_FOLDS = 5


class Split(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    train: tuple[str, ...]
    val: tuple[str, ...]

    def without_training_on(self, cases: Container[str]) -> Split:
        return Split(train=tuple(case for case in self.train if case not in cases), val=self.val)

    @field_validator("train", "val")
    @classmethod
    def _composed(cls, ids: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(unicodedata.normalize("NFC", case_id) for case_id in ids))


@dataclass(frozen=True)
class Patients:
    known: dict[str, str]
    """Each case's patient, from dataset.json, DICOM headers or identical images."""
    assumed: dict[str, str]
    """The same, with guesses from the ids too."""
    reason: str


def group_patients(
    cases: Mapping[str, CaseFacts], declared: Mapping[str, str] | None, recorded: Mapping[str, str] | None = None
) -> Patients:
    """`declared` is from dataset.json, and `recorded` from DICOM headers."""
    images = {case_id: facts.voxel_digest for case_id, facts in cases.items()}
    if declared is not None:
        patients = joined(images, declared)
        named = {case: declared[first] for case, first in patients.items()}
        also = "" if patients == joined(declared) else ", and by identical images"
        return Patients(named, named, f"as dataset.json lists them{also}")
    by_header = {case: recorded[case] if recorded else case for case in cases}
    guessed = by_header if recorded else guess_patients(cases, all(min(f.shape) == 1 for f in cases.values()))
    ways = [
        f"{way} (as {' and '.join([c for c in groups if groups[c] == shared][:2])})"
        for way, groups in (
            ("by PatientID or folder" if recorded else "by id", guessed),
            ("by identical images", images),
        )
        for shared, count in Counter(groups.values()).most_common(1)
        if count > 1
    ]
    reason = f"grouped {' and '.join(ways)}" if ways else "no ids or images point to a shared patient"
    return Patients(joined(images, by_header), joined(images, guessed), reason)


def make_folds(
    cases: Mapping[str, CaseFacts], patients: Mapping[str, str], count: int | None, seed: int
) -> list[Split]:
    """Deal patients out, rarest label first and then by tumour size, each to the fold with least of its labels."""
    members = defaultdict(list)
    for case_id in sorted(cases):
        members[patients[case_id]].append(case_id)
    if len(members) < 2:
        raise InputError(
            f"All {len(cases)} case(s) belong to one patient, so none can be held out. Add patients or, if they are "
            "different people, list them under `patients` in dataset.json."
        )
    if count is not None and not 2 <= count <= len(members):
        raise InputError(f"--folds {count} cannot be made from {len(members)} patients. Choose 2 to {len(members)}.")
    count = count or min(DEFAULT_FOLDS, len(members))

    groups = list(members.values())
    volumes = np.array(
        [
            np.mean([[found.volume_ml if found else 0 for found in cases[c].labels] for c in ids], axis=0)
            for ids in groups
        ]
    )
    holders = (volumes > 0).sum(axis=0)
    rarest = np.where(volumes > 0, holders, len(groups) + 1)
    random = np.random.default_rng(seed)
    order = np.lexsort((random.random(len(groups)), -volumes.sum(axis=1), rarest.argmin(axis=1), rarest.min(axis=1)))
    held: list[list[str]] = [[] for _ in range(count)]
    label_counts, patient_counts = np.zeros((count, len(holders))), np.zeros(count)
    for index in order:
        # The rarer a label, the more it matters that no fold holds out all of its cases, or none.
        of_its_kind = (label_counts / np.maximum(holders, 1) ** 2) @ (volumes[index] > 0)
        fold = np.lexsort(
            (random.random(count), np.array(list(map(len, held))), patient_counts, of_its_kind, patient_counts > 0)
        )[0]
        held[fold] += groups[index]
        label_counts[fold] += volumes[index] > 0
        patient_counts[fold] += 1
    return [Split(train=tuple(sorted(set(cases) - set(val))), val=tuple(sorted(val))) for val in held]


def read_splits(path: Path, patients: Mapping[str, str]) -> list[Split]:
    """Read nnU-Net's form of splits for the cases of `patients`, and refuse any that would leak."""
    splits = read_json(path, list[Split], 'Write it as [{"train": [ids], "val": [ids]}, ...].')
    faults = [] if splits else [f"{path} holds no folds. List at least one."]
    if unknown := sorted({case for split in splits for case in split.train + split.val} - set(patients)):
        raise InputError(
            f"{path} names {first_few(unknown)}, but there is no such case. "
            f"Use ids such as {first_few(sorted(patients))}."
        )
    for fold, split in enumerate(splits):
        if not split.train or not split.val:
            faults.append(f"{path}: fold {fold} needs at least one case under both train and val. Add some.")
        if leaked := leaks(split, patients):
            faults.append(
                f"{path}: fold {fold} validates on {first_few(leaked)}, but trains on the same case, image or patient. "
                "Keep each patient on one side."
            )
    if faults:
        raise InputError(*faults)
    return splits


def leaks(split: Split, patients: Mapping[str, str]) -> list[str]:
    trained = {patients[case] for case in split.train}
    return [case for case in split.val if patients[case] in trained]
