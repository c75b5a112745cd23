"""Reads a dataset's cases, and keeps them on a plan's grid."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from itertools import compress
from pathlib import Path

import numpy as np

from autoseg.core.errors import InputError
from autoseg.core.plans import Plan
from autoseg.data.cases import Case, Scan, read_scan
from autoseg.data.dataset import Dataset, read_case
from autoseg.inference.predictor import NetworkImage, PreparedCase
from autoseg.io.faults import read_each
from autoseg.preprocessing.cache import CachedCase
from autoseg.preprocessing.transform import label_to_network, to_network
from autoseg.runtime.locks import in_turn
from autoseg.runtime.progress import Progress
from autoseg.runtime.resources import parallel_map
from autoseg.runtime.storage import digest, fitting_name


def map_cases[T](
    title: str, function: Callable[[Case, Scan, np.ndarray], T], dataset: Dataset, cases: Sequence[Case]
) -> dict[str, T]:
    """Apply `function` to each case with its scan and label map, which is empty if it is unlabelled.

    The faults of all cases are refused together.
    """

    def attempt(case: Case) -> tuple[str, T]:
        try:
            if case.id not in unlabelled:
                return case.id, function(case, *read_case(dataset, case))
            scan = read_scan(case, len(dataset.channels))
            return case.id, function(case, scan, np.zeros(scan.grid.shape, dataset.labels.dtype))
        finally:
            progress.advance()

    faults, unlabelled = list[str](), {case.id for case in dataset.unlabelled}
    with Progress(title, len(cases)) as progress:
        results = dict(read_each(attempt, cases, faults))
    if faults:
        raise InputError(*faults)
    return results


class Cache:
    """The preprocessed cases, in a folder for each way of preprocessing, so that no plan meets stale arrays."""

    def __init__(self, folder: Path, dataset: Dataset, unlabelled: Collection[str] = ()) -> None:
        self._folder, self._dataset = folder, dataset
        self._unlabelled = [case for case in dataset.unlabelled if case.id in unlabelled]
        self._cases: dict[Path, CachedCase] = {}
        self._checked: set[CachedCase] = set()

    def case(self, case_id: str, plan: Plan) -> CachedCase:
        folder = self._folder / digest(plan.preprocessing)[:12] / fitting_name(case_id, ".case")
        return self._cases.setdefault(folder, CachedCase(folder))

    def prepared(self, case_id: str) -> PreparedCase:
        """Give the case as a predictor takes it."""

        def prepare(stage: Plan) -> NetworkImage:
            cached = self.case(case_id, stage)
            return cached.image, cached.placement

        return PreparedCase(prepare)

    def hand_over(self, folder: Path, plan: Plan, case_ids: Collection[str]) -> None:
        """Move the arrays of these cases that `plan` has a use for to another cache."""
        for cached in (self.case(case, stage) for stage in plan.networks.values() for case in case_ids):
            target = folder / cached.folder.relative_to(self._folder)
            if cached.folder.is_dir() and not target.exists():
                with suppress(OSError):  # The arrays can be made again.
                    target.parent.mkdir(parents=True, exist_ok=True)
                    cached.folder.rename(target)

    def fill(self, plan: Plan) -> None:
        """Make the arrays that are missing or damaged."""
        stages, every = (
            plan.networks.values(),
            [*self._dataset.cases, *(self._unlabelled if plan.self_training else ())],
        )

        def missing(case: Case) -> dict[CachedCase, Plan]:
            wanted = {self.case(case.id, stage): stage for stage in stages}
            self._checked.update([cached for cached in wanted if cached not in self._checked and cached.is_whole])
            return {c: stage for c, stage in wanted.items() if c not in self._checked or not c.folder.is_dir()}

        def store(case: Case, scan: Scan, label_map: np.ndarray) -> None:
            labels = self._dataset.labels
            for cached, stage in needed[case.id].items():
                try:
                    image, placement = to_network(scan.channels, scan.grid, stage)
                except InputError as error:
                    raise InputError(f"{case.images[0]}: {error}") from None
                cached.write(image, label_to_network(label_map, labels, placement), placement, labels)
                self._checked.add(cached)

        if cases := list(compress(every, list(parallel_map(missing, every)))):
            with in_turn(self._folder / "filling.lock", "preprocessing the cases"):
                needed = {case.id: missing(case) for case in cases}
                map_cases("Preprocessing", store, self._dataset, [case for case in cases if needed[case.id]])
