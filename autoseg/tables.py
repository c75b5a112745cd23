"""Tables that are safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from autoseg.storage import write_text

_FORMULA = re.compile(r"\s*[-+=@]|[\t\r]")
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?(e[-+]?\d+)?")


def write_csv(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Columns follow the order in which keys first appear. None and missing keys give empty cells."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_inert, columns))
    writer.writerows([_inert(row.get(column)) for column in columns] for row in rows)
    write_text(path, text.getvalue())


def read_csv(path: Path) -> list[dict[str, str]]:
    """The rows that `write_csv` was given, as text; none if there is no such file."""
    if not path.is_file():
        return []
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        rows = csv.DictReader(file, restval="")
        return [{_restored(column): _restored(cell) for column, cell in row.items() if column} for row in rows]


def _restored(cell: str) -> str:
    return cell[1:] if _inert(cell[1:]) == cell else cell


def _inert(cell: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(cell, str) and _FORMULA.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell
