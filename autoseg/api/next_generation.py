"""Plans an experiment's next generation, for `autoseg_train --more` and `autoseg update`."""

import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from autoseg.api.blueprint import Blueprint, describe_origin
from autoseg.api.check import take_fingerprint
from autoseg.api.plan import planning_journals
from autoseg.core.errors import InputError, first_few
from autoseg.core.plans import Plan
from autoseg.data.cases import Case, Scan
from autoseg.data.dataset import open_dataset
from autoseg.evaluation.metrics import case_dice
from autoseg.experiment.cache import map_cases
from autoseg.experiment.cleanup import clear_generation, remove_if_empty, require_idle
from autoseg.experiment.fine_tuning import same_labels
from autoseg.experiment.folder import ALL, Experiment, read_lineage
from autoseg.experiment.generations import free_place, is_growing
from autoseg.experiment.options import GrowthOptions
from autoseg.experiment.paths import IMAGENET, INIT, LINEAGE, NEXT, model_folder, require_free
from autoseg.experiment.provenance import Origin
from autoseg.experiment.unlabelled import place_unlabelled, survey_unlabelled, trace_patients, waiting_drafts
from autoseg.inference.model_folder import ModelCard, Segmenter, read_card
from autoseg.networks import build_network, head_names
from autoseg.networks.widening import grown_weights
from autoseg.planning.folds import Split, group_patients, leaks
from autoseg.planning.growth import Growth, compute_of, following_data
from autoseg.planning.held_out import automatic_cases, seen_cases
from autoseg.planning.imagenet import encoder_weights
from autoseg.planning.lineage import Generation, LearnedScan, Lineage, deal_out
from autoseg.planning.recipes import AUTO, Recipe
from autoseg.report.experiment_report import gather_evidence
from autoseg.runtime import ownership
from autoseg.runtime.devices import choose_device
from autoseg.runtime.storage import write_bytes, write_json
from autoseg.runtime.tensor_files import write_tensors

log = logging.getLogger(__name__)


def plan_next(folder: Path, asked: GrowthOptions, device: str) -> bool:
    """Write the next generation, unless this request has already. Give False if there is nothing to take in."""
    started, coming = time.monotonic(), folder / NEXT
    require_idle(folder)
    can_resume = _can_resume(folder)
    if can_resume and asked.resumes(read_lineage(coming).request):
        log.info(f"Going on with the unfinished run in {coming}.")
        return True
    old = Experiment(folder, as_planned=not asked.new_data)
    card = read_card(model_folder(folder))
    if unfinished := [fold for fold in card.folds if not old.is_finished(fold)]:
        raise InputError(f"Fold {unfinished[0]} of {folder} has no finished checkpoint. Run autoseg_train on it first.")
    require_free(coming, old.origin.dataset, overwrite=True)
    with planning_journals(coming) as journals:
        blueprint, parents = _take_in(old, journals) if asked.new_data else _as_it_is(old)
        if blueprint and not set(parents.values()) & set(card.folds):
            raise InputError(
                f"No trained fold of {folder} would be left with cases to train on and to hold out. Put the removed "
                "cases back, list different people under `patients` in dataset.json, or plan again in another folder."
            )
        if is_growing(folder) and (blueprint or not can_resume):
            log.warning(f"The unfinished run in {coming} is dropped, as it was for other data or another length.")
            clear_generation(coming)
        if blueprint:
            _plan(old, card, blueprint, parents, asked, device, started)
    remove_if_empty(coming)
    return blueprint is not None


def _can_resume(folder: Path) -> bool:
    """Tell whether there is an unfinished run, and the dataset is still as it was planned for."""
    with suppress(InputError):
        return is_growing(folder) and bool(Experiment(folder / NEXT))
    return False


def _as_it_is(old: Experiment) -> tuple[Blueprint, dict[str, str]]:
    if old.dataset.unlabelled and not old.origin.unlabelled:
        log.info("The dataset's unlabelled scans are not used. If they are new, autoseg update takes them in.")
    parents = {fold: fold for fold in (*old.splits, ALL)}
    reason = old.plan.reasons.get("folds", "")
    return Blueprint(old.dataset, old.fingerprint, old.listed_splits, old.origin, reason), parents


