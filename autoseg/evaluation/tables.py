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


def _inert(cell: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(cell, str) and _FORMULA.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell
