"""`autoseg_plan`: from a dataset to an experiment that is ready to train."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from autoseg.api.blueprint import Blueprint, describe_origin
from autoseg.api.check import take_fingerprint
from autoseg.core.durations import parse_budget
from autoseg.core.errors import InputError, first_few
from autoseg.core.network_config import Architecture
from autoseg.core.plans import Plan
from autoseg.core.text import readable
from autoseg.data.dataset import open_dataset
from autoseg.experiment.options import PlanOptions
from autoseg.experiment.paths import PLANNING, require_apart, require_dataset, require_free
from autoseg.experiment.unlabelled import place_unlabelled, survey_unlabelled, trace_patients, waiting_drafts
from autoseg.planning.fingerprint import Fingerprint
from autoseg.planning.folds import Patients, Split, group_patients, leaks, read_splits
from autoseg.planning.held_out import automatic_cases, folds_of_unseen, require_unseen, seen_cases, without_automatic
from autoseg.planning.imagenet import encoder_weights
from autoseg.planning.recipes import load_recipe
from autoseg.runtime.locks import claimed
from autoseg.runtime.storage import remove

if TYPE_CHECKING:
    from autoseg.experiment.fine_tuning import InitialModel

log = logging.getLogger(__name__)


def plan(
    dataset: Path | str, output: Path | str, *, device: str = "auto", overwrite: bool = False, **options: Any
) -> Plan:
    """Write an experiment to `output`. The options are `autoseg_plan`'s flags: see `PlanOptions`."""
    dataset, folder, asked = Path(dataset), Path(output), PlanOptions(**options)
    require_dataset(dataset)
    require_free(folder, dataset, overwrite)
    if asked.init:
        require_apart(Path(asked.init), folder)
    with planning_journals(folder) as journals:
        return _plan(dataset, folder, asked, device, journals)


@contextmanager
def planning_journals(folder: Path) -> Iterator[Path]:
    """Lock a folder for the measurements that a stopped planning resumes from. A refusal leaves nothing behind."""
    journals, new_folders = folder / PLANNING, [path for path in (folder, *folder.parents) if not path.exists()]
    refusal = None
    with claimed(journals / "planning.lock", f"Another process is planning into {folder}. Wait for it."):
        try:
            yield journals
        except InputError as error:
            refusal = error
    remove(journals)
    if refusal:
        with suppress(OSError):
            for path in new_folders:
                path.rmdir()
        raise refusal


def _plan(dataset: Path, folder: Path, asked: PlanOptions, device: str, journals: Path) -> Plan:
    recipe = load_recipe(asked.recipe)
    whole = open_dataset(dataset)
    data = whole.without(asked.exclude)
    fingerprint = take_fingerprint(data, journals / "cases")
    patients = group_patients(fingerprint.cases, data.patients, data.recorded_patients)
    first = _initial_model(asked, fingerprint)
    listed = choose_splits(fingerprint, patients, asked, set(first.card.trained_on if first else ()))
    if not asked.splits and (drafts := waiting_drafts(data, fingerprint)):
        listed = [split.without_training_on(drafts) for split in listed]
    splits = {str(fold): split for fold, split in enumerate(listed)}
    if unlabelled := survey_unlabelled(whole, asked.exclude, fingerprint, journals / "unlabelled"):
        unlabelled = place_unlabelled(unlabelled, splits, trace_patients(data, fingerprint, patients, unlabelled))
    source = f"from {readable(Path(asked.splits).name)}" if asked.splits else "balanced by tumour size and rare labels"
    blueprint = Blueprint(
        data,
        fingerprint,
        splits,
        describe_origin(data, patients, asked.request, asked.exclude, unlabelled),
        f"{len(splits)} fold(s), {source}; {len(set(patients.assumed.values()))} patients: {patients.reason}",
        may_self_train=not recipe.sets_network and "self_training" not in recipe.settings,
        encoder=cache(partial(encoder_weights, asked.pretrained)),
        prepare=lambda planned: first.copy_into(folder) if first else None,
    )
    architecture = None if asked.architecture == "auto" else cast(Architecture, asked.architecture)
    draft = blueprint.drafter(architecture, asked.seed, slices=not (architecture or first or recipe.sets_network))
    return blueprint.write(
        folder,
        partial(first.draft, draft) if first else draft,
        recipe,
        steps=asked.steps,
        budget=parse_budget(asked.budget) if asked.budget else None,
        device=device,
    )


def _initial_model(asked: PlanOptions, fingerprint: Fingerprint) -> InitialModel | None:
    if not asked.init:
        return None
    from autoseg.experiment.fine_tuning import InitialModel

    return InitialModel.open(Path(asked.init), fingerprint)


def choose_splits(
    fingerprint: Fingerprint, patients: Patients, asked: PlanOptions, trained_on: Collection[str] = ()
) -> list[Split]:
    """Choose the folds. `trained_on` has the voxel digests of the scans that must not be held out."""
    if asked.splits is None:
        if seen := seen_cases(fingerprint, patients.assumed, trained_on):
            log.info(f"{len(seen)} case(s) are only trained on, as the first model saw them or their patients.")
        return folds_of_unseen(fingerprint, patients.assumed, seen, asked.folds, asked.seed)
    splits = without_automatic(Path(asked.splits), read_splits(Path(asked.splits), patients.known), fingerprint)
    require_unseen(Path(asked.splits), splits, seen_cases(fingerprint, patients.known, trained_on))
    if suspects := [case for split in splits for case in leaks(split, patients.assumed)]:
        log.warning(
            f"{asked.splits} validates on {len(suspects)} case(s), such as {suspects[0]}, whose id suggests a patient "
            "that the same fold trains on. The file is obeyed, but the scores may be too high."
        )
    if drafts := sorted(automatic_cases(fingerprint) & {case for split in splits for case in split.train}):
        log.warning(
            f"{asked.splits} trains on autoseg's own contours of {first_few(drafts)}. The file is obeyed, but the "
            "scores are too high if the model that drew them had learned the held-out patients."
        )
    return splits
