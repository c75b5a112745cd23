"""`autoseg check`: every fault of a dataset and everything that is corrected, in one pass. Planning runs it too."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np

from autoseg.core.errors import InputError, first_few
from autoseg.core.geometry import Orientation
from autoseg.core.text import readable
from autoseg.core.units import units_of
from autoseg.data.cases import Case, Scan, read_scan
from autoseg.data.dataset import Dataset, find_test_cases, read_case, survey_dataset
from autoseg.data.sources import write_sources
from autoseg.experiment.paths import require_output_folder
from autoseg.experiment.provenance import reading_key
from autoseg.io.faults import read_each
from autoseg.planning.case_facts import CaseFacts, measure_case, padding_notes
from autoseg.planning.channels import find_unit
from autoseg.planning.fingerprint import Fingerprint, outlining_channel, summarise
from autoseg.planning.folds import group_patients
from autoseg.planning.numbering import both_readings, numbering_doubt
from autoseg.planning.rules import choose_normalisation, times
from autoseg.report.pictures import draw_preview
from autoseg.runtime import ownership
from autoseg.runtime.journal import Journal
from autoseg.runtime.progress import Progress
from autoseg.runtime.storage import atomic_path, fitting_name

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckedCase:
    id: str
    facts: CaseFacts
    repairs: list[str]
    """What was corrected."""
    flags: tuple[str, ...]
    """What deserves a look, though the case is used."""


@dataclass(frozen=True)
class Check:
    dataset: Dataset
    cases: dict[str, CheckedCase]
    patients: dict[str, str]
    fingerprint: Fingerprint


def check(dataset: Path | str, *, preview: Path | str | None = None) -> Check:
    """Report what was understood, then refuse with every fault. `preview` is a folder for each case's picture."""
    root, pictures = Path(dataset), None if preview is None else Path(preview)
    if pictures:
        require_output_folder(pictures)
        if pictures.resolve().is_relative_to(root.resolve()):
            raise InputError(f"{pictures} lies in the dataset, which autoseg never writes to. Choose another with -o.")
    data, faults = survey_dataset(root)
    if data is None:
        raise InputError(*dict.fromkeys(faults))
    if pictures:
        ownership.manage(pictures)

    def draw(case: Case, scan: Scan, label_map: np.ndarray, place: str = "") -> None:
        if pictures:
            path = pictures / place / fitting_name(case.id, ".png")
            title = f"{place}/{case.id}" if place else case.id
            with atomic_path(path, source=str(root.resolve())) as file:
                draw_preview(title, scan, data.channels, label_map, data.labels, scan.flags).save(file)

    log.info(f"Layout: {data.layout}.")
    cases = _check_cases(data, faults, draw)
    tests = [case for found in read_each(find_test_cases, [data], faults) for case in found]
    read_each(lambda case: _check_test_case(data, case, partial(draw, place="test")), tests, faults)
    read_each(lambda case: read_scan(case, len(data.channels)).grid, data.unlabelled, faults)
    if pictures:
        write_sources(pictures, [*data.cases, *tests], data.left_out)
    declared = data.patients and {case: data.patients[case] for case in cases}
    patients = group_patients({case.id: case.facts for case in cases.values()}, declared, data.recorded_patients)
    for case in cases.values():
        log.info(_describe(case, patients.assumed[case.id], data))
    for series, reason in data.left_out.items():
        log.info(f"Left out: {series}: {reason}.")
    fingerprint = _summarise(data, cases, faults)
    people = len(set(patients.assumed.values()))
    log.info(f"Cases: {len(cases)} readable for training{f', and {len(tests)} for testing' if tests else ''}.")
    if data.unlabelled:
        log.info(f"Unlabelled: {len(data.unlabelled)} scan(s).")
    log.info(f"Patients: {people}; {patients.reason}.")
    if fingerprint:
        _log_channels_and_labels(data, fingerprint)
    if people == 1 and not faults:
        log.warning("All cases belong to one patient, so none can be held out, and planning will refuse.")
    if pictures and cases:
        log.info(f"Previews: {pictures}")
    if faults or fingerprint is None:
        raise InputError(*dict.fromkeys(faults))
    log.info("No faults.")
    return Check(data, cases, patients.assumed, fingerprint)


