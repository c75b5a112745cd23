"""Which of a dataset's unlabelled scans an experiment may learn from, and in which folds."""

import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from autoseg.core.errors import InputError, first_few
from autoseg.data.cases import Case, read_scan
from autoseg.data.dataset import Dataset, find_test_cases
from autoseg.data.drafts import is_partly_corrected
from autoseg.experiment.provenance import UnlabelledOrigin, file_digest, file_stamp, pseudonyms_of, reading_key
from autoseg.io.faults import read_each
from autoseg.planning.case_facts import voxel_digest
from autoseg.planning.fingerprint import Fingerprint
from autoseg.planning.folds import Patients, Split
from autoseg.planning.held_out import automatic_cases
from autoseg.planning.lineage import Exposure, LearnedScan, reserve
from autoseg.runtime.journal import Journal
from autoseg.runtime.progress import Progress
from autoseg.runtime.storage import digest

log = logging.getLogger(__name__)

MOST_SCANS = 300
MOST_EXTENT_RATIO = 4


def survey_unlabelled(
    dataset: Dataset, excluded: Collection[str], fingerprint: Fingerprint, journal: Path
) -> dict[str, UnlabelledOrigin]:
    """Read the unlabelled scans. Those of a test patient or of an `excluded` one are left out, as are faulty ones."""
    if not dataset.unlabelled:
        return {}
    tests = [case for found in read_each(find_test_cases, [dataset], []) for case in found]
    patients = dataset.patients_of([*dataset.cases, *dataset.unlabelled, *tests])
    barred = {patients[case] for case in (*excluded, *(case.id for case in tests)) if case in patients}
    usable = [case for case in dataset.unlabelled if patients[case.id] not in barred]
    if len(usable) < len(dataset.unlabelled):
        log.info(
            f"{len(dataset.unlabelled) - len(usable)} unlabelled scan(s) are not used, as their patients are tests."
        )
    # The order of the digests is as good as random, and added scans displace few of those in use.
    chosen = sorted(usable, key=lambda case: digest(case.id))[:MOST_SCANS]
    least, most = np.transpose([(spread.low, spread.high) for spread in fingerprint.extent_mm])

    def describe(case: Case) -> UnlabelledOrigin:
        scan = read_scan(case, len(dataset.channels))
        extent_mm = np.multiply(scan.grid.shape, scan.grid.spacing_mm)
        if np.any(extent_mm > MOST_EXTENT_RATIO * most) or np.any(MOST_EXTENT_RATIO * extent_mm < least):
            raise InputError(f"{case.id} spans far more, or less, than the labelled scans. Check its voxel size.")
        voxels = voxel_digest(scan.first_channel, case.id)
        return UnlabelledOrigin(stamp=file_stamp(case), digest=file_digest(case), voxel_digest=voxels)

    def recall(case: Case) -> tuple[str, UnlabelledOrigin]:
        try:
            return case.id, described.recall(reading_key(dataset, case), lambda: describe(case))
        finally:
            progress.advance()

    described, faults = Journal(journal, UnlabelledOrigin), list[str]()
    with Progress("Reading unlabelled scans", len(chosen)) as progress:
        found = dict(sorted(read_each(recall, chosen, faults)))
    if unread := [case.id for case in chosen if case.id not in found]:
        log.warning(f"The unlabelled scan(s) {first_few(sorted(unread))} are not used. {faults[0]}")
    return found


def waiting_drafts(dataset: Dataset, fingerprint: Fingerprint, settled: Collection[str] = ()) -> set[str]:
    """The cases, but for the `settled` ones, whose labels are wholly autoseg's, and so train no scored fold.

    The model that drew them may have learned the patients whom a fold holds out, and would pass that on.
    """
    automatic = automatic_cases(fingerprint).difference(settled)
    drafts = [c.id for c in dataset.cases if c.id in automatic and not is_partly_corrected(c, dataset.labels)]
    if drafts:
        log.warning(
            f"Only --fold all trains on the labels of {first_few(drafts)} until you correct them, since the model that "
            "drew them may have learned the patients who score the other folds."
        )
    return set(drafts)


def trace_patients(
    dataset: Dataset,
    fingerprint: Fingerprint,
    patients: Patients,
    unlabelled: Mapping[str, UnlabelledOrigin],
    former: Sequence[LearnedScan] = (),
) -> Exposure:
    digests = {case: facts.voxel_digest for case, facts in (fingerprint.cases | dict(unlabelled)).items()}
    cases = [case for case in (*dataset.cases, *dataset.unlabelled) if case.id in digests]
    return Exposure.trace(
        digests, [patients.assumed, dataset.patients_of(cases)], former, pseudonyms_of(dataset, cases)
    )


def place_unlabelled(
    unlabelled: Mapping[str, UnlabelledOrigin], splits: Mapping[str, Split], exposure: Exposure
) -> dict[str, UnlabelledOrigin]:
    """Note each scan's labelled fellows, and the fold that it is kept from."""
    reserved, patients = reserve(splits, unlabelled, exposure), exposure.patients
    labelled = [case for case in patients if case not in unlabelled]
    return {
        case: origin.model_copy(
            update={
                "patient": patients[case],
                "fellows": tuple(other for other in labelled if patients[other] == patients[case]),
                "kept_from": reserved.get(case),
            }
        )
        for case, origin in unlabelled.items()
    }
