"""An experiment's folder, opened and checked."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from autoseg.core.errors import InputError
from autoseg.core.plans import Plan
from autoseg.experiment.cache import Cache
from autoseg.experiment.paths import IMAGENET, INIT, INIT_SCANS, LINEAGE, NEXT, ORIGIN, require_experiment
from autoseg.experiment.provenance import Origin, file_stamp
from autoseg.networks import build_network
from autoseg.networks.pretrained import fitted_weights, imagenet_start, synthetic_start
from autoseg.planning.fingerprint import Fingerprint
from autoseg.planning.folds import read_splits
from autoseg.planning.growth import stays_frozen
from autoseg.planning.held_out import require_unseen, seen_cases, without_automatic
from autoseg.planning.lineage import LearnedScan, Lineage
from autoseg.runtime.storage import digest, read_json
from autoseg.runtime.tensor_files import read_tensors
from autoseg.training.checkpoints import Checkpoint
from autoseg.training.trainer import Job

ALL = "all"
PLAN_AGAIN = "Restore the file, or plan again."
LATER_RATE_SHARE = 0.6
"""Of the learning rate, after the first round of self-training."""


def _settings(folder: Path) -> list[bytes]:
    return [path.read_bytes() for name in ("plan.json", "splits.json", ORIGIN) if (path := folder / name).is_file()]


def read_lineage(folder: Path) -> Lineage:
    return read_json(folder / LINEAGE, Lineage, PLAN_AGAIN) if (folder / LINEAGE).exists() else Lineage()


class Experiment:
    def __init__(self, folder: Path, as_planned: bool = True) -> None:
        """Unless `as_planned`, the dataset may have changed, and the experiment must not be trained."""
        require_experiment(folder)
        self.folder, self._settings = folder, _settings(folder)
        self.plan = read_json(folder / "plan.json", Plan, "Correct it, or plan again.")
        self.origin = read_json(folder / ORIGIN, Origin, PLAN_AGAIN)
        self.fingerprint = read_json(folder / "fingerprint.json", Fingerprint, PLAN_AGAIN)
        self.lineage = read_lineage(folder)
        if self.plan.restart and not self.lineage.earlier:
            raise InputError(f"{folder / LINEAGE} is missing. {PLAN_AGAIN}")
        known_patients = {case_id: case.known_patient for case_id, case in self.origin.cases.items()}
        self.patients = {case_id: case.patient for case_id, case in self.origin.cases.items()}
        listed = read_splits(folder / "splits.json", known_patients)
        splits = without_automatic(folder / "splits.json", listed, self.fingerprint)
        self.splits = {str(fold): split for fold, split in enumerate(splits)}
        self.listed_splits = dict(zip(self.splits, listed, strict=True))
        """As in splits.json, where a case with an automatic label may wait to be held out."""
        self._check_plan_fits_data()
        inherited = self.inherited_scans()
        for fold, split in self.splits.items():
            seen = seen_cases(self.fingerprint, known_patients, inherited | self.lineage.digests(fold))
            require_unseen(folder / "splits.json", [split], seen)
        self.dataset = self.origin.reopen(folder / ORIGIN, as_planned)
        if as_planned:
            self.origin.require_unchanged(self.dataset, unlabelled_too=bool(self.plan.self_training))
        self._stamps = list(map(file_stamp, self.dataset.cases))
        self.cache = Cache(folder / "cache", self.dataset, self.origin.unlabelled)

    @property
    def home(self) -> Path:
        """The experiment's folder, which an unfinished generation lies in."""
        return self.folder.parent if self.folder.name == NEXT and self.lineage.earlier else self.folder

    def require_unchanged(self) -> None:
        """Refuse if the settings or the data have changed since the experiment was opened, perhaps hours ago."""
        if _settings(self.folder) != self._settings:
            raise InputError(
                f"plan.json, splits.json or {ORIGIN} in {self.folder} changed while this run was under way. Run the "
                "command again."
            )
        if self._stamps != list(map(file_stamp, self.dataset.cases)):
            self.origin.require_unchanged(self.dataset)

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

    def held_out_patients(self, fold: str) -> set[str]:
        return {self.patients[case] for case in self.splits[fold].val}

    def unlabelled_ids(self, fold: str) -> list[str]:
        held_out = () if fold == ALL else self.listed_splits[fold].val
        return self.origin.unlabelled_for(fold, held_out) if self.plan.self_training else []

    def job(self, fold: str, network: str, round_index: int = 0) -> Job:
        """A network's training on the fold's labelled cases, in one round."""
        plan = self.plan.networks[network]
        training, validation = ([self.cache.case(case, plan) for case in ids] for ids in self.case_ids(fold))
        number, trained = 0 if fold == ALL else int(fold) + 1, self._trained_weights(fold, network)
        share = plan.restart.rate_share if plan.restart and trained else 1
        if round_index:
            weights, share = self.checkpoint(fold, network, round_index - 1).weights(), min(share, LATER_RATE_SHARE)
        else:
            weights = self._first_weights(plan, number) | trained
        own = {"steps": self.round_steps(fold, plan), "learning_rate": share * plan.learning_rate}
        own["seed"] = plan.seed + 1000 * round_index
        if stays_frozen(plan) and self.starts_trained(fold, round_index):
            own["frozen_norm_share"] = 1
        return Job(plan.model_copy(update=own), self.origin.labels, number, training, validation, weights)

    def round_steps(self, fold: str, stage: Plan) -> int:
        """A network's steps in each round. A fold that begins in a later generation makes up for those it missed."""
        missed = 0 if fold in self.lineage.folds else sum(generation.steps for generation in self.lineage.earlier)
        return round(stage.round_steps * (1 + missed / self.plan.steps))

    def starts_trained(self, fold: str, round_index: int) -> bool:
        """Tell whether the fold's networks work as they are when the round begins."""
        return bool(round_index or (self.plan.restart and self.plan.restart.ready and fold in self.lineage.folds))

    def _trained_weights(self, fold: str, network: str) -> dict[str, Tensor]:
        """What the fold's network takes over from the last generation."""
        if not self.plan.restart or fold not in self.lineage.folds:
            return {}
        path = self.folder / INIT / f"fold_{fold}.{network}.safetensors"
        try:
            return self._fitting(path, self.plan.networks[network], "restart")
        except OSError, SafetensorError:
            raise InputError(
                f"{path} is missing or damaged. Restore it, or set restart to null in plan.json."
            ) from None

    def _fitting(self, path: Path, plan: Plan, setting: str) -> dict[str, Tensor]:
        weights = read_tensors(path)
        shapes = {name: tensor.shape for name, tensor in build_network(plan, self.origin.labels).state_dict().items()}
        if any(shapes.get(name) != tensor.shape for name, tensor in weights.items()):
            raise InputError(
                f"The network in plan.json no longer fits {path}. Undo the edit, or set {setting} to null."
            )
        return weights

    def _first_weights(self, plan: Plan, number: int) -> dict[str, Tensor]:
        if plan.init is None:
            return self._pretrained_weights(plan)
        path = self.folder / INIT / f"{number % plan.init.files}.safetensors"
        paths = [path.with_stem(str(index)) for index in range(plan.init.files)]
        content = b"".join(each.read_bytes() for each in paths if each.is_file())
        if hashlib.sha256(content).hexdigest()[:16] != plan.init.digest:
            raise InputError(f"A file in {path.parent} is missing or damaged. {PLAN_AGAIN}")
        if self.lineage.earlier:  # The labels may have changed since, and the last layer with them.
            return fitted_weights(read_tensors(path), build_network(plan, self.origin.labels).state_dict(), 0)
        return self._fitting(path, plan, "init")

    def _pretrained_weights(self, plan: Plan) -> dict[str, Tensor]:
        if plan.start != "imagenet":
            return synthetic_start(plan, self.origin.labels) if plan.start else {}
        path = self.folder / INIT / IMAGENET
        try:
            return imagenet_start(plan, self.origin.labels, read_tensors(path))
        except OSError, KeyError, SafetensorError:
            raise InputError(
                f"{path} is missing or damaged. Copy DenseNet-121's model.safetensors there, or plan again."
            ) from None

    def learned_scans(self) -> list[LearnedScan]:
        """Every scan that this generation or an earlier one learns from, with the folds that do."""
        scans = {
            case: LearnedScan(
                case=case,
                patient=self.patients[case] if case in self.patients else self.origin.unlabelled[case].patient,
                pseudonyms=self.origin.pseudonyms.get(case, ()),
                voxel_digest=facts.voxel_digest,
                labelled=case in self.patients,
            )
            for case, facts in (self.fingerprint.cases | self.origin.unlabelled).items()
        }
        folds = defaultdict(set, {s.model_copy(update={"folds": ()}): set(s.folds) for s in self.lineage.scans})
        for fold in (*self.splits, ALL):
            for case in (*self.case_ids(fold)[0], *self.unlabelled_ids(fold)):
                folds[scans[case]].add(fold)
        return [scan.model_copy(update={"folds": tuple(sorted(own))}) for scan, own in folds.items()]

    def trained_on(self, folds: Iterable[str]) -> list[str]:
        """List the voxel digests of the scans that these folds, or the model that they fine-tune, learned from."""
        wanted = set(folds)
        own = (scan.voxel_digest for scan in self.learned_scans() if wanted.intersection(scan.folds))
        return sorted({*self.inherited_scans(), *own})

    def never_labelled(self) -> list[str]:
        """List the voxel digests of the scans that were only learned from without a label."""
        scans = self.learned_scans()
        return sorted({scan.voxel_digest for scan in scans} - {scan.voxel_digest for scan in scans if scan.labelled})

    def inherited_scans(self) -> set[str]:
        return read_json(self.folder / INIT / INIT_SCANS, set[str], PLAN_AGAIN) if self.plan.init else set()

    def checkpoint(self, fold: str, network: str, round_index: int | None = None) -> Checkpoint:
        """A network's checkpoint in one round, by default the last."""
        cases = [[self.origin.cases[case].digest for case in ids] for ids in self.case_ids(fold)]
        extension = "" if round_index is None or round_index == self.plan.rounds - 1 else f".round_{round_index + 1}"
        path = self.fold_folder(fold) / f"{network}{extension}.safetensors"
        return Checkpoint(path, digest((self.plan.networks[network].training_digest, cases)))

    def fold_folder(self, fold: str) -> Path:
        return self.folder / "folds" / f"fold_{fold}"

    @property
    def is_trained(self) -> bool:
        return all(map(self.is_finished, self.splits))

    def is_finished(self, fold: str, round_index: int | None = None) -> bool:
        stages = self.plan.networks.items()
        statuses = [(self.checkpoint(fold, name, round_index).status(), plan) for name, plan in stages]
        return all(status is not None and status.step == self.round_steps(fold, plan) for status, plan in statuses)
