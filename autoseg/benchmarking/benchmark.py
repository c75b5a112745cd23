"""`autoseg benchmark`: every recipe on every dataset, and the tables and figures that compare them."""

import logging
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from autoseg.api.check import take_fingerprint
from autoseg.benchmarking.cells import Cell, run_cell
from autoseg.benchmarking.figures import write_figures
from autoseg.benchmarking.other_tools import score_tool
from autoseg.benchmarking.protocols import make_design
from autoseg.benchmarking.request import K_FOLD, Request
from autoseg.benchmarking.results import Comparison, Row
from autoseg.benchmarking.tables import write_tables
from autoseg.core.errors import InputError, RunError, is_out_of_memory
from autoseg.data.dataset import open_dataset, read_description
from autoseg.data.patients import with_unlisted
from autoseg.evaluation.tolerance import TOLERANCE_MM
from autoseg.experiment.provenance import file_digest
from autoseg.experiment.unlabelled import waiting_drafts
from autoseg.planning.folds import group_patients
from autoseg.runtime import ownership
from autoseg.runtime.devices import choose_device
from autoseg.runtime.jobs.request import Slurm
from autoseg.runtime.jobs.slurm import choose_runner
from autoseg.runtime.jobs.work import Work, raise_failures
from autoseg.runtime.locks import in_turn
from autoseg.runtime.resources import parallel_map
from autoseg.runtime.storage import digest, remove_partials, write_json, write_text

log = logging.getLogger(__name__)

ERROR = "error.txt"
"""A failed cell's cause in one line, and then the details."""


@dataclass(frozen=True)
class Benchmark:
    table: pd.DataFrame
    """table.csv."""
    scores: pd.DataFrame
    """scores.csv."""
    failures: dict[tuple[str, str], str]
    """Why a cell failed, by its dataset and method."""


def benchmark(
    datasets: Path | str | Sequence[Path | str],
    recipes: Path | str | Sequence[Path | str],
    output: Path | str,
    *,
    predictions: Mapping[str, Path | str] | None = None,
    protocol: str = K_FOLD,
    ratio: str | None = None,
    rounds: int | None = None,
    tolerance: float = TOLERANCE_MM,
    device: str = "auto",
    overwrite: bool = False,
    slurm: Slurm | None = None,
    **options: Any,
) -> Benchmark:
    """Train and score what is not done yet. A cell that fails does not stop the others.

    `predictions` gives other tools' folders by the names of their rows. The options are `autoseg_plan`'s flags.
    """
    request = Request.of(datasets, recipes, output, predictions, protocol, ratio, rounds, tolerance, **options)
    runner = choose_runner(slurm, request.output, device)
    if not slurm:
        choose_device(device)
    comparisons = [_prepare(name, request) for name in request.datasets]
    cells = {(each.name, cell.method): cell for each in comparisons for cell in _cells(each, request, device)}
    state = _State(request, comparisons, cells)
    with runner.after_earlier_jobs():
        _take_folder(request)
        # Here, and not in a cell's job, which would start afresh each time that it was requeued.
        for cell in cells.values() if overwrite else ():
            cell.clear()
        _refuse_other_settings(list(cells.values()))
        for comparison in comparisons:
            write_json(
                _splits_path(request, comparison.name), [split.model_dump() for split in comparison.design.splits]
            )
        for cell in cells.values():
            ownership.manage(cell.folder)
            ownership.discard(cell.records / ERROR)
        # A cell that killed the last run may kill this one, so the others come first.
        order = sorted(cells.items(), key=lambda entry: entry[1].was_killed)
        waiting = {f"{cell.method} on {name}": cell for (name, _), cell in order if not (slurm and cell.result)}
        lost = runner.run(Work("cell", waiting, partial(_run_cells, state), state.finish))
    for failure in lost:
        for cell in map(waiting.__getitem__, failure.items):
            if not cell.result and not _fault(cell):
                write_text(cell.records / ERROR, failure.cause)
    table, scores = state.write_tables()
    raise_failures([failure for failure in lost if not failure.items])
    failures = {key: f"failed: {fault}" for key, cell in cells.items() if (fault := _fault(cell))}
    return Benchmark(pd.DataFrame(table), pd.DataFrame(scores), failures)


