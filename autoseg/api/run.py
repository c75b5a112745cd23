"""`autoseg run` and `autoseg demo`: the whole job in one go."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from autoseg.api.plan import plan
from autoseg.api.predict import Batch, Wanted, contour_path
from autoseg.api.train import train
from autoseg.api.training_result import TrainingResult
from autoseg.core.errors import InputError, first_few
from autoseg.data.cases import Case, Found, read_scan
from autoseg.data.dataset import Dataset, find_test_cases, open_dataset
from autoseg.data.mask_pairing import compare_cases
from autoseg.data.phantoms import write_phantom_dataset
from autoseg.evaluation.comparison import score_pairs
from autoseg.evaluation.scores import by_channels, channel_group, mean_dice, write_scores
from autoseg.evaluation.tolerance import TOLERANCE_MM
from autoseg.experiment.cleanup import require_no_corrections
from autoseg.experiment.contour_table import CaseResult
from autoseg.experiment.folder import Experiment
from autoseg.experiment.options import PlanOptions
from autoseg.experiment.output_folder import require_uncorrected
from autoseg.experiment.paths import ORIGIN, require_dataset, require_free, require_output_folder
from autoseg.experiment.provenance import Origin, pseudonyms_of
from autoseg.inference.model_folder import ModelCard
from autoseg.io.faults import read_each
from autoseg.planning.case_facts import voxel_digest
from autoseg.planning.lineage import Exposure
from autoseg.runtime import ownership
from autoseg.runtime.storage import read_json, remove_partials

log = logging.getLogger(__name__)

DEMO_BUDGET = "45s"


def run(
    dataset: Path | str, output: Path | str, *, device: str = "auto", overwrite: bool = False, **options: Any
) -> tuple[TrainingResult, list[CaseResult]]:
    """Plan, train, and then contour imagesTs and score it against labelsTs. Asked again, it goes on where it was."""
    dataset, folder = Path(dataset), Path(output)
    to_plan = overwrite or not _is_planned(folder, dataset, PlanOptions(**options))
    if to_plan:
        require_dataset(dataset)
        require_free(folder, dataset, overwrite)
    has_contours = (folder / "cv").is_dir() or (folder / "test").is_dir()
    if has_contours and (to_plan or not Experiment(folder).is_trained):
        _require_no_corrections(open_dataset(dataset), folder)
    if to_plan:
        plan(dataset, folder, device=device, overwrite=overwrite, **options)
    data = open_dataset(dataset, _origin(folder).labels)
    cases = find_test_cases(data)
    trained = train(folder, device=device)
    if not cases:
        return trained, []
    wanted = Wanted(_test_format(cases[0]))
    results = Batch(folder / "model", folder / "test" / "predictions", wanted, device).predict(Found(cases))
    _score(data, cases, {result.case: result for result in results}, trained.card, Experiment(folder))
    return trained, results


def _test_format(case: Case) -> str:
    return "nifti" if case.series else "same"


def _require_no_corrections(data: Dataset, experiment: Path) -> None:
    """Refuse, before anything is deleted or trained, if a new model's contours would replace corrected ones."""
    require_no_corrections(experiment, [case.id for case in data.cases])
    folder = experiment / "test" / "predictions"
    require_uncorrected(folder, [contour_path(folder, case, _test_format(case)) for case in find_test_cases(data)])


def _score(
    data: Dataset, cases: Sequence[Case], results: Mapping[str, CaseResult], card: ModelCard, experiment: Experiment
) -> None:
    """Score the test cases. One without a contour scores the worst; one that could flatter the model is left out."""
    folder, labelled = experiment.folder / "test", [case for case in cases if case.label]
    corrected = [case.id for case in labelled if results[case.id].corrected]
    if corrected and (folder / "summary.json").exists():
        log.warning(f"The earlier test scores stand, as the contours of {first_few(corrected)} were corrected since.")
        return

    def digest(case: Case) -> tuple[str, str]:
        return case.id, voxel_digest(read_scan(case, len(data.channels)).first_channel, case.id)

    faults: list[str] = []
    found = dict(read_each(digest, labelled, faults))
    remove_partials(folder)
    unread = [case.id for case in labelled if case.id not in found]
    if any(results[case].path for case in unread):
        raise InputError(*faults)
    masks = compare_cases(data, labelled, {case: path for case in found if (path := results[case].path)})

    # The weights also hold the scans that have left the dataset, and those that they learned from without labels.
    learned = [scan for scan in experiment.learned_scans() if set(scan.folds) & set(card.folds)]
    present = [*data.cases, *cases, *data.unlabelled]
    digests = {case.id: case.id for case in present} | found
    groupings = [data.patients_of([*data.cases, *cases]), data.patients_of(present)]
    exposure = Exposure.trace(digests, groupings, learned, pseudonyms_of(data, present))
    patients, known = exposure.patients, [case for case, folds in exposure.learned_by.items() if folds]
    seen = [case for case in found if found[case] in card.trained_on]
    trained = {patients[case] for case in (*seen, *known, *(case.id for case in data.cases))}
    reasons = {
        "the model was trained on them": seen,
        "the model was trained on their patients (`patients` in dataset.json can say otherwise)": [
            case for case in found if patients[case] in trained and case not in seen
        ],
        "their labels are autoseg's own uncorrected contours": list(filter(masks.is_automatic, found)),
        "their contours were corrected, and are no longer the model's": corrected,
    }
    for reason, left in reasons.items():
        if left:
            log.warning(f"{len(left)} test case(s) are not scored, as {reason}: {first_few(left)}.")
    left_out = {case for left in reasons.values() for case in left}
    if kept := [case for case in found if case not in left_out]:
        scored = score_pairs(masks, kept, [TOLERANCE_MM] * len(data.labels.labels), automatic_references=True)
        groups = {case.id: channel_group(data.channels, case.missing) for case in labelled}
        write_scores(
            folder,
            scored,
            data.labels,
            patients,
            data.in_pixels,
            left_out=sorted(left_out),
            **by_channels(scored, groups),
        )
        if (dice := mean_dice(scored)) is not None:
            without = f", without {len(unread)} case(s) that cannot be read" if unread else ""
            log.info(f"Test Dice: {dice:.4f}{without} ({folder / 'summary.json'})")
    else:
        ownership.discard(folder / "summary.json", folder / "cases.csv")


def demo(output: Path | str, *, device: str = "auto") -> tuple[TrainingResult, list[CaseResult]]:
    """Generate tumour phantoms in `output`/dataset, and run the whole job into `output`/experiment."""
    folder = Path(output)
    require_output_folder(folder)
    if not (folder / "dataset").exists():
        remove_partials(folder, ["dataset"])
        write_phantom_dataset(folder / "dataset", training=20, test=4)
        log.info(f"Generated 24 CT phantoms in {folder / 'dataset'}.")
    return run(folder / "dataset", folder / "experiment", device=device, budget=DEMO_BUDGET, folds=2)


def _is_planned(folder: Path, dataset: Path, asked: PlanOptions) -> bool:
    if not (folder / "plan.json").exists() or not (folder / ORIGIN).exists():
        return False
    origin = _origin(folder)
    return origin.dataset == dataset.resolve() and origin.request == asked.request


def _origin(folder: Path) -> Origin:
    return read_json(folder / ORIGIN, Origin, "Plan again with --overwrite.")
