"""`autoseg suggest`: names the scans most worth labelling next, and drafts their contours."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from autoseg.api.predict import Batch, Wanted, contour_path, failure_cause, require_same_unit
from autoseg.core.errors import InputError, first_few
from autoseg.core.labels import LabelSet
from autoseg.core.text import readable
from autoseg.data.cases import Case, read_scan
from autoseg.data.drafts import DRAFTS
from autoseg.data.file_dataset import UNLABELLED
from autoseg.data.inputs import DICOM_FORMATS, FORMATS, format_of
from autoseg.experiment.contour_table import describe
from autoseg.experiment.paths import model_folder, require_existing, require_output_folder
from autoseg.experiment.training_statistics import traits_of
from autoseg.inference.model_folder import Segmenter, read_card
from autoseg.io.dicom.files import holds_dicom
from autoseg.planning.case_facts import measure_case
from autoseg.preprocessing.transform import to_network
from autoseg.quality.scan_flags import input_flags, texture_flags
from autoseg.quality.suggestions import Traits, choose_scans
from autoseg.runtime import ownership
from autoseg.runtime.devices import torch_threads
from autoseg.runtime.progress import Progress
from autoseg.runtime.resources import case_workers, parallel_map
from autoseg.runtime.tables import write_csv

log = logging.getLogger(__name__)

SUGGESTIONS, NOT_SUGGESTED = "suggestions.csv", "not_suggested.csv"
WRONG_KIND_SLACK = 2
"""A scan is of the wrong kind at this many times a flag's tolerance. Nearer ones are the most worth labelling."""


@dataclass(frozen=True)
class Suggestion:
    case: str
    reason: str
    path: Path | None
    """The draft contour; None if it could not be written."""


@dataclass(frozen=True)
class Suggestions:
    suggested: list[Suggestion]
    """The best comes first."""
    not_suggested: dict[str, str]
    """The cases that are of the wrong kind, unreadable, copies or labelled already, each with the reason."""


@dataclass(frozen=True)
class _Candidate:
    traits: Traits
    expected_dice: float | None
    voxel_digest: str


def suggest(
    model: Path | str,
    input: Path | str,
    output: Path | str,
    *,
    count: int = 5,
    format: str = "same",
    preview: bool = False,
    separate_cases: bool | None = None,
    folder_names: bool = False,
    device: str = "auto",
) -> Suggestions:
    """Choose `count` of the unlabelled scans in `input`, and write suggestions.csv and their drafts to `output`."""
    if count < 1:
        raise InputError(f"--count is {count}. Ask for one scan or more.")
    folder = Path(output)
    require_existing(Path(input))
    require_output_folder(folder)
    tables = [folder / SUGGESTIONS, folder / NOT_SUGGESTED]
    ownership.require_absent([path for path in tables if not ownership.last_written(path)], "autoseg suggest")
    model = model_folder(Path(model))
    if format == "same" and needs_names(read_card(model).labels) and not holds_dicom(Path(input)):
        format = "masks"
    batch = Batch(model, folder, Wanted(format, preview=preview), device)
    found = batch.find(Path(input), separate_cases, folder_names)
    format_of(found.cases[0], format)  # A format that cannot be written is refused before the long part.
    candidates, apart = _assess_all(batch.model, found.cases)

    labelled = batch.card.experience.labelled_traits
    for case in found.cases:
        if case.id in candidates and (reason := _drawn_already(case, Path(input), folder)):
            labelled.append(candidates.pop(case.id).traits)
            apart[case.id] = reason
    if not candidates:
        raise InputError(
            f"No scan in {input} can be suggested. Give unlabelled scans of the kind that the model learned from.",
            first_few([f"{case}: {reason}" for case, reason in apart.items()]),
        )
    ids, pool = list(candidates), candidates.values()
    choices = choose_scans([each.traits for each in pool], [each.expected_dice for each in pool], labelled, count)
    reasons = {ids[choice.place]: choice.reason for choice in choices}
    results = batch.predict(replace(found, cases=[case for case in found.cases if case.id in reasons]))
    paths = {result.case: result.path for result in results}
    suggestions = Suggestions([Suggestion(case, reason, paths[case]) for case, reason in reasons.items()], apart)
    _write(suggestions, folder)
    return suggestions


