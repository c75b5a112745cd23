"""The received images, which are also the node's queue.

Each series has a folder. Marker files in it say all that a restart needs to know: whether the series still has to be
looked at, whether its transfer is unfinished, and which of its images were refused. Names are digests, so nothing that
a sender writes names a path.
"""

import errno
import io
import re
import shutil
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydicom import Dataset, dcmread

from autoseg.core.errors import InputError
from autoseg.io.dicom import elements
from autoseg.io.dicom.causes import Unusable
from autoseg.io.dicom.series import Series, series_id
from autoseg.runtime.storage import digest, remove_partials, sync_folder, write_durably
from autoseg.serve.log import log

MAX_IMAGE_BYTES = 2**30
MAX_SERIES_IMAGES = 10_000
MAX_WAITING_SERIES = 1000
RESERVE_BYTES = 2**28
"""This much of the disk, or a twentieth of a small one, is left free so that the waiting series can be contoured."""

_SERIES_FOLDER = re.compile(r"[A-Za-z]+_[0-9a-f]{12}")
_IMAGE_FILE = re.compile(r"[0-9a-f]{16}\.dcm")
_PENDING, _UNFINISHED, _REFUSED = ".pending", ".unfinished", ".refused"
_LINKS = ("StudyInstanceUID", "FrameOfReferenceUID")


@dataclass(eq=False)
class Transfer:
    """An association, or what one look finds in one watched folder."""

    entries: set[Entry] = field(default_factory=set)
    whole: bool = True
    """False once it has brought an image that cannot be used, which may belong to any of its series."""


@dataclass(eq=False)
class Entry:
    """A series in the spool."""

    folder: Path
    links: frozenset[str] = frozenset()
    """The UIDs of its study and frame of reference, one of which it shares with the other channels of its case."""
    images: int = 0
    arrivals: int = 0
    """Counts up with each image, so that work on the series can tell that it is out of date."""
    received: float = field(default_factory=time.time)
    pending: bool = False
    attempts: int = 0
    failure: str = ""
    """Why the last attempt failed, if the node lived to see it."""
    quiet_since: float = field(default_factory=time.monotonic)
    not_before: float = 0
    transfers: int = 0
    """How many open transfers have brought images of it."""
    broken: bool = False
    lacking: set[Path] = field(default_factory=set)
    """The images that were offered, and are not stored yet."""
    outline: tuple[int, list[Series]] | None = None
    """What its headers said after so many `arrivals`."""

    @property
    def files(self) -> list[Path]:
        return sorted(path for path in self.folder.glob("*.dcm") if _IMAGE_FILE.fullmatch(path.name))

    @property
    def refusals(self) -> list[Path]:
        return list(self.folder.glob(f"{'[0-9a-f]' * 16}{_REFUSED}"))

    @property
    def is_unfinished(self) -> bool:
        return bool(self.lacking) or (self.folder / _UNFINISHED).exists()


