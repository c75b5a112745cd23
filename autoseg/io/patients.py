"""Which cases are scans of one patient, as far as their ids tell."""

import re
from collections import defaultdict
from collections.abc import Iterable

_OCCASIONS = "frame|ses|session|visit|phase|time[-_ ]?point|tp|time|run|echo|fraction|fx|day|week|wk|month|fu|t|v"
_SERIALS = "scan|study|series|exam|acq|acquisition"
"""These words may count one patient's scans, or a whole cohort's."""
_STAGES = "(?:pre|mid|post)(?:[-_]?(?:rt|op|tx|treatment|contrast))?|baseline|follow[-_ ]?up|ed|es|arterial|venous"
_SUFFIX = re.compile(
    rf"""(?P<patient>.+?) (?:[-_. ]+|(?<=\d)) (?P<suffix>
        (?:{_OCCASIONS}|(?P<serial>{_SERIALS})) [-_. ]?\d.*
      | (?:ses|session|visit|phase|scan) [-_. ][a-z].*
      | (?:{_STAGES})\d?
    )""",
    re.IGNORECASE | re.VERBOSE,
)
_NAMES_PATIENT = re.compile(r"(?<![a-z])(?:(?:patient|pat|pt|p|subject|subj|sub|case)[-_. ]?\d|sub-)", re.IGNORECASE)
_NAMES_COHORT = re.compile(
    r"(?:site|cent(?:er|re)|hospital|clinic|cohort|batch|dataset|scanner|vendor)[-_. ]?(?:\d*|[a-z])$", re.IGNORECASE
)
_MAX_SCANS_PER_PATIENT = 12


def guess_patients(ids: Iterable[str]) -> dict[str, str]:
    """The patient of each id: the id without its worded suffix, unless what is left names a whole cohort."""
    patients = {case_id: case_id for case_id in ids}
    groups: dict[str, list[re.Match[str]]] = defaultdict(list)
    for case_id in patients:
        if match := _SUFFIX.fullmatch(case_id):
            groups[match["patient"]].append(match)
    patient_count = len(patients) - sum(len(matches) - 1 for matches in groups.values())
    for name, matches in groups.items():
        if _is_patient(name, matches, patient_count):
            patients.update({match.string: name for match in matches})
    return patients


def _is_patient(name: str, matches: list[re.Match[str]], patient_count: int) -> bool:
    if _NAMES_COHORT.search(name):
        return False
    if _NAMES_PATIENT.search(name):
        return True
    numbered = bool(re.search(r"\d", name))
    if numbered and not any(match["serial"] for match in matches):
        return True
    # As in lung_scan_001 or lung_week2_17, the only number that can stand for the patient is in the suffix.
    if not numbered and any(re.search(r"\d{3}|\d\D+\d", match["suffix"]) for match in matches):
        return False
    return patient_count > 2 and len(matches) <= _MAX_SCANS_PER_PATIENT
