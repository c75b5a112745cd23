"""`autoseg_predict`: contours a batch of scans."""

import logging
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from autoseg.devices import choose_device, torch_threads
from autoseg.errors import InputError, RunError, first_few, is_out_of_memory
from autoseg.inference.model import ModelCard, Segmenter, read_card
from autoseg.io import inputs
from autoseg.io.cases import Case, Found, read_scan
from autoseg.io.names import SUV, Channel
from autoseg.io.sources import FILE_NAME, write_sources
from autoseg.jobs.request import Slurm
from autoseg.jobs.slurm import choose_runner
from autoseg.jobs.work import Work, raise_failures
from autoseg.pipeline.contour_table import UNFINISHED, CaseResult, ContourTable, Outputs, Recorder
from autoseg.pipeline.origin import file_stamp
from autoseg.pipeline.paths import model_folder, require_existing
from autoseg.pipeline.previews import write_preview
from autoseg.progress import Progress
from autoseg.resources import case_workers, parallel_map
from autoseg.storage import digest

log = logging.getLogger(__name__)

CASES_WORTH_A_JOB = 25
BRIGHTEST_SUV = 200
"""Above the 99.5th percentile of any scan in SUV, and below that of any in Bq/ml."""


@dataclass(frozen=True)
class Wanted:
    format: str = "same"
    probabilities: bool = False
    preview: bool = False


def predict(
    model: Path | str,
    input: Path | str,
    output: Path | str,
    *,
    format: str = "same",
    save_probabilities: bool = False,
    preview: bool = False,
    separate_cases: bool | None = None,
    device: str = "auto",
    slurm: Slurm | None = None,
) -> list[CaseResult]:
    """Contour an image file, a folder of them, or DICOM.

    A case that fails does not stop the others, and one whose outputs are up to date is not done again.
    """
    if format not in inputs.FORMATS:
        raise InputError(f"--format {format} cannot be written. Choose one of {', '.join(inputs.FORMATS)}.")
    require_existing(Path(input))
    batch = Batch(model_folder(Path(model)), Path(output), Wanted(format, save_probabilities, preview), device, slurm)
    found = inputs.find_input(Path(input), _channels(batch.card), separate_cases)
    around_both = set.intersection(*({Path(path).resolve(), *Path(path).resolve().parents} for path in (input, output)))
    # In a DICOM dataset, a contour anywhere in the tree would be read as a label.
    if found.cases[0].series and any((folder / "dataset.json").exists() for folder in around_both):
        raise InputError(f"{output} lies in a dataset, which autoseg never writes to. Choose another folder.")
    return batch.predict(found)


def _channels(card: ModelCard) -> list[Channel]:
    """Where a name gives no modality, the training scans' values do."""
    rules = zip(card.channels, card.plan.normalisation, card.experience.hounsfield, strict=True)
    return [
        Channel.named(name, "CT" if seen_ct else "PT" if rule.scheme == "fixed" and rule.compress else "MR")
        for name, rule, seen_ct in rules
    ]


class Batch:
    """One run of a model into an output folder. Each Slurm job gets a copy, and loads the networks itself."""

    def __init__(self, model: Path, output: Path, wanted: Wanted, device: str, slurm: Slurm | None = None) -> None:
        self._folder, self._output, self._wanted, self._device = model, output, wanted, device
        self._runner = choose_runner(slurm, output, device)
        self.card = read_card(model) if slurm else self._model.card
        self._results: dict[str, CaseResult] = {}
        self._refusals: list[str] = []

    @cached_property
    def _model(self) -> Segmenter:
        return Segmenter(self._folder, choose_device(self._device))

    def predict(self, found: Found) -> list[CaseResult]:
        cases, model_text = found.cases, self.card.model_dump_json(exclude_defaults=True)
        outputs = {case.id: _outputs(case, self.card, model_text, self._output, self._wanted) for case in cases}
        table = ContourTable(self._output, outputs, cases)
        with self._runner.after_earlier_jobs():
            write_sources(self._output, cases, found.left_out)
            kept = table.begin()
            waiting = {case.id: (case, table.outputs[case.id]) for case in cases if case.id not in kept}
            failures = self._runner.run(Work("case", waiting, self._contour, worth_a_job=CASES_WORTH_A_JOB))
        results = list((table.results() | self._results).values())
        if self._refusals and not any(result.path for result in results):
            raise InputError(*self._refusals)
        _report([result for result in results if result.flags != [UNFINISHED]], len(kept), found, self._output)
        raise_failures(failures)
        return results

    def _contour(self, share: list[tuple[Case, Outputs]]) -> None:
        if self._model.card != self.card:
            raise InputError(f"{self._folder} was trained further while this job waited. Run the command again.")

        def attempt(entry: tuple[Case, Outputs]) -> CaseResult:
            (case, outputs), started = entry, time.monotonic()
            try:
                result = _predict_case(self._model, case, outputs, self._wanted, progress)
            except OSError:  # A full disk would fail every case alike.
                raise
            except Exception as error:
                if isinstance(error, InputError):
                    self._refusals.extend(error.faults)
                cause = str(error) if isinstance(error, InputError | RunError) else repr(error)
                cause = "no memory" if is_out_of_memory(error) else " ".join(cause.splitlines())
                result = CaseResult(case.id, None, [f"failed: {case.without_paths(cause)}"])
                progress.advance()
            recorder.record(result, outputs, time.monotonic() - started)
            return result

        workers, threads = self._model.device.lanes(min(len(share), case_workers()))
        with Recorder(self._output) as recorder, Progress("Predicting", len(share)) as progress, torch_threads(threads):
            self._results |= {result.case: result for result in parallel_map(attempt, share, workers)}