class Spool:
    def __init__(self, folder: Path, quiet_seconds: float, keep_seconds: float) -> None:
        self.folder, self.quiet_seconds, self._keep_seconds = folder, quiet_seconds, keep_seconds
        self._lock = threading.Lock()
        folder.mkdir(mode=0o700, exist_ok=True)
        sync_folder(folder.parent)
        found = (path for path in folder.iterdir() if _SERIES_FOLDER.fullmatch(path.name) and path.is_dir())
        self._entries = {path.name: _restored(path) for path in found}

    def store(self, content: bytes, transfer: Transfer) -> None:
        """Return once the image would survive a power cut. Raises `Unusable` for its own faults, or else `OSError`."""
        header = _header(content)
        name = series_id(elements.code(header, "Modality"), elements.code(header, "SeriesInstanceUID"))
        path = self.folder / name / f"{digest(elements.code(header, 'SOPInstanceUID'))}.dcm"
        is_new = not path.exists()
        try:
            entry = self._open(path, header, transfer, is_new)
            disk = shutil.disk_usage(self.folder)
            if disk.free - len(content) < min(RESERVE_BYTES, disk.total // 20):
                raise OSError(errno.ENOSPC, "the disk is nearly full")
            write_durably(path, content)
        except OSError:
            with suppress(OSError):  # An empty file takes no room on a full disk.
                path.parent.mkdir(exist_ok=True)
                path.with_suffix(_REFUSED).touch()
            raise
        path.with_suffix(_REFUSED).unlink(missing_ok=True)
        with self._lock:
            entry.images += is_new
            entry.lacking.discard(path)

    def _open(self, path: Path, header: Dataset, transfer: Transfer, is_new: bool) -> Entry:
        with self._lock:
            name = path.parent.name
            entry = self._entries.setdefault(name, Entry(path.parent))
            if is_new and entry.images + len(entry.lacking - {path}) >= MAX_SERIES_IMAGES:
                raise Unusable(f"its series has reached the limit of {MAX_SERIES_IMAGES:,} images")
            # This comes before any refusal, since the sender may go on, and the rest of the series be taken.
            if is_new:
                entry.lacking.add(path)
            if entry not in transfer.entries:
                if not entry.pending and sum(each.pending for each in self._entries.values()) >= MAX_WAITING_SERIES:
                    raise OSError(errno.ENOSPC, f"{MAX_WAITING_SERIES:,} series are waiting, which is the limit")
                entry.folder.mkdir(exist_ok=True)
                sync_folder(self.folder)
                (entry.folder / _PENDING).write_bytes(b"")
                (entry.folder / _UNFINISHED).touch()
                if not entry.pending:
                    log.info(f"{name}: receiving.")
                entry.pending, entry.attempts, entry.not_before = True, 0, 0
                entry.broken = entry.broken and entry.transfers > 0
                entry.links |= _links(header)
                entry.transfers += 1
                transfer.entries.add(entry)
            entry.arrivals += 1
            entry.received = time.time()
            return entry

    def close(self, transfer: Transfer, orderly: bool = True) -> None:
        """End a transfer. Unless all of it arrived, its series count as unfinished until they are sent again."""
        with self._lock:
            while transfer.entries:
                entry = transfer.entries.pop()
                entry.transfers -= 1
                entry.quiet_since = time.monotonic()
                entry.broken = entry.broken or not (orderly and transfer.whole)
                if not (entry.broken or entry.transfers):
                    (entry.folder / _UNFINISHED).unlink(missing_ok=True)

    def is_settled(self, entry: Entry) -> bool:
        return not entry.transfers and time.monotonic() >= entry.quiet_since + self.quiet_seconds

    def next_due(self) -> Entry | None:
        """Give the series that has waited longest. One that has failed or stopped the node before comes last."""
        with self._lock:
            due = [each for each in self._entries.values() if each.pending and each.not_before <= time.monotonic()]
            return min(filter(self.is_settled, due), key=lambda each: (each.attempts, each.received), default=None)

    def related(self, entry: Entry) -> list[Entry]:
        with self._lock:
            return [each for each in self._entries.values() if each is entry or each.links & entry.links]

    def count_attempt(self, entry: Entry, step: int = 1) -> None:
        """Keep the count as the marker's length, which takes no room on a full disk."""
        with self._lock:
            entry.attempts = max(entry.attempts + step, 0)
            with (entry.folder / _PENDING).open("ab") as marker:
                marker.truncate(entry.attempts)

    def finish(self, entry: Entry, arrivals: int) -> None:
        """Take a series off the queue, unless more of it has come meanwhile."""
        with self._lock:
            if entry.arrivals == arrivals and not entry.transfers:
                (entry.folder / _PENDING).unlink(missing_ok=True)
                entry.pending = False

    def expire(self) -> int:
        """Delete the series that have been kept long enough, unless a waiting one may need them. Gives their count."""
        with self._lock:
            entries, oldest = self._entries.values(), time.time() - self._keep_seconds
            needed = {link for each in entries if each.pending for link in each.links}
            old = [each for each in entries if each.received < oldest and not (each.pending or each.links & needed)]
            for entry in old:
                for path in (*entry.files, *entry.refusals, entry.folder / _UNFINISHED):
                    path.unlink(missing_ok=True)
                with suppress(OSError):  # A file that someone has put there stays.
                    entry.folder.rmdir()
                del self._entries[entry.folder.name]
            return len(old)


def _header(content: bytes) -> Dataset:
    needed = ["SeriesInstanceUID", "SOPInstanceUID"]
    try:
        tags = [*needed, "Modality", *_LINKS]
        header = dcmread(io.BytesIO(content), stop_before_pixels=True, force=True, specific_tags=tags)
    except Exception:  # pydicom meets damage with errors of every type, and quotes values in them.
        raise Unusable("it is truncated or damaged") from None
    if missing := [keyword for keyword in needed if not elements.code(header, keyword)]:
        raise Unusable(f"it has no {missing[0]}")
    return header


def _links(header: Dataset) -> frozenset[str]:
    return frozenset(elements.code(header, keyword) for keyword in _LINKS) - {""}


def _restored(folder: Path) -> Entry:
    remove_partials(folder)
    entry, marker = Entry(folder), folder / _PENDING
    files, refusals = entry.files, entry.refusals
    entry.images, entry.received = len(files), max((path.stat().st_mtime for path in files + refusals), default=0)
    entry.lacking = {path.with_suffix(".dcm") for path in refusals}.difference(files)
    if files:
        with suppress(InputError), elements.opened(files[0]) as header:
            entry.links = _links(header)
    if marker.exists():
        entry.pending, entry.attempts = True, marker.stat().st_size
    return entry
