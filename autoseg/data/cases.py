"""A case's files, and the scan that they make together."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from autoseg.core.errors import InputError
from autoseg.core.geometry import Grid, Orientation, Volume, canonical
from autoseg.core.units import PICTURE, PIXELS
from autoseg.io import regrid
from autoseg.io.dicom.series import Drawing, Series
from autoseg.io.images import PICTURES, ImageHeader, data_files, read_image, write_image
from autoseg.io.marks import mark_of

MIN_CHANNEL_OVERLAP = 1 / 3
"""The least share of the smaller of two channels' fields of view that the other must overlap."""
MIN_COVERAGE, FLAGGED_COVERAGE = 0.15, 0.8
"""The share of the first channel's patient that another covers. For PET and CT cropped alike, it is over 0.8."""


@dataclass(frozen=True)
class StructureFiles:
    """A case's label as a mask file for each structure."""

    folder: Path
    files: Mapping[str, Path] = field(hash=False)
    """By the structure's name as it is spelt there, whether or not a label matches it."""

    def __str__(self) -> str:
        return str(self.folder)


MaskSource = Path | StructureFiles


def mask_files(source: MaskSource | None) -> list[Path]:
    if isinstance(source, StructureFiles):
        return [source.files[name] for name in sorted(source.files)]
    return [source] if source else []


@dataclass(frozen=True)
class Case:
    id: str
    images: tuple[Path, ...]
    """Image files, or the folders of `series`."""
    label: MaskSource | None = None
    series: tuple[Series, ...] = ()
    """A DICOM case's channels."""
    units: tuple[str, ...] = ()
    """What each of `series` is brought to, if it is a PET."""
    drawing: Drawing | None = None
    """What to take from `label`, if it is an RTSTRUCT or a SEG."""
    flags: tuple[str, ...] = ()
    faults: tuple[str, ...] = ()
    """Why the case cannot be read, where that should not hold up the others."""
    missing: tuple[int, ...] = ()
    """The optional channels that the case lacks. `images`, `series` and `units` hold only the others."""
    patient: str | None = None
    """What stands for {patient} in the paths of its image files."""

    @property
    def files(self) -> list[Path]:
        """List every file that the case is read from."""
        images = [path for series in self.series for path in series.files] or self.images
        return [part for path in (*images, *mask_files(self.label)) for part in (path, *data_files(path))]

    @property
    def series_by_channel(self) -> dict[int, Series]:
        return dict(zip((index for index in itertools.count() if index not in self.missing), self.series, strict=False))

    def without_paths(self, message: str) -> str:
        """Replace a DICOM case's paths by its id, since folders and files are often named after the patient."""
        paths = {str(path) for path in (*self.files, *self.images)} if self.series else set()
        for path in sorted(paths - {"."}, key=len, reverse=True):
            message = re.sub(rf"(?<!\S){re.escape(path)}(?=[: ])", self.id, message)
        return message


@dataclass(frozen=True)
class Found:
    cases: Sequence[Case]
    left_out: Mapping[Series, str] = field(default_factory=dict)
    """The DICOM series that are in no case, each with the reason."""
    warnings: Sequence[str] = ()
    """Warnings about files that belong to no known case, such as damaged ones."""
    unlabelled: Sequence[Case] = ()
    """A dataset's scans that have no structures, and are meant to have none."""


@dataclass(frozen=True, eq=False)
class Scan:
    """A case's channels in the canonical orientation, all on the first channel's grid."""

    channels: tuple[np.ndarray, ...]
    grid: Grid
    header: ImageHeader
    flags: tuple[str, ...] = ()
    """What casts doubt on any contour of the scan."""
    notes: list[str] = field(default_factory=list)
    """What was corrected in reading the scan and, later, its label."""
    automatic_labels: set[MaskSource] = field(default_factory=set)
    """The files, among the masks that were read onto it, that are autoseg's own uncorrected contours."""
    missing: tuple[int, ...] = ()
    """The optional channels that the case lacks, which are all zeros."""

    @property
    def first_channel(self) -> np.ndarray:
        """The first channel that the case has."""
        return next(channel for index, channel in enumerate(self.channels) if index not in self.missing)

    def write(self, path: Path, canonical_data: np.ndarray) -> None:
        """Write an array that lies on `grid` with the input's own axes and header. A label map is marked."""
        mark = mark_of(canonical_data) if canonical_data.dtype.kind in "bu" else ""
        write_image(path, Orientation.of(self.header.grid).undo(canonical_data), self.header, mark)


