"""Which patients train, which validate and which are scored."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from autoseg.api.plan import choose_splits
from autoseg.benchmarking.request import HOLDOUT, K_FOLD, Protocol
from autoseg.core.errors import InputError, first_few
from autoseg.experiment.options import PlanOptions
from autoseg.planning.fingerprint import Fingerprint
from autoseg.planning.folds import Patients, Split, leaks
from autoseg.planning.held_out import automatic_cases


@dataclass(frozen=True)
class Design:
    splits: tuple[Split, ...]
    test: tuple[str, ...]
    """Cases that planning and training never read. Without any, the validation cases are scored."""
    patients: dict[str, str]
    description: str
    automatic: frozenset[str] = frozenset()
    """The cases whose label is an uncorrected automatic contour. A test patient may have some."""

    @cached_property
    def patient_numbers(self) -> dict[str, str]:
        """Number each case's patient, since results are passed around and a declared id may identify someone."""
        numbers: dict[str, str] = {}
        return {case: numbers.setdefault(patient, str(len(numbers) + 1)) for case, patient in self.patients.items()}

    @property
    def scored(self) -> tuple[tuple[str, ...], ...]:
        """List the cases on which each fold is scored."""
        test = tuple(case for case in self.test if case not in self.automatic)
        return tuple(test or split.val for split in self.splits)


def make_design(
    protocol: Protocol,
    fingerprint: Fingerprint,
    patients: Patients,
    options: PlanOptions,
    drafts: Set[str] = frozenset(),
) -> Design:
    """Divide the cases. The `drafts` train no fold."""
    test: tuple[str, ...] = ()
    automatic = frozenset(automatic_cases(fingerprint))
    if protocol.name == K_FOLD or options.splits:
        splits = choose_splits(fingerprint, patients, options)
        if protocol.name == HOLDOUT:
            test = _unlisted(splits, patients.assumed, automatic, options)
    else:
        random = np.random.default_rng(options.seed)
        drawn = [draw_parts(patients.assumed, protocol.ratio, random, automatic) for _ in range(protocol.rounds)]
        splits = [Split(train=parts[0], val=[c for c in parts[1] if c not in automatic]) for parts in drawn]
        test = drawn[0][2] if protocol.name == HOLDOUT else ()
    splits = [split.without_training_on(drafts) for split in splits]

    first = (splits[0].train, splits[0].val, test)
    training, validating, testing = (len({patients.assumed[case] for case in cases}) for cases in first)
    if test:
        description = f"one split of {training} training, {validating} validation and {testing} test patients"
    elif len(splits) == 1:
        description = f"one split of {training} training and {validating} held-out patients"
    elif protocol.name == K_FOLD:
        description = f"{len(splits)}-fold cross-validation"
    else:
        description = f"{len(splits)} random splits into {training} training and {validating} held-out patients"
    return Design(tuple(splits), test, patients.assumed, description, automatic)


def draw_parts(
    patients: Mapping[str, str], ratio: Sequence[int], random: np.random.Generator, automatic: Set[str] = frozenset()
) -> list[tuple[str, ...]]:
    """Divide the cases by patient in the given ratio. Every part gets a patient.

    Training gets what rounding leaves, and the patients who have only `automatic` cases.
    """
    names = sorted({patient for case, patient in patients.items() if case not in automatic})
    held = [max(round(len(names) * share / sum(ratio)), 1) for share in ratio[1:]]
    if sum(held) >= len(names):
        raise InputError(
            f"{len(names)} patient(s) cannot be divided as {'/'.join(map(str, ratio))}, since none would be left to "
            "train on. Add patients, or choose another --ratio or --protocol."
        )
    parts = random.permutation(np.repeat(range(len(ratio)), [len(names) - sum(held), *held]))
    part_of = dict.fromkeys(patients.values(), 0) | dict(zip(names, parts, strict=True))
    return [tuple(case for case in sorted(patients) if part_of[patients[case]] == part) for part in range(len(ratio))]


def _unlisted(
    splits: Sequence[Split], patients: Mapping[str, str], automatic: Set[str], options: PlanOptions
) -> tuple[str, ...]:
    listed = splits[0].train + splits[0].val
    unlisted = set(patients) - set(listed)
    tested = {patients[case] for case in unlisted - automatic}
    test = tuple(sorted(case for case in unlisted if patients[case] in tested))
    if len(splits) > 1 or not test:
        raise InputError(
            f"{options.splits} does not suit --protocol {HOLDOUT}. List one fold, and leave the test cases out of it."
        )
    if leaked := leaks(Split(train=listed, val=test), patients):
        raise InputError(
            f"{options.splits} leaves {first_few(leaked)} for the test, but lists another scan of the same patient. "
            "Keep each patient on one side or, if they are different people, list `patients` in dataset.json."
        )
    return test
