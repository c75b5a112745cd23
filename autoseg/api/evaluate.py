"""`autoseg evaluate`: scores any tool's masks."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from PIL.Image import Image

from autoseg.core.errors import InputError, first_few
from autoseg.core.geometry import Grid
from autoseg.core.text import readable
from autoseg.core.units import pixel_figures, pixel_name, units_of
from autoseg.data.cases import Case, Scan, read_scan
from autoseg.data.dataset import is_dataset
from autoseg.data.mask_pairing import Comparison, compare, folder_names
from autoseg.data.sources import FILE_NAME as SOURCES
from autoseg.evaluation.comparison import score_pairs
from autoseg.evaluation.ranking import Method, ScoredScan, paired_tests
from autoseg.evaluation.scores import Scores, by_channels, case_rows, channel_group, nnunet_name, summarise, summarised
from autoseg.evaluation.tolerance import TOLERANCE_MM, require_tolerance, tolerances_of
from autoseg.experiment.paths import require_existing, require_output_folder
from autoseg.io.dicom.files import holds_dicom
from autoseg.io.header import ImageHeader
from autoseg.io.names import SUV
from autoseg.report.markup import latex, markdown
from autoseg.report.pictures import draw_comparison
from autoseg.runtime import ownership
from autoseg.runtime.storage import digest, write_json, write_text
from autoseg.runtime.tables import read_csv, write_csv

log = logging.getLogger(__name__)

_WRITER = "autoseg evaluate"
_BASELINE = "baseline.csv"
_KNOWN_COLUMNS = ("case", "label", "dice", "flags")


@dataclass(frozen=True)
class Evaluation:
    cases: pd.DataFrame
    """cases.csv: a row for each case and label."""
    statistics: pd.DataFrame
    """Indexed by label and metric."""
    summary: dict[str, Any]
    """summary.json."""


def evaluate(
    references: Path | str,
    predictions: Path | str,
    output: Path | str | None = None,
    *,
    baseline: Path | str | None = None,
    tolerance: float = TOLERANCE_MM,
    label_tolerances: Mapping[str, float] | None = None,
    predicted_only: bool = False,
    automatic_references: bool = False,
) -> Evaluation:
    """Score files or folders of masks and, if there is an `output` folder, write the scores, tables and report there.

    A reference without a prediction gets the worst scores, unless `predicted_only` leaves it out. One that is
    autoseg's own uncorrected contour is left out, unless `automatic_references` asks for it. A `baseline` is a second
    set of predictions, which is scored on the same cases for a paired test.
    """
    references, sets = Path(references), {"predictions": Path(predictions)}
    if baseline is not None:
        sets["baseline"] = Path(baseline)
    for path in (references, *sets.values()):
        require_existing(path)
    for tolerance_mm in (tolerance, *(label_tolerances or {}).values()):
        require_tolerance(tolerance_mm)
    if output is not None:
        _require_free(Path(output), references, baseline is not None)
    masks = compare(references, sets["predictions"])
    names = folder_names(masks, sets["predictions"])
    masks = masks.renamed(names)
    paired = {"predictions": masks}
    if baseline is not None:
        paired["baseline"] = compare(references, sets["baseline"], masks.labels).renamed(names)
    tolerances = tolerances_of(masks.labels.names, tolerance, label_tolerances or {})
    for note in dict.fromkeys(note for each in paired.values() for note in each.notes):
        log.info(f"Note: {note.rstrip('.')}.")
    methods = _score(paired, sets, list(tolerances.values()), predicted_only, automatic_references)
    scores = _by_case(methods[0])
    for each in zip(*scores.values(), strict=True):
        if any(score.prediction_ml for score in each) and not any(score.reference_ml for score in each):
            log.warning(f"{each[0].label} is predicted, but no reference has it. Check that both use the same values.")

    lacking = {case: pair.reference.case.missing if pair.reference.case else () for case, pair in masks.pairs.items()}
    groups = {case: channel_group(masks.channels, missing) for case, missing in lacking.items()}
    summary = summarise(scores, masks.labels, masks.patients) | {
        **by_channels(scores, groups),
        "tolerance_mm": tolerance,
        "label_tolerances_mm": tolerances,
        "missing_predictions": _missing(masks) if predicted_only else list(methods[0].missing),
        "left_out": sorted(set(masks.pairs) - set(scores)),
    }
    if baseline is not None:
        summary["against_baseline"] = paired_tests(*methods)
    if output is not None:
        source = f"{_WRITER} {digest([str(references.resolve()), str(sets['predictions'].resolve())])}"
        _write(Path(output), source, masks, methods, summary)
    metrics = summarised(methods[0].scans[0].labels[0])
    if masks.in_pixels:
        metrics, summary = list(map(pixel_name, metrics)), pixel_figures(summary)
    cases = pd.DataFrame(_rows(methods[0], masks)).astype(dict.fromkeys(metrics, float))
    return Evaluation(cases, _statistics(summary, metrics), summary)


def _score(
    paired: Mapping[str, Comparison],
    places: Mapping[str, Path],
    tolerances_mm: Sequence[float],
    predicted_only: bool,
    automatic_references: bool,
) -> list[Method]:
    """Score each set of predictions on the same cases."""
    first = paired["predictions"]
    cases = sorted(first.pairs)
    for name, masks in paired.items():
        if predicted_only:
            cases = [case for case in cases if case in masks.pairs and masks.pairs[case].prediction]
        if not (cases and set(cases) <= masks.pairs.keys()):
            raise InputError(
                f"{places[name]} has other cases than {places['predictions']}. Give two sets for the same scans."
            )
    methods = []
    for name, masks in paired.items():
        scores = score_pairs(masks, cases, tolerances_mm, automatic_references, path_lengths=True)
        cases = list(scores)
        if missing := [case for case in _missing(masks) if predicted_only or case in scores]:
            outcome = "are left out" if predicted_only else "score the worst. To leave them out, pass --predicted-only"
            lack = f"have no {name.removesuffix('s')} ({first_few(missing)})"
            log.warning(f"{len(missing)} of {len(masks.pairs)} case(s) {lack}, and {outcome}.")
        scans = (ScoredScan(fold=0, case=case, patient=first.patients[case], labels=scores[case]) for case in cases)
        methods.append(Method(name, scans=tuple(scans), missing=() if predicted_only else tuple(missing)))
    return methods


def _missing(masks: Comparison) -> list[str]:
    return [case for case, pair in masks.pairs.items() if pair.prediction is None]


def _by_case(method: Method) -> Scores:
    return {scan.case: scan.labels for scan in method.scans}


def _rows(method: Method, masks: Comparison) -> list[dict[str, Any]]:
    rows = case_rows(_by_case(method))
    rows = [row | {"flags": "no prediction" if row["case"] in method.missing else ""} for row in rows]
    return list(map(pixel_figures, rows)) if masks.in_pixels else rows


def _write(folder: Path, source: str, masks: Comparison, methods: Sequence[Method], summary: dict[str, Any]) -> None:
    from autoseg.report.evaluation_report import EvaluationReport  # It brings in matplotlib.

    def draw(scored: ScoredScan) -> Image:
        reference, prediction, labels, grid = masks.read(scored.case)
        dice = [score.dice for score in scored.labels]
        return draw_comparison(*_images(masks, scored.case, grid), reference, prediction, labels, dice)

    files = {case: pair.reference.path for case, pair in masks.pairs.items() if pair.reference.source}
    if files and not ownership.last_written(folder / SOURCES):
        ownership.require_absent([folder / SOURCES], _WRITER)
    ownership.manage(folder)
    if files:
        places = [{"case": case, "folder": path.resolve().parent, "file": path.name} for case, path in files.items()]
        write_csv(folder / SOURCES, places, ["case"], source, private=True)
    for name, method in zip(("cases.csv", _BASELINE), methods, strict=False):
        write_csv(folder / name, _rows(method, masks), ("case", "label"), source)
    if len(methods) == 1 and ownership.last_written(folder / _BASELINE):
        ownership.discard(folder / _BASELINE, source=source)
    write_json(folder / "summary.json", pixel_figures(summary) if masks.in_pixels else summary, source)
    report = EvaluationReport(methods, summary, units_of(masks.in_pixels))
    for name, table in (("table.md", markdown(report.sheets)), ("table.tex", latex(report.sheets))):
        write_text(folder / name, table, source)
    with_images = any(pair.reference.case or pair.series for pair in masks.pairs.values())
    page = report.html(readable(folder.resolve().name), draw, with_images)
    write_text(folder / "report.html", page, source)


def _images(masks: Comparison, case_id: str, grid: Grid) -> tuple[Scan, Sequence[str]]:
    """Read a case's images with their names, if the references came with them and they lie on the masks' grid."""
    case, series, names = masks.pairs[case_id].reference.case, masks.pairs[case_id].series, masks.channels
    if series and not case:
        case, names = Case(case_id, (series.folder,), series=(series,), units=(SUV,)), (series.id.partition("_")[0],)
    with suppress(InputError):  # The scores do not depend on the pixels.
        if case and (scan := read_scan(case, len(names))).grid.matches(grid):
            return scan, names
    return Scan((), grid, ImageHeader(grid, ".png" if masks.in_pixels else ".nii.gz", in_pixels=masks.in_pixels)), ()


def _require_free(output: Path, references: Path, with_baseline: bool) -> None:
    require_output_folder(output)
    place = output.resolve()
    inside = place.is_relative_to(references.resolve()) and (references / "dataset.json").exists()
    if (inside and (holds_dicom(references) or is_dataset(references))) or any(
        (folder / "imagesTr").is_dir() for folder in (place, *place.parents)
    ):
        raise InputError(f"{output} lies in a dataset, which autoseg never writes to. Choose a folder outside it.")
    table, summary = output / "cases.csv", output / "summary.json"
    paths = [
        output / name for name in ("report.html", "table.md", "table.tex", *([_BASELINE] if with_baseline else []))
    ]
    earlier = [] if ownership.last_written(summary) else read_csv(table, _KNOWN_COLUMNS)  # Version 0.1 kept no records.
    if not (earlier and set(_KNOWN_COLUMNS) <= earlier[0].keys()):
        paths += [table, summary]
    lasts = {path: ownership.last_written(path) for path in paths}
    foreign = [path for path, last in lasts.items() if not (last and last.source.startswith(_WRITER))]
    ownership.require_absent(foreign, _WRITER)


def _statistics(summary: dict[str, Any], metrics: Sequence[str]) -> pd.DataFrame:
    rows = {}
    for label in summary["statistics"].values():
        for metric in metrics:
            found = dict(label[nnunet_name(metric)])
            found["low"], found["high"] = found.pop("interval") or (None, None)
            rows[label["name"], metric] = found
    return pd.DataFrame.from_dict(rows, orient="index", dtype=float).rename_axis(["label", "metric"])
