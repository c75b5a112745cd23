"""`autoseg_predict`: contours a batch of scans."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from autoseg.core.errors import InputError, RunError, first_few, is_out_of_memory
from autoseg.core.labels import LabelSet
from autoseg.core.text import readable
from autoseg.core.units import pixel_figures
from autoseg.data import inputs
from autoseg.data.cases import Case, Found, Scan, read_scan
from autoseg.data.sources import FILE_NAME, named_by_folder
from autoseg.experiment.contour_table import FAILED, UNFINISHED, CaseResult, Recorder, shown_checksum
from autoseg.experiment.output_folder import OutputFolder, Outputs, scan_digest
from autoseg.experiment.paths import model_folder, require_existing
from autoseg.experiment.provenance import file_stamp
from autoseg.inference.model_folder import ModelCard, Prediction, Segmenter, read_card
from autoseg.io.names import SUV, Channel
from autoseg.io.viewers import colour_tables
from autoseg.quality.scan_flags import reading_flags
from autoseg.runtime import ownership
from autoseg.runtime.devices import choose_device, torch_threads
from autoseg.runtime.jobs.request import Slurm
from autoseg.runtime.jobs.slurm import choose_runner
from autoseg.runtime.jobs.work import Work, raise_failures
from autoseg.runtime.progress import Progress
from autoseg.runtime.resources import case_workers, parallel_map
from autoseg.runtime.storage import atomic_path, digest, fitting_name

log = logging.getLogger(__name__)

CASES_WORTH_A_JOB = 25
BRIGHTEST_SUV = 200
"""A value above the 99.5th percentile of any scan in SUV, and below that of any in Bq/ml."""


@dataclass(frozen=True)
class Wanted:
    format: str = "same"
    probabilities: bool = False
    preview: bool = False

    def __post_init__(self) -> None:
        if self.format not in inputs.FORMATS:
            raise InputError(f"--format {self.format} cannot be written. Choose one of {', '.join(inputs.FORMATS)}.")


def predict(
    model: Path | str,
    input: Path | str,
    output: Path | str,
    *,
    format: str = "same",
    save_probabilities: bool = False,
    preview: bool = False,
    separate_cases: bool | None = None,
    folder_names: bool = False,
    device: str = "auto",
    slurm: Slurm | None = None,
) -> list[CaseResult]:
    """Contour an image file, a folder of them, or DICOM.

    A case that fails does not stop the others, and one whose outputs are up to date is not done again.
    With `folder_names`, DICOM cases are named after their folders, whose names may identify the patients.
    """
    require_existing(Path(input))
    batch = Batch(model_folder(Path(model)), Path(output), Wanted(format, save_probabilities, preview), device, slurm)
    return batch.predict(batch.find(Path(input), separate_cases, folder_names))


def model_channels(card: ModelCard) -> list[Channel]:
    """Give the model's channels. Where a name gives no modality, the training scans' values do."""
    channels: list[Channel] = []
    for name, rule, seen_ct in zip(card.channels, card.plan.normalisation, card.experience.hounsfield, strict=True):
        channel = Channel.named(name, "CT" if seen_ct else "PT" if rule.scheme == "fixed" and rule.compress else "MR")
        if channel.modality == "CT" and rule.scheme == "fixed" and not seen_ct:  # As nnU-Net's users name SUV and ADC.
            channel = replace(channel, modality=None if rule.centre else "PT")
        channels.append(replace(channel, optional=len(channels) in card.plan.optional_channels))
    return channels


class Batch:
    """One run of a model into an output folder. Each Slurm job gets a copy, and loads the networks itself."""

    def __init__(self, model: Path, output: Path, wanted: Wanted, device: str, slurm: Slurm | None = None) -> None:
        self._folder, self._output, self._wanted, self._device = model, output, wanted, device
        self._runner = choose_runner(slurm, output, device)
        self.card = read_card(model) if slurm else self.model.card
        self._failed: dict[str, CaseResult] = {}
        self._refusals: list[str] = []

    @cached_property
    def model(self) -> Segmenter:
        return Segmenter(self._folder, choose_device(self._device))

    def find(self, input: Path, separate_cases: bool | None, folder_names: bool) -> Found:
        found = inputs.find_input(input, model_channels(self.card), separate_cases, self.card.labels)
        if folder_names:
            found = replace(found, cases=named_by_folder(found.cases, input))
        around_both = set.intersection(*({path.resolve(), *path.resolve().parents} for path in (input, self._output)))
        # In a DICOM dataset, a contour anywhere in the tree would be read as a label.
        if found.cases[0].series and any((folder / "dataset.json").exists() for folder in around_both):
            raise InputError(f"{self._output} lies in a dataset, which autoseg never writes to. Choose another folder.")
        return found

    def predict(self, found: Found) -> list[CaseResult]:
        cases, model_text = found.cases, self.card.model_dump_json(exclude_defaults=True)
        trained_ns = (self._folder / "model.json").stat().st_mtime_ns
        outputs = {
            case.id: _outputs(case, self.card, model_text, trained_ns, self._output, self._wanted) for case in cases
        }
        folder = OutputFolder(self._output, outputs, found, _measure_names(self.card.labels))
        label_maps = inputs.format_of(cases[0], self._wanted.format) in inputs.LABEL_MAP_FORMATS
        legends = colour_tables(self.card.labels) if label_maps else {}
        if label_maps and self.card.labels.overlap_freely:
            log.info("Where labels overlap, a label map holds codes. For a viewer, use --format slicer or masks.")
        with self._runner.after_earlier_jobs(), folder.claim(legends) as waiting:
            items = {own.case.id: own for own in waiting}
            failures = self._runner.run(Work("case", items, self._contour, worth_a_job=CASES_WORTH_A_JOB))
            results = list((folder.finish() | self._failed).values())
        if self._refusals and not any(result.path for result in results):
            raise InputError(*self._refusals)
        finished = [result for result in results if result.flags != [UNFINISHED]]
        _report(finished, len(cases) - len(waiting), found, self._output)
        raise_failures(failures)
        return results

    def _contour(self, share: list[Outputs]) -> None:
        if self.model.card != self.card:
            raise InputError(f"{self._folder} was trained further while this job waited. Run the command again.")

        def attempt(outputs: Outputs) -> None:
            case = outputs.case
            try:
                result = _predict_case(self.model, case, outputs, self._wanted, progress)
            except OSError:  # A full disk would fail every case alike.
                raise
            except Exception as error:
                if isinstance(error, InputError):
                    self._refusals.extend(error.faults)
                result = self._failed[case.id] = CaseResult(case.id, None, [FAILED + failure_cause(error, case)])
                progress.advance()
            recorder.record(result, outputs.contour)

        workers, threads = self.model.device.lanes(min(len(share), case_workers()))
        with Recorder(self._output) as recorder, Progress("Predicting", len(share)) as progress, torch_threads(threads):
            list(parallel_map(attempt, share, workers))


def failure_cause(error: Exception, case: Case) -> str:
    """A line for cases.csv. An unforeseen error may quote a DICOM header or path, so its text is only shown."""
    if is_out_of_memory(error):
        return "no memory"
    if isinstance(error, InputError | RunError):
        return readable(" ".join(case.without_paths(str(error)).splitlines()))
    if case.series:
        log.warning(f"{case.id}: {case.without_paths(repr(error))}")
        return type(error).__name__
    return repr(error)


def contour_path(folder: Path, case: Case, format: str) -> Path:
    return folder / fitting_name(case.id, inputs.contour_extension(case, inputs.format_of(case, format)))


def _outputs(case: Case, card: ModelCard, model_text: str, trained_ns: int, folder: Path, wanted: Wanted) -> Outputs:
    format = inputs.format_of(case, wanted.format)
    names = (re.sub(r"[^\w-]+", "_", f"{number}_{name}") for number, name in enumerate(card.labels.names, 1))
    extension = inputs.probability_extension(case, format)
    contour = contour_path(folder, case, wanted.format)
    probabilities = tuple(folder / "probabilities" / fitting_name(case.id, f"_{name}{extension}") for name in names)
    preview = folder / "previews" / fitting_name(case.id, ".png")
    files = [contour]
    if wanted.probabilities:
        files += probabilities
    if wanted.preview:
        files.append(preview)
    dicom_format = format in inputs.DICOM_FORMATS and format
    return Outputs(
        case=case,
        contour=contour,
        probabilities=probabilities,
        preview=preview,
        wanted=tuple(files),
        settings=digest((model_text, case.flags, dicom_format)),
        made_from=digest((model_text, file_stamp(case), case.flags, dicom_format)),
        channel_count=len(card.channels),
        trained_ns=trained_ns,
    )


def _predict_case(model: Segmenter, case: Case, outputs: Outputs, wanted: Wanted, progress: Progress) -> CaseResult:
    """Predict a case and write its missing files. The contour comes last, and its record holds its row."""
    labels = model.card.labels
    require_same_unit(case, model.card)
    source, note = outputs.source, outputs.note()
    scan = read_scan(case, len(model.card.channels))
    prediction = model.predict(scan.channels, scan.grid, progress.advance)
    flags = flags_of(scan, prediction, model.card)
    measures, checks_off = measures_of(prediction, labels), prediction.checks_off
    if scan.header.in_pixels:
        measures = pixel_figures(measures)
    if outputs.contour in outputs.missing:
        outputs.settle_contour(scan, prediction.mask)
    for index, path in enumerate(outputs.probabilities):
        if path in outputs.missing:
            with atomic_path(path, source=source, note=note) as partial:
                scan.write(partial, prediction.probabilities(index))
    if outputs.preview in outputs.missing:
        from autoseg.report.pictures import draw_preview  # It brings in scipy, which takes a third of a second.

        expected = "" if prediction.expected_dice is None else f", expected Dice {prediction.expected_dice:.2f}"
        if outputs.contour not in outputs.missing and not ownership.is_own(outputs.contour):
            expected += ", as it was before its correction"
        names, doubt = model.card.channels, prediction.uncertain()
        with atomic_path(outputs.preview, source=source, note=note) as partial:
            draw_preview(case.id + expected, scan, names, prediction.mask, labels, flags, doubt).save(partial)
    if outputs.contour in outputs.missing:
        row = note | {"flags": flags, "measures": measures, "checks_off": checks_off}
        row["voxels"] = "" if case.series else scan_digest(scan)
        with atomic_path(outputs.contour, source=source, note=row) as partial:
            format = inputs.format_of(case, wanted.format)
            inputs.write_contour(partial, format, prediction.mask, case, scan, labels, flags)
            row["checksum"] = shown_checksum(partial)
            ownership.require_own([outputs.contour])
    return CaseResult(case.id, outputs.contour, flags, measures, checks_off=checks_off)


def flags_of(scan: Scan, prediction: Prediction, card: ModelCard) -> list[str]:
    flags = list(map(readable, (*reading_flags(scan, card.experience), *prediction.flags)))
    if scan.header.in_pixels != card.plan.in_pixels:
        lacking = "the scan has" if scan.header.in_pixels else "the model's scans had"
        return [*flags, f"{lacking} no spacing, so the scale of the two may differ"]
    return flags


def _measure_names(labels: LabelSet) -> list[str]:
    kinds = ("ml", "lesions", "expected_dice") if len(labels.labels) > 1 else ("ml", "lesions")
    return ["expected_dice", *(f"{name}_{kind}" for name in labels.names for kind in kinds)]


def measures_of(prediction: Prediction, labels: LabelSet) -> dict[str, float | None]:
    found = {"expected_dice": _rounded(prediction.expected_dice)}
    for index, name in enumerate(labels.names):
        found[f"{name}_ml"] = round(prediction.volumes_ml[index], 4)
        found[f"{name}_lesions"] = prediction.lesion_counts[index]
        found[f"{name}_expected_dice"] = _rounded(prediction.label_expected_dice[index])
    return {name: found[name] for name in _measure_names(labels)}


def _rounded(dice: float | None) -> float | None:
    return None if dice is None else round(dice, 3)


def require_same_unit(case: Case, card: ModelCard) -> None:
    for (index, series), unit in zip(case.series_by_channel.items(), case.units, strict=False):
        rule, (_, brightest) = card.plan.normalisation[index], card.experience.brightest[index]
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
    log.info(f"{done}; {kept} were up to date." if kept else f"{done}.")
    if corrected := [result.case for result in results if result.corrected]:
        log.info(f"{len(corrected)} contour(s) have been corrected, and stay as they are: {first_few(corrected)}.")
    if found.cases[0].series:
        log.info(f"{output / FILE_NAME} gives each case's folder.")
    flagged = [result for result in results if result.flags and not result.corrected]
    for result in flagged:
        log.warning(f"{result.case}: {'; '.join(result.flags)}")
    if len(flagged) > 1:
        log.warning(f"{len(flagged)} cases need a second look: {first_few([result.case for result in flagged])}.")
