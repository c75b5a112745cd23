"""Surface Dice's tolerance, apart from the metrics so that the command line can check it at once."""

import math
from collections.abc import Iterable, Mapping, Sequence

from autoseg.core.errors import InputError, first_few
from autoseg.io.names import find_name

TOLERANCE_MM = 2.0


def require_tolerance(tolerance_mm: float) -> None:
    if not 0 <= tolerance_mm < math.inf:
        raise InputError(f"--tolerance {tolerance_mm} is not a distance. Give 0 or more millimetres.")


def parse_tolerances(entries: Iterable[str]) -> tuple[float, dict[str, float]]:
    """Split entries such as 2 and GTV=1.5 into the tolerance for all labels, and those for named ones."""
    given: dict[str, float] = {}
    for entry in entries:
        name, _, text = (part.strip() for part in entry.rpartition("="))
        try:
            tolerance_mm = float(text.lower().removesuffix("mm"))
        except ValueError:
            raise InputError(f"--tolerance {entry} is not a distance. Give millimetres, as 2 or GTV=1.5.") from None
        if name and name in given:
            raise InputError(f"--tolerance names {name} twice. Keep one.")
        given[name] = tolerance_mm
    return given.pop("", TOLERANCE_MM), given


def tolerances_of(names: Sequence[str], others_mm: float, given: Mapping[str, float]) -> dict[str, float]:
    """Give each label's tolerance. The `given` names may be in another letter case or spelling."""
    found = {find_name(name, names) or name: mm for name, mm in given.items()}
    if unknown := [name for name in found if name not in names]:
        raise InputError(f"--tolerance names {first_few(unknown)}, but the labels are {', '.join(names)}.")
    if len(found) < len(given):
        raise InputError(f"--tolerance names a label twice, among {', '.join(given)}. Keep one.")
    return dict.fromkeys(names, others_mm) | found
