"""An experiment's folder, opened and checked."""

import hashlib
from pathlib import Path

from autoseg.errors import InputError
from autoseg.pipeline.caching import Cache
from autoseg.pipeline.origin import Origin
from autoseg.pipeline.paths import ORIGIN, require_experiment
from autoseg.planning.fingerprint import Fingerprint
from autoseg.planning.folds import read_splits
from autoseg.plans import Plan
from autoseg.storage import read_json
from autoseg.training.checkpoints import Checkpoint
from autoseg.training.trainer import Job

ALL = "all"
PLAN_AGAIN = "Restore the file, or plan again."


class Experiment:
    def __init__(self, folder: Path) -> None:
        require_experiment(folder)
        self.folder = folder
        self.plan = read_json(folder / "plan.json", Plan, "Correct it, or plan again.")
        self.origin = read_json(folder / ORIGIN, Origin, PLAN_AGAIN)
        self.fingerprint = read_json(folder / "fingerprint.json", Fingerprint, PLAN_AGAIN)
        known_patients = {case_id: case.known_patient for case_id, case in self.origin.cases.items()}
        self.patients = {case_id: case.patient for case_id, case in self.origin.cases.items()}
        self.splits = {str(k): split for k, split in enumerate(read_splits(folder / "splits.json", known_patients))}
        self._check_plan_fits_data()
        self.dataset = self.origin.reopen(folder / ORIGIN)
        self.cache = Cache(folder / "cache", self.dataset)

    def _check_plan_fits_data(self) -> None:
        path, channels = self.folder / "plan.json", len(self.origin.channels)
        if len(self.plan.normalisation) != channels:
            raise InputError(f"{path}: normalisation needs an entry for each of the {channels} channel(s). Correct it.")
        for stage in self.plan.networks.values():
            spreads = zip(self.fingerprint.spacing_mm, stage.spacing, strict=True)
            if any(planned < spread.low / 16 for spread, planned in spreads):
                raise InputError(f"{path}: spacing is over 16 times finer than the scans'. Give it in millimetres.")

    def case_ids(self, fold: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The cases that a fold trains on and those that it validates on. Fold "all" can only do both on all."""
        if fold == ALL:
            return tuple(self.origin.cases), tuple(self.origin.cases)
        return self.splits[fold].train, self.splits[fold].val

    def job(self, fold: str, network: str) -> Job:
        plan = self.plan.networks[network]
        training, validation = ([self.cache.case(case, plan) for case in ids] for ids in self.case_ids(fold))
        return Job(plan, self.origin.labels, 0 if fold == ALL else int(fold) + 1, training, validation)

    def checkpoint(self, fold: str, network: str) -> Checkpoint:
        cases = [[self.origin.cases[case].digest for case in ids] for ids in self.case_ids(fold)]
        settings = repr((self.plan.networks[network].training_digest, cases))
        path = self.fold_folder(fold) / f"{network}.safetensors"
        return Checkpoint(path, hashlib.sha256(settings.encode()).hexdigest()[:16])

    def fold_folder(self, fold: str) -> Path:
        return self.folder / "folds" / f"fold_{fold}"

    def is_finished(self, fold: str) -> bool:
        statuses = [(self.checkpoint(fold, name).status(), plan) for name, plan in self.plan.networks.items()]
        return all(status is not None and status.step == plan.steps for status, plan in statuses)