def take_fingerprint(dataset: Dataset, journal: Path | None = None) -> Fingerprint:
    """Read and measure every case, or refuse with every fault. A stopped reading resumes from the file `journal`."""
    faults: list[str] = []
    cases = _check_cases(dataset, faults, journal=journal)
    fingerprint = _summarise(dataset, cases, faults)
    if faults or fingerprint is None:
        raise InputError(*faults)
    if repaired := [case.id for case in cases.values() if case.repairs]:
        log.info(f"{len(repaired)} case(s) were corrected, such as {repaired[0]}: {cases[repaired[0]].repairs[0]}.")
    if dataset.left_out:
        log.info(f"{len(dataset.left_out)} series are in no case.")
    if repaired or dataset.left_out:
        log.info("`autoseg check` lists them.")
    return fingerprint


def _check_cases(
    dataset: Dataset,
    faults: list[str],
    also: Callable[[Case, Scan, np.ndarray], None] = lambda *case: None,
    journal: Path | None = None,
) -> dict[str, CheckedCase]:
    def measure(case: Case) -> CheckedCase:
        scan, label_map = read_case(dataset, case)
        also(case, scan, label_map)
        stored, automatic = Orientation.of(scan.header.grid), bool(scan.automatic_labels)
        facts = measure_case(
            scan.channels, label_map, scan.grid, dataset.labels, stored, automatic, dataset.optional_channels, case.id
        )
        facts = facts.model_copy(update={"assumptions": scan.header.assumptions})
        repairs = list(map(readable, scan.notes + padding_notes(scan.channels, dataset.channels)))
        return CheckedCase(case.id, facts, repairs, tuple(map(readable, scan.flags)))

    def recall(case: Case) -> CheckedCase:
        try:
            return measured.recall(reading_key(dataset, case), lambda: measure(case))
        finally:
            progress.advance()

    measured = Journal(journal, CheckedCase)
    for note in dataset.notes:
        log.info(f"Inferred: {note}.")
    with Progress("Reading", len(dataset.cases)) as progress:
        return {case.id: case for case in read_each(recall, dataset.cases, faults)}


def _check_test_case(dataset: Dataset, case: Case, draw: Callable[[Case, Scan, np.ndarray], None]) -> None:
    if case.label:
        draw(case, *read_case(dataset, case))
    else:
        read_scan(case, len(dataset.channels))


def _summarise(dataset: Dataset, cases: dict[str, CheckedCase], faults: list[str]) -> Fingerprint | None:
    """Build the fingerprint, and report the faults and warnings that only all cases together show."""
    if not any(found for case in cases.values() for found in case.facts.labels):
        if not faults:
            faults.append(f"{dataset.root} holds only empty masks, so there is nothing to learn. Check their export.")
        return None
    fingerprint = summarise(
        {case.id: case.facts for case in cases.values()}, dataset.channels, dataset.labels, dataset.optional_channels
    )
    for case in cases.values():
        if case.flags:
            log.warning(f"{case.id}: {'; '.join(case.flags)}.")
    for label in dataset.labels.labels:
        if label.name not in fingerprint.labels:
            log.warning(f"No case has the label {label.name}, so the model cannot learn it.")
        elif fingerprint.labels[label.name].cases == 1 < len(fingerprint.labels):
            log.warning(f"Only one case has the label {label.name}, so the model will hardly learn it.")
    _warn_of_cases(fingerprint)
    faults += _outlier_faults(dataset, fingerprint)
    if dataset.labels_inferred and (doubt := numbering_doubt(fingerprint.cases, dataset.labels)):
        faults.append(f"{dataset.root}: the masks' values are ambiguous: {doubt}. {both_readings(dataset.labels)}")
    return fingerprint


