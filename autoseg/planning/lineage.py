"""What the earlier generations of an experiment learned from, and so which fold may still hold out which patient."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from autoseg.core.records import Record
from autoseg.data.patients import guess_patients, joined
from autoseg.planning.fingerprint import Fingerprint
from autoseg.planning.folds import Split
from autoseg.planning.held_out import automatic_cases


class LearnedScan(Record):
    """A scan that is in some folds' weights, with or without its label. It may have left the dataset since."""

    case: str
    patient: str
    pseudonyms: tuple[str, ...] = ()
    voxel_digest: str
    labelled: bool
    folds: tuple[str, ...] = ()


class Generation(Record):
    folder: str
    """Where it is kept, from the experiment's folder."""
    cases: int
    steps: int
    budget_seconds: float | None
    work: float
    """A fold's, in the planner's unit."""
    dice: float | None


class Lineage(Record):
    """The content of lineage.json. The first generation has none, which reads as these defaults."""

    format_version: Literal[1] = 1
    request: str = ""
    """Stands for the command that began this generation, so that the same command resumes it."""
    new_data: bool = False
    keeps_plan: bool = False
    """The plan is a recipe's, another model's or the user's, so the planner changes only its length."""
    earlier: tuple[Generation, ...] = ()
    folds: tuple[str, ...] = ()
    """The folds that fine-tune their own weights."""
    removed: tuple[str, ...] = ()
    """The cases that have left the dataset, but not the weights."""
    scans: tuple[LearnedScan, ...] = ()
    earlier_dice: dict[str, dict[str, tuple[float | None, ...]]] = Field(default_factory=dict)
    """The last generation's scores against today's labels: by fold, held-out case and label."""

    def digests(self, fold: str) -> set[str]:
        return {scan.voxel_digest for scan in self.scans if fold in scan.folds}


@dataclass(frozen=True)
class Exposure:
    patients: dict[str, str]
    """The patient of each of today's scans, labelled or not."""
    learned_by: dict[str, set[str]]
    """For each of those scans, the folds that have learned from any scan of its patient."""

    @classmethod
    def trace(
        cls,
        digests: Mapping[str, str],
        groupings: Sequence[Mapping[str, str]],
        former: Sequence[LearnedScan],
        pseudonyms: Mapping[str, Collection[str]] | None = None,
    ) -> Exposure:
        """Link today's scans, given by their voxel digests and grouped into patients, to the `former` ones."""
        past = {f"/{index}": scan for index, scan in enumerate(former)}
        ids = {case: case for case in digests} | {key: scan.case for key, scan in past.items()}
        # No grouping of today's has a removed scan, so its id and its patient's pseudonyms must do.
        removed = {key: scan for key, scan in past.items() if scan.case not in digests}
        guessed = guess_patients(sorted(set(ids.values())))
        of_removed = {guessed[scan.case] for scan in removed.values()}
        # A learned scan keeps its patient, even if dataset.json has numbered the patients anew.
        learned = {scan.case for scan in former}
        named = {case: own for case, own in (pseudonyms or {}).items() if case not in learned}
        named |= {key: scan.pseudonyms for key, scan in removed.items()}
        wanted = {name for scan in removed.values() for name in scan.pseudonyms}
        patients = joined(
            ids,
            {**digests, **{key: scan.voxel_digest for key, scan in past.items()}},
            {key: scan.patient for key, scan in past.items()},
            {key: guessed[case] for key, case in ids.items() if guessed[case] in of_removed},
            *({key: name for key, own in named.items() if name in own} for name in wanted),
            *groupings,
        )
        folds: dict[str, set[str]] = defaultdict(set)
        for key, scan in past.items():
            folds[patients[key]].update(scan.folds)
        return cls(
            joined({case: patients[case] for case in digests}), {case: folds[patients[case]] for case in digests}
        )


def deal_out(
    splits: Mapping[str, Split],
    fingerprint: Fingerprint,
    fresh: Collection[str],
    exposure: Exposure,
    tolerated: Mapping[str, Collection[str]],
    drafts: Collection[str],
) -> dict[str, Split]:
    """The folds for today's cases, by their old names. A fold that is left with nothing on one side is dropped.

    Old cases stay where they are, and the `fresh` ones are placed anew. No fold holds out a patient whom it has learned
    from, but for the cases `tolerated` in it. A single fold keeps the patients that were chosen to score it. No fold
    trains on the `drafts`.
    """
    cases, patients, automatic = fingerprint.cases, exposure.patients, automatic_cases(fingerprint)
    train, val = dict[str, list[str]](), dict[str, list[str]]()
    for fold, split in splits.items():
        val[fold] = [
            c for c in split.val if c in cases and (fold not in exposure.learned_by[c] or c in tolerated[fold])
        ]
        train[fold] = [c for c in (*split.train, *split.val) if c in cases and c not in val[fold] and c not in drafts]

    def volume(case: str) -> float:
        return sum(label.volume_ml for label in cases[case].labels if label)

    for case in sorted(fresh, key=lambda case: (-volume(case), case)):
        held = {fold: {patients[other] for other in val[fold]} for fold in splits}
        holders = [fold for fold in splits if patients[case] in held[fold]]
        unaware = [fold for fold in splits if fold not in exposure.learned_by[case]]
        if not holders and unaware and len(splits) > 1:
            holders = [min(unaware, key=lambda fold: (len(held[fold]), sum(map(volume, val[fold]))))]
        for fold in splits:
            if fold not in holders:
                train[fold].append(case)
            elif fold in unaware:
                val[fold].append(case)
    # An automatic label stays listed, so that it can be scored once it is corrected.
    return {
        fold: Split(train=tuple(sorted(train[fold])), val=tuple(sorted(val[fold])))
        for fold in splits
        if train[fold] and not automatic.issuperset(val[fold])
    }


def reserve(splits: Mapping[str, Split], unlabelled: Collection[str], exposure: Exposure) -> dict[str, str]:
    """Give each unlabelled patient a fold that will not learn from them, and so can score them once labelled."""
    held = {exposure.patients[case] for split in splits.values() for case in split.val}
    folds: dict[str, str] = {}
    counts = Counter[str]()
    for case in unlabelled if len(splits) > 1 else ():
        unaware = [fold for fold in splits if fold not in exposure.learned_by[case]]
        if unaware and (patient := exposure.patients[case]) not in held and patient not in folds:
            folds[patient] = min(unaware, key=counts.__getitem__)
            counts[folds[patient]] += 1
    return {case: folds[exposure.patients[case]] for case in unlabelled if exposure.patients[case] in folds}
