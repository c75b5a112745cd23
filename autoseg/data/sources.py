"""sources.csv, which says where each DICOM case came from, since its id does not."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from autoseg.core.text import unescaped
from autoseg.data.cases import Case
from autoseg.io.archives import archive_of, is_zip
from autoseg.io.dicom.series import Series
from autoseg.io.folders import normal_id
from autoseg.runtime import ownership
from autoseg.runtime.tables import read_csv, write_csv

FILE_NAME = "sources.csv"
_COLUMNS = ("case", "folder", "series", "left_out")


def named_by_folder(cases: Sequence[Case], root: Path) -> list[Case]:
    """Name each DICOM case after its folder in `root`, and add deeper folders, then its own id, until it is unique."""
    top = Path(os.path.abspath(root if root.is_dir() else root.parent))  # noqa: PTH100 (a link keeps its own name)
    choices = {}
    for case in cases:
        if case.series:
            below = Path(os.path.relpath(os.path.commonpath([each.folder for each in case.series]), top)).parts
            choices[case.id] = [normal_id(name).removesuffix(".zip") for name in (*(below or [top.name]), case.id)]
    depths = dict.fromkeys(choices, 1)
    while True:
        names = {case: "_".join(parts[: depths[case]]) for case, parts in choices.items()}
        counts = Counter(name.casefold() for name in names.values())
        shared = [case for case in names if counts[names[case].casefold()] > 1 and depths[case] < len(choices[case])]
        if not shared:
            return sorted((replace(case, id=names.get(case.id, case.id)) for case in cases), key=lambda case: case.id)
        depths |= {case: depths[case] + 1 for case in shared}


def require_own_sources(folder: Path, cases: Sequence[Case]) -> None:
    path = folder / FILE_NAME
    if any(case.series for case in cases) and not ownership.last_written(path) and not _read(folder):
        ownership.require_own([path])


def write_sources(folder: Path, cases: Sequence[Case], left_out: Mapping[Series, str] | None = None) -> None:
    """Write a row for each series. The rows of earlier runs' other cases stay, as their contours do."""
    found = [(case.id, series, "") for case in cases for series in case.series]
    found += [("", series, reason) for series, reason in (left_out or {}).items()]
    if not found:
        return
    # A case's name may pass to another series, and the old row would then lead its corrected draft astray.
    names, ids = {case.id for case in cases}, {series.id for _, series, _ in found}
    rows = [row for row in _read(folder) if (row["case"] not in names if row["case"] else row["series"] not in ids)]
    rows += [dict(zip(_COLUMNS, (c, str(s.folder.resolve()), s.id, why), strict=True)) for c, s, why in found]
    rows.sort(key=lambda row: (not row["case"], row["case"]))
    write_csv(folder / FILE_NAME, rows, key=("case", "series"), private=True)


def source_folders(folder: Path) -> list[Path]:
    """List the folders, if they still exist, of the series that the outputs in `folder` were made from."""
    listed = {Path(unescaped(row["folder"])) for row in _read(folder) if row["case"] and row["folder"]}
    return sorted(path for path in listed if path.is_dir() or is_zip(path) or archive_of(path))


def series_ids(folder: Path) -> dict[str, str]:
    """Give the id of each case's first series, which is not the case's own if that was named after its folder."""
    return {row["case"]: row["series"] for row in reversed(_read(folder))}


def _read(folder: Path) -> list[dict[str, str]]:
    rows = read_csv(folder / FILE_NAME, _COLUMNS)
    return [{name: row.get(name, "") for name in _COLUMNS} for row in rows if row.keys() >= set(_COLUMNS[:3])]