def _warn_of_cases(fingerprint: Fingerprint) -> None:
    cases, outline = fingerprint.typical_cases, outlining_channel(fingerprint.channels)
    if automatic := [case_id for case_id, case in fingerprint.cases.items() if case.automatic_label]:
        log.warning(f"The labels of {', '.join(automatic)} are autoseg's own contours, uncorrected, and never scored.")
    for index, channel in enumerate(fingerprint.channels):
        if cohort := find_unit(index, channel.name, fingerprint.cases).cohort:
            log.warning(
                f"{channel.name} mixes two modalities or units: {len(cohort)} scans ({first_few(cohort)}) are unlike "
                "the others. Each scan is therefore standardised by itself."
            )
        blank = [case_id for case_id, case in cases.items() if case.channels[index].is_blank and not channel.optional]
        if 0 < len(blank) < len(cases) / 2:
            log.warning(f"{channel.name} is blank in {first_few(blank)}.")
        in_air = [case_id for case_id, case in cases.items() if case.channels[index].labels_in_air]
        if in_air and channel is outline and not channel.labels_in_air:
            log.warning(f"A label reaches outside the body in {first_few(in_air)}. What lies far out is not learned.")


def _outlier_faults(dataset: Dataset, fingerprint: Fingerprint) -> list[str]:
    faults = []
    for case in dataset.cases:
        evidence = "; ".join(fingerprint.outliers.get(case.id, ()))
        if evidence and case.id in dataset.accept:
            log.warning(f"{case.id} is accepted, and has no say in the plan: {evidence}.")
        elif evidence:
            source = ", ".join(map(str, (*case.images, case.label)))
            entry = json.dumps([case.id], ensure_ascii=False)
            way_out = (
                f'Correct it, or add to dataset.json "exclude": {entry} to leave it out, or "accept": {entry} to train '
                "on it as it is."
            )
            if any(case.id in channel.odd_cases for channel in fingerprint.channels):
                way_out += " If the channel mixes modalities or units on purpose, name it zscore."
            faults.append(f"{source}: the case {case.id} is unlike the rest: {evidence}. {way_out}")
    return faults


def _describe(case: CheckedCase, patient: str, dataset: Dataset) -> str:
    facts, units = case.facts, units_of(dataset.in_pixels)
    volumes = [
        f"{label.name} {units.volume(found.volume_ml, digits=4)}"
        for label, found in zip(dataset.labels.labels, facts.labels, strict=True)
        if found
    ]
    voxels = "pixels" if dataset.in_pixels else f"voxels of {times(facts.spacing_mm)} mm"
    about = [f"{times(facts.shape)} {voxels}", ", ".join(volumes) or "no label"]
    if unknown := list(compress(dataset.labels.names, ~dataset.labels.known(facts.labels))):
        about.append(f"not contoured: {', '.join(unknown)}")
    if missing := [name for name, channel in zip(dataset.channels, facts.channels, strict=True) if channel.missing]:
        about.append(f"without {', '.join(missing)}")
    if patient != case.id:
        about.append(f"patient {patient}")
    return f"{case.id}: {'; '.join(about)}" + "".join(f"\n    corrected: {repair}" for repair in case.repairs)


def _log_channels_and_labels(dataset: Dataset, fingerprint: Fingerprint) -> None:
    for index, channel in enumerate(fingerprint.channels):
        kind = "CT" if channel.hounsfield else "PET" if channel.uptake else "not CT"
        log.info(f"Channel {index} ({kind}): {choose_normalisation(channel).reason}.")
        if channel.optional:
            lacking = sum(case.channels[index].missing for case in fingerprint.cases.values())
            log.info(f"{channel.name} is optional, and {lacking} case(s) lack it.")
    for label in dataset.labels.labels:
        found = "in no case"
        if summary := fingerprint.labels.get(label.name):
            typical = units_of(dataset.in_pixels).volume(summary.volume_ml.median, digits=4)
            found = f"in {summary.cases} case(s), typically {typical}"
        log.info(f"Label {label.name} (value {', '.join(map(str, label.members))}): {found}.")
    if dataset.labels.ignore_value is not None:
        log.info(f"Ignored: value {dataset.labels.ignore_value}.")
