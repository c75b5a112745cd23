"""`autoseg_predict`: contours a batch of scans."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from autoseg.devices import choose_device, torch_threads
from autoseg.errors import InputError, is_out_of_memory
from autoseg.inference.model import Model
from autoseg.io.cases import Case, find_cases, read_scan
from autoseg.io.images import OUTPUT_ENDINGS, ending_of
from autoseg.pipeline.contour_table import ContourTable
from autoseg.pipeline.paths import model_folder, require_existing
from autoseg.progress import Progress
from autoseg.resources import case_workers, parallel_map

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CaseResult:
    case: str
    path: Path | None
    """None if the case failed; the flags then say why."""
    flags: list[str]
    measures: dict[str, float] = field(default_factory=dict)


def predict(
    model: Path | str,
    input: Path | str,
    output: Path | str,
    *,
    format: str = "same",
    save_probabilities: bool = False,
    separate_cases: bool | None = None,
    device: str = "auto",
) -> list[CaseResult]:
    """Contour an image file, or a folder of them. A case that fails does not stop the others."""
    if format not in ("same", "nifti"):
        raise InputError(f"--format {format} cannot be written. Choose same or nifti.")
    require_existing(Path(input))
    loaded = Model(model_folder(Path(model)), choose_device(device))
    cases = find_cases(Path(input), len(loaded.card.channels), separate_cases)
    return predict_cases(loaded, cases, Path(output), format == "nifti", save_probabilities)


def predict_cases(
    model: Model, cases: Sequence[Case], output: Path, as_nifti: bool = False, save_probabilities: bool = False
) -> list[CaseResult]:
    endings = {case.id: ".nii.gz" if as_nifti else OUTPUT_ENDINGS[str(ending_of(case.images[0]))] for case in cases}
    table = ContourTable(output, {case: case + ending for case, ending in endings.items()}, cases)
    refusals: list[str] = []

    def attempt(case: Case) -> CaseResult:
        try:
            result = _predict_case(model, case, output, endings[case.id], save_probabilities, progress)
        except InputError as error:
            refusals.append(str(error))
            result = CaseResult(case.id, None, [f"failed: {error}"])
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            result = CaseResult(case.id, None, ["failed: no memory"])
        if result.path is None:
            progress.advance()
        table.record(case.id, result.measures, result.flags)
        return result

    workers, threads = model.device.lanes(min(len(cases), case_workers()))
    with table, Progress("Predicting", len(cases)) as progress, torch_threads(threads):
        results = list(parallel_map(attempt, cases, workers))
    if len(refusals) == len(cases):
        raise InputError(*refusals)
    log.info(f"Contoured {sum(bool(result.path) for result in results)} of {len(results)} case(s) into {output}.")
    for result in results:
        if result.flags:
            log.warning(f"{result.case}: {'; '.join(result.flags)}")
    return results


def _predict_case(
    model: Model, case: Case, output: Path, ending: str, save_probabilities: bool, progress: Progress
) -> CaseResult:
    scan = read_scan(case, len(model.card.channels))
    prediction = model.predict(scan.channels, scan.grid, progress.advance)
    scan.write(output / f"{case.id}{ending}", prediction.mask)
    measures: dict[str, float] = {}
    for index, label in enumerate(model.card.labels.labels):
        measures[f"{label.name}_ml"] = round(prediction.volumes_ml[index], 4)
        measures[f"{label.name}_lesions"] = prediction.lesion_counts[index]
        if save_probabilities:
            name = re.sub(r"[^\w-]+", "_", f"{index + 1}_{label.name}")
            scan.write(output / "probabilities" / f"{case.id}_{name}{ending}", prediction.probabilities(index))
    return CaseResult(case.id, output / f"{case.id}{ending}", prediction.flags, measures)