def read_scan(case: Case, channel_count: int) -> Scan:
    if case.faults:
        raise InputError(*case.faults)
    stored: list[tuple[Path, Volume]] = []
    headers: list[ImageHeader] = []
    faults: list[str] = []
    notes: list[str] = []
    header_flags: list[str] = []
    for index, path in enumerate(case.images):
        try:
            volumes, header = _read_series(case, index, notes, header_flags) if case.series else read_image(path)
        except InputError as error:
            faults += error.faults
        else:
            name = _channel_name(len(stored), len(case.images))
            header_flags += [f"the header of {name} {doubt}" for doubt in header.doubts]
            stored += [(path, volume) for volume in volumes]
            headers.append(header)
    if faults:
        raise InputError(*faults)
    if headers[0].extension in PICTURES:
        stored = _as_channels(stored, channel_count - len(case.missing))
    if len(stored) + len(case.missing) != channel_count:
        raise InputError(
            f"{', '.join(map(str, case.images))}: found {len(stored)} channel(s), but {channel_count} are expected. "
            "Give one 3D file per channel (CASE_0000, CASE_0001, ...), or one 4D file with exactly those channels."
        )
    names = [str(path) for path, _ in stored]
    first_name = case.id if case.series else case.images[0].name
    channels, voxel_flags = align_channels([volume for _, volume in stored], names, first_name, bool(case.series))
    first = canonical(stored[0][1]).grid
    if headers[0].extension in PICTURES:
        first = replace(first, units=PIXELS if headers[0].in_pixels else PICTURE)
    for index, (_, volume) in enumerate(stored):
        if not canonical(volume).grid.matches(first):
            notes.append(f"channel {index} was resampled to the first channel's grid")
    flags = (*case.flags, *(flag for series in case.series for flag in series.flags), *header_flags, *voxel_flags)
    present, blank = iter(channels), np.broadcast_to(np.uint8(0), first.shape)
    channels = tuple(blank if index in case.missing else next(present) for index in range(channel_count))
    return Scan(channels, first, headers[0], tuple(dict.fromkeys(flags)), notes, missing=case.missing)


def _as_channels(stored: list[tuple[Path, Volume]], count: int) -> list[tuple[Path, Volume]]:
    """Check that pictures are of one size. A grey one may be stored in colour."""
    first = stored[0][1]
    for path, volume in stored:
        require_same_pixels(path, volume.grid, first.grid)
    by_file = {path: [volume for own, volume in stored if own == path] for path, _ in stored}
    if len(stored) != count and all(np.array_equal(own[0].data, each.data) for own in by_file.values() for each in own):
        return [(path, own[0]) for path, own in by_file.items()]
    return stored


def require_same_pixels(path: Path, own: Grid, first: Grid) -> None:
    if own.shape != first.shape:
        sizes = [" x ".join(map(str, grid.shape[::-1])).removesuffix(" x 1") for grid in (own, first)]
        raise InputError(
            f"{path} has {sizes[0]} pixels, but its image has {sizes[1]}, and neither has a position to align them "
            "by. Save both at one size."
        )


def _read_series(case: Case, index: int, notes: list[str], flags: list[str]) -> tuple[list[Volume], ImageHeader]:
    from autoseg.io.dicom.pixels import read_series

    volume = read_series(case.series[index], case.units[index], notes.append, flags.append)
    return [volume], ImageHeader(volume.grid, ".nii.gz")


def align_channels(
    stored: Sequence[Volume], names: Sequence[str], first_name: str, is_dicom: bool = False
) -> tuple[tuple[np.ndarray, ...], list[str]]:
    """Bring the channels onto the first one's canonical grid, and flag what had to be filled in."""
    first, channels = stored[0], []
    flags = non_finite_flags([volume.data for volume in stored])
    for index, (name, volume) in enumerate(zip(names, stored, strict=True)):
        channels.append(_onto_first(name, volume, first_name, first.grid, is_dicom))
        if regrid.same_voxels(canonical(volume).grid, canonical(first).grid):
            continue
        covered = regrid.coverage(first, volume.grid)
        if covered < MIN_COVERAGE:
            raise InputError(
                f"{name} covers only {covered:.0%} of the patient in {first_name}, which is too little to trust. "
                "Export the whole of it, or crop the first channel to the region that both cover."
            )
        if covered < FLAGGED_COVERAGE:
            flags.append(f"channel {index} covers only {covered:.0%} of the first channel, and the rest was left blank")
        if not is_dicom and regrid.header_partly_lost(volume.grid, first.grid):
            flags.append(
                f"channel {index} has the first channel's shape, but may have lost its voxel size or direction"
            )
    return tuple(channels), flags


def non_finite_flags(channels: Sequence[np.ndarray]) -> list[str]:
    """Flag each channel that has NaN or infinite voxels, which preprocessing replaces."""
    flags = []
    for index, channel in enumerate(channels):
        if channel.dtype.kind == "f" and not np.isfinite([channel.min(), channel.max()]).all():
            count, name = np.count_nonzero(~np.isfinite(channel)), _channel_name(index, len(channels))
            flags.append(f"{name} has {count:,} NaN or infinite voxel(s), which took its lowest value")
    return flags


def _channel_name(index: int, count: int) -> str:
    return "the scan" if count == 1 else f"channel {index}"


def _onto_first(name: str, stored: Volume, first_name: str, first_stored: Grid, is_dicom: bool) -> np.ndarray:
    """Bring a channel onto the first channel's canonical grid."""
    channel, grid = canonical(stored), Orientation.of(first_stored).grid(first_stored)
    if channel.grid.matches(grid):
        return channel.data
    both = f"{name} ({regrid.describe(stored.grid)}) and {first_name} ({regrid.describe(first_stored)})"
    lost = regrid.header_lost(stored.grid, first_stored) or regrid.reference_lost(stored.grid, first_stored)
    if lost and not is_dicom and not regrid.same_voxels(channel.grid, grid):
        raise InputError(f"{both} differ, and one seems to have lost its position. Export it with its true header.")
    share = regrid.overlap(channel.grid, grid)
    if share < MIN_CHANNEL_OVERLAP:
        raise InputError(
            f"{both} overlap by only {share:.0%}. autoseg does not register images: "
            "register the channels first, or check that they belong to one case."
        )
    return regrid.resample_channel(channel, grid)
