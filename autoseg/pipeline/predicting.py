"""`autoseg_predict`: contours a batch of scans."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from autoseg.devices import choose_device, torch_threads
from autoseg.errors import InputError
from autoseg.evaluation.metrics import find_lesions
from autoseg.evaluation.tables import read_csv, write_csv
from autoseg.geometry import EMPTY_BOX, bounding_box
from autoseg.inference.model import Model
from autoseg.io.cases import Case, find_cases, read_scan
from autoseg.pipeline.paths import model_folder, require_existing, require_output_folder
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
    _refuse_overwriting(cases, output)
    refusals: list[str] = []

    def attempt(case: Case) -> CaseResult:
        try:
            return _predict_case(model, case, output, as_nifti, save_probabilities, progress)
        except InputError as error:
            progress.advance()
            refusals.extend(error.faults)
            return CaseResult(case.id, None, [f"failed: {' '.join(error.faults)}"])

    workers, threads = model.device.lanes(min(len(cases), case_workers()))
    with Progress("Predicting", len(cases)) as progress, torch_threads(threads):
        results = list(parallel_map(attempt, cases, workers))
    if not any(result.path for result in results):
        raise InputError(*refusals)
    rows = [
        {"case": r.case, "file": r.path and r.path.name, **r.measures, "flags": "; ".join(r.flags)} for r in results
    ]
    write_csv(output / "cases.csv", _with_earlier_rows(output, rows))
    log.info(f"Contoured {sum(bool(result.path) for result in results)} of {len(results)} case(s) into {output}.")
    for result in results:
        if result.flags:
            log.warning(f"{result.case}: {'; '.join(result.flags)}")
    return results


def _with_earlier_rows(output: Path, rows: list[dict]) -> list[dict]:
    """Contours of earlier runs stay in the folder, so their flags must stay in its table."""
    fresh = {row["case"] for row in rows}
    earlier = [
        row for row in read_csv(output / "cases.csv") if row["case"] not in fresh and (output / row["file"]).is_file()
    ]
    return sorted(earlier + rows, key=lambda row: row["case"])


def _refuse_overwriting(cases: Sequence[Case], output: Path) -> None:
    require_output_folder(output)
    if output.resolve() in {
        folder for c in cases for p in c.images for folder in (p.parent.resolve(), p.resolve().parent)
    }:
        raise InputError(f"{output} holds the input, which the contours could overwrite. Choose another output folder.")
    table = output / "cases.csv"
    rows = read_csv(table)
    if table.exists() and not (rows and {"case", "file", "flags"} <= set(rows[0])):
        raise InputError(f"{table} was not written by autoseg_predict, and would be replaced. Choose another folder.")
    if (output.resolve().parent / "imagesTr").is_dir() and output.resolve().name in (
        "imagesTr",
        "labelsTr",
        "imagesTs",
        "labelsTs",
    ):
        raise InputError(f"{output} belongs to a dataset, which autoseg never writes to. Choose another output folder.")


def _predict_case(
    model: Model, case: Case, output: Path, as_nifti: bool, save_probabilities: bool, progress: Progress
) -> CaseResult:
    scan = read_scan(case, len(model.card.channels))
    prediction = model.predict(scan.channels, scan.grid, progress.advance)
    ending = ".nii.gz" if as_nifti else scan.header.ending
    path = output / f"{case.id}{ending}"
    scan.write(path, prediction.mask)
    found = prediction.mask[bounding_box(prediction.mask) or EMPTY_BOX]
    measures: dict[str, float] = {}
    for index, label in enumerate(model.card.labels.labels):
        mask = label.mask(found)
        measures[f"{label.name}_ml"] = round(np.count_nonzero(mask) * scan.grid.voxel_ml, 4)
        measures[f"{label.name}_lesions"] = find_lesions(mask)[1]
        if save_probabilities:
            name = re.sub(r"[^\w-]+", "_", label.name)
            scan.write(
                output / "probabilities" / f"{case.id}_{index + 1}_{name}{ending}", prediction.probabilities(index)
            )
    return CaseResult(case.id, path, prediction.flags, measures)