def needs_names(labels: LabelSet) -> bool:
    """Tell whether a label map would be no safe draft: its dataset gives no values, or numbers overlaps anew."""
    own = {0, labels.ignore_value, *(label.value for label in labels.labels)}
    return labels.overlap_freely or not own.issuperset(labels.values) or any(each.roi_names for each in labels.labels)


def _drawn_already(case: Case, input: Path, output: Path) -> str | None:
    """Say where a scan has been drawn, in any format. A fresh draft might be copied over that work."""
    formats = [format for format in FORMATS if case.series or format not in DICOM_FORMATS]
    datasets = [place.parent for place in (input.absolute(), *input.absolute().parents) if place.name == UNLABELLED]
    for draft in (contour_path(output, case, format) for format in formats):
        if (described := describe(draft)) and described[0].corrected:
            return f"its contour {draft.name} has been corrected already"
        if any((dataset / DRAFTS / draft.name).exists() for dataset in datasets):
            return f"it has its label {DRAFTS}/{draft.name} already"
    return None


def _assess_all(model: Segmenter, cases: Sequence[Case]) -> tuple[dict[str, _Candidate], dict[str, str]]:
    """Divide the cases into candidates, and those that are not, with the reason."""

    def attempt(case: Case) -> _Candidate | str:
        try:
            return _assess(model, case)
        except InputError as error:
            return failure_cause(error, case)
        finally:
            progress.advance()

    workers, threads = model.device.lanes(min(len(cases), case_workers()))
    with Progress("Assessing", len(cases)) as progress, torch_threads(threads):
        outcomes = list(parallel_map(attempt, cases, workers))
    candidates, apart, first_with = {}, {}, dict[str, str]()
    for case, outcome in zip(cases, outcomes, strict=True):
        if isinstance(outcome, str):
            apart[case.id] = readable(outcome)
        elif (first := first_with.setdefault(outcome.voxel_digest, case.id)) != case.id:
            apart[case.id] = f"it is a copy of {first}"
        else:
            candidates[case.id] = outcome
    return candidates, apart


def _assess(model: Segmenter, case: Case) -> _Candidate | str:
    require_same_unit(case, model.card)
    card, scan = model.card, read_scan(case, len(model.card.channels))
    faults = input_flags(scan.channels, scan.grid, card.channels, card.plan, card.experience, WRONG_KIND_SLACK)
    if faults := faults or texture_flags(
        to_network(scan.channels, scan.grid, card.plan)[0], card.channels, card.experience, WRONG_KIND_SLACK
    ):
        return f"it seems to be of the wrong kind: {'; '.join(faults)}"
    prediction = model.predict(scan.channels, scan.grid)
    facts = measure_case(
        scan.channels, prediction.mask, scan.grid, card.labels, optional_channels=scan.missing, case=case.id
    )
    if facts.voxel_digest in card.trained_on and facts.voxel_digest not in card.never_labelled:
        return "the model was trained on it"
    return _Candidate(traits_of(facts, card.channels, card.labels), prediction.expected_dice, facts.voxel_digest)


def _write(suggestions: Suggestions, folder: Path) -> None:
    rows = [
        {"case": each.case, "rank": rank, "file": each.path and each.path.name, "reason": each.reason}
        for rank, each in enumerate(suggestions.suggested, 1)
    ]
    write_csv(folder / SUGGESTIONS, rows, key=["case"])
    for row in rows:
        log.info(f"{row['rank']}. {row['case']}: {row['reason']}")
    if apart := suggestions.not_suggested:
        write_csv(folder / NOT_SUGGESTED, [{"case": case, "reason": why} for case, why in apart.items()], key=["case"])
        log.info(f"{folder / NOT_SUGGESTED} says why {len(apart)} scan(s) were left out: {first_few(list(apart))}.")
    else:
        ownership.discard(folder / NOT_SUGGESTED)
    log.info(f"Correct the drafts in {folder}, add them with their scans to the dataset, and run autoseg update.")