def _outputs(case: Case, card: ModelCard, model_text: str, folder: Path, wanted: Wanted) -> Outputs:
    format = inputs.format_of(case, wanted.format)
    names = (re.sub(r"[^\w-]+", "_", f"{number}_{name}") for number, name in enumerate(card.labels.names, 1))
    ending = inputs.image_ending(case, format)
    probabilities = tuple(folder / "probabilities" / f"{case.id}_{name}{ending}" for name in names)
    preview = folder / "previews" / f"{case.id}.png"
    recipe = (model_text, file_stamp(case), case.flags, format in inputs.DICOM_FORMATS and format)
    return Outputs(
        contour=folder / f"{case.id}{inputs.contour_ending(case, format)}",
        probabilities=probabilities,
        preview=preview,
        wanted=(*probabilities * wanted.probabilities, *[preview] * wanted.preview),
        made_from=digest(recipe),
    )


def _predict_case(model: Segmenter, case: Case, outputs: Outputs, wanted: Wanted, progress: Progress) -> CaseResult:
    labels = model.card.labels
    _require_same_unit(case, model.card)
    scan = read_scan(case, len(model.card.channels))
    prediction = model.predict(scan.channels, scan.grid, progress.advance)
    flags = [*scan.flags, *prediction.flags]
    format = inputs.format_of(case, wanted.format)
    if not outputs.standing_checksum:
        inputs.write_contour(outputs.contour, format, prediction.mask, case, scan, labels, flags)
    measures = {"expected_dice": _rounded(prediction.expected_dice)}
    for index, label in enumerate(labels.labels):
        measures[f"{label.name}_ml"] = round(prediction.volumes_ml[index], 4)
        measures[f"{label.name}_lesions"] = prediction.lesion_counts[index]
        if len(labels.labels) > 1:
            measures[f"{label.name}_expected_dice"] = _rounded(prediction.label_expected_dice[index])
        if wanted.probabilities:
            scan.write(outputs.probabilities[index], prediction.probabilities(index))
    if wanted.preview:
        expected = "" if prediction.expected_dice is None else f", expected Dice {prediction.expected_dice:.2f}"
        write_preview(outputs.preview, case.id + expected, scan, prediction.mask, labels, flags)
    return CaseResult(case.id, outputs.contour, flags, measures)


def _rounded(dice: float | None) -> float | None:
    return None if dice is None else round(dice, 3)


def _require_same_unit(case: Case, card: ModelCard) -> None:
    for series, unit, rule, (_, brightest) in zip(
        case.series, case.units, card.plan.normalisation, card.experience.brightest, strict=False
    ):
        if series.modality == "PT" and unit == SUV and rule.scheme == "fixed" and brightest > BRIGHTEST_SUV:
            raise InputError(
                f"{series.folder}: {series} is read as SUV, but the model's scans reached {brightest:.3g}, so they "
                "were in another unit. Train on SUV or, if they were in Bq/ml, end the channel's name in model.json "
                "with [BQML]."
            )


def _report(results: Sequence[CaseResult], kept: int, found: Found, output: Path) -> None:
    for series, reason in found.left_out.items():
        log.info(f"Not contoured: {series}: {reason}.")
    for warning in found.warnings:
        log.warning(warning)
    done = f"Contoured {sum(bool(result.path) for result in results)} of {len(found.cases)} case(s) into {output}"
    log.info(done + f"; {kept} were up to date" * bool(kept) + ".")
    if found.cases[0].series:
        log.info(f"{output / FILE_NAME} gives each case's folder.")
    flagged = [result for result in results if result.flags]
    for result in flagged:
        log.warning(f"{result.case}: {'; '.join(result.flags)}")
    if len(flagged) > 1:
        log.warning(f"{len(flagged)} cases need a second look: {first_few([result.case for result in flagged])}.")
