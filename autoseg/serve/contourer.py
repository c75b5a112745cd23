"""Works through the spool: finds the cases that a settled series belongs to, and contours them."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from autoseg.api.predict import failure_cause, flags_of, measures_of, model_channels, require_same_unit
from autoseg.core.errors import InputError, is_out_of_memory
from autoseg.data.cases import Case, read_scan
from autoseg.data.dicom_studies import scans_of
from autoseg.data.inputs import write_contour
from autoseg.experiment.contour_table import FAILED, CaseResult, Note, Recorder, note_of, shown_checksum
from autoseg.experiment.provenance import file_digest
from autoseg.inference.model_folder import Segmenter
from autoseg.io.dicom.index import read_export
from autoseg.io.dicom.rtstruct import number_edition
from autoseg.io.dicom.series import Series
from autoseg.runtime import ownership
from autoseg.runtime.devices import return_freed_memory, torch_threads
from autoseg.runtime.storage import atomic_path, digest, sync_folder
from autoseg.serve.log import cause_of, log, warn_sparingly
from autoseg.serve.outbox import Outbox
from autoseg.serve.spool import Entry, Spool

MAX_ATTEMPTS = 8
POLL_SECONDS = 0.1
WAITING = "waiting: "
CUT_SHORT = "its transfer broke off, so slices may be missing"


class Interrupted(Exception):
    """More of the case has arrived, or the node is stopping. The series stays in the queue."""


class Contourer:
    def __init__(self, model: Segmenter, folder: Path, spool: Spool, outbox: Outbox, stops: Callable[[], bool]) -> None:
        self._model, self._folder, self._spool, self._outbox, self._stops = model, folder, spool, outbox, stops
        self._channels, self._table = model_channels(model.card), Recorder(folder)
        self._model_digest = digest(model.card.model_dump_json(exclude_defaults=True))

    def work(self) -> float:
        """Deal with the next series that is due. Gives the seconds until there may be another."""
        if (entry := self._spool.next_due()) is None:
            return POLL_SECONDS
        arrivals, name = entry.arrivals, entry.folder.name
        if entry.attempts >= MAX_ATTEMPTS:
            self._give_up(entry)
            self._spool.finish(entry, arrivals)
            return 0
        # Counted beforehand, since a scan that is too large for the memory gets the process killed.
        self._spool.count_attempt(entry)
        try:
            self._contour_cases(entry)
        except (Interrupted, OSError) as error:
            if isinstance(error, OSError):
                warn_sparingly(f"Series wait to be contoured: {cause_of(error)}.")
            entry.not_before = time.monotonic() + self._spool.quiet_seconds
            self._spool.count_attempt(entry, -1)
        except Exception as error:  # Its text may quote a header.
            entry.failure = _kind(error)
            log.warning(f"{name}: failed with {entry.failure}, and will be tried again.")
            entry.not_before = time.monotonic() + self._spool.quiet_seconds * 2**entry.attempts
        else:
            self._spool.finish(entry, arrivals)
        return_freed_memory()
        return 0

    def _give_up(self, entry: Entry) -> None:
        cases = []
        if entry.attempts == MAX_ATTEMPTS:  # Reading the headers may be what stops the node, so it counts too.
            self._spool.count_attempt(entry)
            with suppress(Exception):
                cases = self._cases_of(entry, self._spool.related(entry))[0]
        cause = entry.failure or "the node stopped while at it, perhaps for lack of memory"
        for case in [case.id for case in cases] or [entry.folder.name]:
            self._record(case, f"{FAILED}{cause}; given up after {MAX_ATTEMPTS} attempts, until it is sent again")

    def _cases_of(self, entry: Entry, among: Iterable[Entry]) -> tuple[list[Case], dict[Series, Entry]]:
        """Find the cases that a series belongs to, and where the series of all these entries lie."""
        homes = {series: each for each in among for series in self._outline(each)}
        return [case for case in scans_of(list(homes), self._channels) if entry in map(homes.get, case.series)], homes

    def _contour_cases(self, entry: Entry) -> None:
        related = self._spool.related(entry)
        settled = {each: each.arrivals for each in related if self._spool.is_settled(each)}
        if entry not in settled or (len(settled) < len(related) and len(self._channels) > 1):
            raise Interrupted
        whole = {entry: self._index(entry)}
        cases, homes = self._cases_of(entry, settled)
        if len(settled) < len(related) and any(case.flags for case in cases):  # A series that fits better may come.
            raise Interrupted
        if not cases:
            log.info(f"{entry.folder.name}: not contoured: {self._why_not(whole[entry])}.")
        for case in cases:
            if case.faults:
                self._record(case.id, WAITING + _cause(InputError(*case.faults), case).partition(". ")[0])
                continue
            entries = [homes[series] for series in case.series]
            whole |= {each: self._index(each) for each in entries if each not in whole}
            by_uid = {series.uid: series for each in entries for series in whole[each]}
            case = replace(case, series=tuple(by_uid[series.uid] for series in case.series))
            with torch_threads(self._model.device.lanes(1)[1]):
                self._attempt(case, {each: settled[each] for each in entries})

    def _index(self, entry: Entry) -> list[Series]:
        """Read a series' headers, and keep the little that choosing among a study's series needs."""
        arrivals, export = entry.arrivals, read_export(entry.files)
        if export.damaged:
            log.warning(f"{len(export.damaged)} image(s) of {entry.folder.name} are unusable: {export.damaged[0]}")
        # More slices may follow, and a contour on one is of no use.
        found = [replace(s, passed_over="a single image") if len(s.frames) == 1 else s for s in export.series]
        outlines = [
            replace(s, files=s.files[:1] * len(s.files), frames=s.frames[:2], image_uids=frozenset()) for s in found
        ]
        entry.outline = arrivals, outlines
        return found

    def _outline(self, entry: Entry) -> list[Series]:
        if entry.outline is None or entry.outline[0] != entry.arrivals:
            self._index(entry)
        assert entry.outline is not None
        return entry.outline[1]

    def _why_not(self, found: Sequence[Series]) -> str:
        if not found or found[0].passed_over:
            return f"it is {found[0].passed_over}" if found else "it is a structure set, or has no usable image"
        if any(channel.takes(found[0].modality) for channel in self._channels[1:]):
            return f"it is in no case yet; the model needs {', '.join(self._model.card.channels)}"
        return "it is not what the model takes"

    def _attempt(self, case: Case, arrivals: dict[Entry, int]) -> None:
        def require_current(progress: float = 0) -> None:
            if self._stops() or any(each.arrivals != count or each.transfers for each, count in arrivals.items()):
                raise Interrupted

        try:
            self._contour(case, any(each.is_unfinished for each in arrivals), require_current)
        except Interrupted, OSError:
            raise
        except Exception as error:
            self._record(case.id, FAILED + _cause(error, case))
            if not isinstance(error, InputError):
                raise

    def _contour(self, case: Case, cut_short: bool, require_current: Callable[..., None]) -> None:
        path, card, started = self._folder / f"{case.id}.dcm", self._model.card, time.monotonic()
        content = digest((self._model_digest, file_digest(case)))
        # A case that lacked an optional first channel was named after another of its series.
        places = (self._folder / f"{series.id}.dcm" for series in case.series)
        notes = (note_of(ownership.own_version(each) or ownership.last_written(each)) for each in places)
        earlier = next(filter(None, notes), None)
        if earlier and path.exists() and earlier.content == content and (cut_short or CUT_SHORT not in earlier.flags):
            self._outbox.release(case.id, earlier.made_from)
            self._record(case.id)
            log.info(f"{case.id}: its contour is up to date. For another, delete {path.name} and send it again.")
            return
        require_same_unit(case, card)
        scan = read_scan(case, len(card.channels))
        prediction = self._model.predict(scan.channels, scan.grid, require_current)
        flags, slices = flags_of(scan, prediction, card), len(case.series[0].frames)
        if cut_short:
            flags.insert(0, CUT_SHORT)
        if earlier and slices < earlier.slices:
            flags.insert(0, f"it has {slices} slices, and the contour that it replaces had {earlier.slices}")
        edition, made_from = earlier.edition + 1 if earlier else 1, digest((content, cut_short))
        note = Note(
            case=case.id, made_from=made_from, content=content, flags=flags, edition=edition, slices=slices,
            measures=measures_of(prediction, card.labels), checks_off=prediction.checks_off,
        ).model_dump(exclude_unset=True)  # fmt: skip
        with atomic_path(path, source=made_from, note=note) as partial:
            write_contour(partial, "rtstruct", prediction.mask, case, scan, card.labels, flags)
            note["uid"] = number_edition(partial, edition, earlier.uid if earlier else "")
            note["checksum"] = shown_checksum(partial)
            require_current()
            self._outbox.stage(partial, case.id, made_from)
        sync_folder(self._folder)
        self._outbox.release(case.id, made_from)
        self._record(case.id)
        replaces = f", in place of version {edition - 1}" if earlier else ""
        log.info(f"{case.id}: contoured {slices} slices in {time.monotonic() - started:.1f} s{replaces}.")
        if flags:
            log.warning(f"{case.id}: {'; '.join(flags)}")

    def _record(self, case: str, trouble: str = "") -> None:
        """Write the case's row in cases.csv, from its contour or else from what keeps it from having one."""
        path = self._folder / f"{case}.dcm"
        stands = path.exists() and not trouble.startswith(FAILED)
        with self._table:
            self._table.record(CaseResult(case, path if stands else None, [trouble]), path)
        if trouble:
            log.warning(f"{case}: {trouble}")


def _cause(error: Exception, case: Case) -> str:
    if isinstance(error, InputError):
        return failure_cause(error, case).removeprefix(f"{case.id}: ")
    return _kind(error)


def _kind(error: Exception) -> str:
    return "no memory" if is_out_of_memory(error) else type(error).__name__