def _take_in(old: Experiment, journals: Path) -> tuple[Blueprint | None, dict[str, str]]:
    """Read the dataset as it is now and deal it out, with the old name of each new fold. None if nothing changed."""
    data, before = old.dataset, old.origin
    if data.channels != before.channels:
        raise InputError(
            f"{data.root} now has the channels {', '.join(data.channels)}, and the model takes "
            f"{', '.join(before.channels)}. Undo that, or plan again in another folder."
        )
    changes = before.changes(data)
    fingerprint = take_fingerprint(data, journals / "cases") if changes else old.fingerprint
    patients = group_patients(fingerprint.cases, data.patients, data.recorded_patients)
    whole = open_dataset(data.root) if before.excluded else data
    unlabelled = survey_unlabelled(whole, before.excluded, fingerprint, journals / "unlabelled")
    scans = [{case: scan.digest for case, scan in each.items()} for each in (unlabelled, before.unlabelled)]
    if scans[0] != scans[1]:
        changes.append(f"it has {len(unlabelled)} unlabelled scan(s) to learn from")
    if not changes:
        return None, {}
    log.info(f"{data.root} has changed: {first_few(changes)}.")
    trace = partial(trace_patients, data, fingerprint, patients, unlabelled)
    learned = old.learned_scans()
    exposure = trace(learned)
    for case in seen_cases(fingerprint, exposure.patients, old.inherited_scans()):
        exposure.learned_by[case].update(old.splits)
    # The user's own splits may part cases whose ids only suggest one patient.
    tolerated = {
        fold: set(leaks(split, old.patients))
        - seen_cases(fingerprint, patients.known, {scan.voxel_digest for scan in learned if fold in scan.folds})
        for fold, split in old.listed_splits.items()
    }
    origin = describe_origin(data, patients, before.request, before.excluded, {})
    trained = {case for split in old.listed_splits.values() for case in split.train}
    drafts = waiting_drafts(data, fingerprint, settled=trained & _unchanged(before, origin))
    placed = set(before.cases) - (automatic_cases(old.fingerprint) - trained)
    fresh = set(fingerprint.cases) - placed - drafts
    dealt = deal_out(old.listed_splits, fingerprint, fresh, exposure, tolerated, drafts)
    scored = {case for split in dealt.values() for case in split.val}
    owed = {case for split in old.splits.values() for case in split.val} | (fresh if len(old.splits) > 1 else set())
    if unscored := sorted(owed.intersection(fingerprint.cases) - scored):
        log.warning(f"{first_few(unscored)} cannot be scored, as every fold has learned from the scan or its patient.")
    if len(dealt) < len(old.splits):
        log.warning(f"{len(old.splits) - len(dealt)} fold(s) are dropped, as they have no cases left to hold out.")
    parents = {str(number): fold for number, fold in enumerate(dealt)} | {ALL: ALL}
    splits = dict(zip(parents, dealt.values(), strict=False))
    unlabelled = place_unlabelled(unlabelled, splits, trace(_renamed(learned, parents)))
    origin = origin.model_copy(update={"unlabelled": unlabelled})
    people = len(set(patients.assumed.values()))
    reason = f"{len(splits)} fold(s), in which old cases keep their places; {people} patients: {patients.reason}"
    return Blueprint(data, fingerprint, splits, origin, reason), parents


def _renamed(scans: list[LearnedScan], parents: Mapping[str, str]) -> list[LearnedScan]:
    return [s.model_copy(update={"folds": tuple(f for f in parents if parents[f] in s.folds)}) for s in scans]


def _plan(
    old: Experiment,
    card: ModelCard,
    blueprint: Blueprint,
    parents: Mapping[str, str],
    asked: GrowthOptions,
    device: str,
    started: float,
) -> None:
    coming, plan, origin = old.folder / NEXT, old.plan, blueprint.origin
    trained = {fold: parent for fold, parent in parents.items() if parent in card.folds}
    last = Generation(
        folder=free_place(old.folder),
        cases=len(old.origin.cases) - len(automatic_cases(old.fingerprint)),
        steps=plan.steps,
        budget_seconds=plan.budget_seconds,
        work=compute_of(plan),
        dice=card.dice,
    )
    learned = old.learned_scans()
    present = {facts.voxel_digest for facts in blueprint.fingerprint.cases.values()} | set(origin.cases)
    removed = {
        scan.case
        for scan in learned
        if scan.labelled
        and present.isdisjoint((scan.case, scan.voxel_digest))
        and set(scan.folds) & set(trained.values())
    }
    edited = not ownership.is_own(old.folder / "plan.json")
    lineage = Lineage(
        request=asked.request,
        new_data=asked.new_data,
        keeps_plan=old.lineage.keeps_plan or edited or plan.recipe != AUTO or plan.init is not None,
        earlier=(*old.lineage.earlier, last),
        folds=tuple(trained),
        removed=tuple(sorted(removed)),
        scans=tuple(_renamed(learned, parents)),
        earlier_dice=_earlier_dice(old, card, blueprint, trained, device),
    )
    compute = sum(each.work for each in lineage.earlier)
    same = same_labels(old.origin.labels, origin.labels)
    growth = Growth(following_data(plan, old.fingerprint, blueprint.fingerprint), compute, lineage.keeps_plan, same)
    stored = old.folder / INIT / IMAGENET
    encoder = cache(lambda: stored.read_bytes() if stored.is_file() else encoder_weights(None))
    architecture = plan.architecture if plan.reasons.get("architecture") == "as asked" else None

    def take_over(planned: Plan) -> None:
        old.cache.hand_over(coming / "cache", planned, _unchanged(old.origin, origin))
        for path in (old.folder / INIT).glob("[!.]*") if plan.init else ():
            if path.is_file() and not path.name.startswith("fold_"):
                write_bytes(coming / INIT / path.name, path.read_bytes())
        _hand_over_weights(old, trained, planned, origin)
        write_json(coming / LINEAGE, lineage)

    first = lineage.earlier[0]
    budget, steps = asked.seconds, asked.steps
    if budget is None and steps is None:
        budget, steps = first.budget_seconds, None if first.budget_seconds else first.steps
    everything = Split(train=tuple(origin.cases), val=tuple(origin.cases)[:1])
    own_choice = plan.recipe != AUTO or (lineage.keeps_plan and "self_training" in plan.reasons)
    blueprint = replace(
        blueprint, may_self_train=not own_choice, encoder=encoder, prepare=take_over, earlier_compute=compute
    )
    blueprint.write(
        coming,
        partial(growth.draft, blueprint.drafter(architecture, plan.seed, slices=not architecture)),
        Recipe(plan.recipe, {}),
        steps=steps,
        budget=budget,
        device=device,
        timed=[blueprint.splits.get(fold, everything) for fold in trained],
        started=started,
        adjust=growth.with_restart,
    )


def _unchanged(before: Origin, now: Origin) -> set[str]:
    """The scans, labelled or not, that read as they did."""
    if (before.labels, before.labels_on_image_grid) != (now.labels, now.labels_on_image_grid):
        return set()
    then, today = ({(case, s.digest) for case, s in (o.cases | o.unlabelled).items()} for o in (before, now))
    return {case for case, _ in then & today}


def _hand_over_weights(old: Experiment, parents: Mapping[str, str], planned: Plan, origin: Origin) -> None:
    for name, stage in planned.networks.items():
        before, labels = old.plan.networks.get(name), old.origin.labels
        dropped = () if same_labels(labels, origin.labels) else head_names(build_network(stage, labels))
        for fold, parent in parents.items():
            weights = grown_weights(old.checkpoint(parent, name).weights(), before, stage, labels) if before else {}
            kept = {key: tensor.contiguous() for key, tensor in weights.items() if not key.startswith(dropped)}
            write_tensors(old.folder / NEXT / INIT / f"fold_{fold}.{name}.safetensors", kept)


def _earlier_dice(
    old: Experiment, card: ModelCard, blueprint: Blueprint, parents: Mapping[str, str], device: str
) -> dict[str, dict[str, tuple[float | None, ...]]]:
    """Score the old model on the cases that the new one holds out, each by the fold that never saw it."""
    labels = blueprint.origin.labels
    if labels.names != card.labels.names:
        return {}
    unchanged, scores = _unchanged(old.origin, blueprint.origin), {}
    reviews = {(case[0].fold, case[0].case): case for case in gather_evidence(old, card).reviews}

    def score(model: Segmenter, case: Case, scan: Scan, reference: np.ndarray) -> tuple[float | None, ...]:
        mask = model.raw_prediction(scan.channels, scan.grid).contour(card.postprocessing, card.labels)[0]
        mask = labels.paint([label.mask(mask) for label in card.labels.labels]) if labels != card.labels else mask
        return tuple(case_dice(reference, mask, labels))

    for fold, parent in parents.items():
        held_out = blueprint.splits[fold].val if fold != ALL else ()
        known = [case for case in held_out if case in unchanged and (parent, case) in reviews]
        scores[fold] = {case: tuple(review.dice for review in reviews[parent, case]) for case in known}
        if others := [case for case in blueprint.dataset.cases if case.id in held_out and case.id not in known]:
            model = Segmenter(old.folder / "model", choose_device(device), [parent])
            scores[fold] |= map_cases("Scoring the earlier model", partial(score, model), blueprint.dataset, others)
    return scores