@dataclass(frozen=True)
class _State:
    """A running benchmark, whose results are read from the cells' folders, since other processes may write them."""

    request: Request
    comparisons: Sequence[Comparison]
    """These hold only the other tools' rows."""
    cells: Mapping[tuple[str, str], Cell]

    def compared(self) -> list[Comparison]:
        def rows(dataset: str) -> list[Row]:
            return [row for method in self.request.recipes for row in _rows(self.cells[dataset, method])]

        return [replace(each, rows=(*rows(each.name), *each.rows)) for each in self.comparisons]

    def write_tables(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """Write the tables under a lock, since every cell's job does so."""
        with in_turn(self.request.output / ownership.RECORDS / "tables.lock", "writing the tables"):
            return write_tables(self.request.output, self.compared(), self.request.tolerance_mm)

    def finish(self) -> None:
        output, comparisons = self.request.output, self.compared()
        for folder in (output, output / "splits", *output.glob("figures/*/")):
            remove_partials(folder)
        self.write_tables()
        for comparison in comparisons:
            write_figures(output / "figures" / comparison.name, comparison)


def _take_folder(request: Request) -> None:
    """Refuse a folder whose tables are no benchmark's."""
    if not (request.output / "splits").is_dir():
        ownership.require_own(request.output / name for name in ("table.md", "table.tex", "table.csv", "scores.csv"))
    ownership.manage(request.output)


def _run_cells(state: _State, cells: list[Cell]) -> None:
    for number, cell in enumerate(cells, 1):
        state.write_tables()
        log.info(f"Cell {number} of {len(cells)}: {cell.method} on {cell.folder.parent.name}.")
        _attempt(cell)


def _prepare(name: str, request: Request) -> Comparison:
    """Read the data and other tools' predictions, so that their faults are refused before any training."""
    dataset = open_dataset(request.datasets[name])
    fingerprint = take_fingerprint(dataset)
    declared = dataset.patients
    if declared:  # Patients are drawn in the order of their declared names.
        declared = with_unlisted(read_description(dataset.root).patient_of_case() or {}, declared)
    patients = group_patients(fingerprint.cases, declared, dataset.recorded_patients)
    drafts = set() if request.options.splits else waiting_drafts(dataset, fingerprint)
    design = make_design(request.protocol, fingerprint, patients, request.options, drafts)
    log.info(f"{name}: {design.description}; {patients.reason}.")
    tools = [
        score_tool(tool, request.tool_folder(tool, name), dataset, design, request.tolerance_mm)
        for tool in request.tools
    ]
    return Comparison(name, dataset, design, tuple(tools))


def _cells(comparison: Comparison, request: Request, device: str) -> list[Cell]:
    dataset, design = comparison.dataset, comparison.design
    content = (
        dataset.channels,
        dataset.labels.model_dump(exclude_defaults=True),
        dataset.labels_on_image_grid,
        list(parallel_map(file_digest, dataset.cases)),
    )
    return [
        Cell(
            method=method,
            folder=request.output / "cells" / comparison.name / method,
            dataset=dataset.root,
            data_digest=digest(content),
            design=design,
            splits=_splits_path(request, comparison.name),
            options=options,
            tolerance_mm=request.tolerance_mm,
            device=device,
            is_dicom=any(case.series for case in dataset.cases),
        )
        for method, options in request.recipes.items()
    ]


def _splits_path(request: Request, dataset: str) -> Path:
    return request.output / "splits" / f"{dataset}.json"


def _refuse_other_settings(cells: Sequence[Cell]) -> None:
    faults = [
        f"{cell.folder} was trained with other settings: {', '.join(cell.changed_settings)} changed. Undo that, "
        "delete that folder, or pass --overwrite to train every cell afresh."
        for cell in cells
        if cell.checkpoints and cell.changed_settings
    ]
    if faults:
        raise InputError(*faults)


def _attempt(cell: Cell) -> None:
    path = cell.records / ERROR
    ownership.discard(path)
    try:
        run_cell(cell)
    except Exception as error:
        cause = str(error) if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {error}"
        cause = "Memory ran out." if is_out_of_memory(error) else cause.splitlines()[0]
        log.warning(f"{cell.method} failed: {cause} The details are in {path}.")
        details = traceback.format_exc()
        if cell.is_dicom and not is_out_of_memory(error):  # Its messages may quote paths and ROI names.
            cause = f"{type(error).__name__}. Its message was shown, and is not stored."
            details = "".join(traceback.format_tb(error.__traceback__))
        write_text(path, f"{cause}\n\n{details}")


def _fault(cell: Cell) -> str | None:
    try:
        return (cell.records / ERROR).read_text(encoding="utf-8").partition("\n")[0]
    except FileNotFoundError:
        return None


def _rows(cell: Cell) -> list[Row]:
    fault = _fault(cell)
    if not fault and (result := cell.result):
        return cell.rows(result)
    return [Row(cell.method, each, fault=f"failed: {fault}" if fault else "not finished") for each in (False, True)]
