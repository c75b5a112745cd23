"""The image files of a folder, and what their names say."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from autoseg.core.errors import InputError
from autoseg.core.text import readable
from autoseg.io.dicom.files import holds_dicom
from autoseg.io.images import PICTURES, count_channels, extension_of
from autoseg.runtime.ownership import KEPT

MAX_DEPTH = 8


def normal_id(name: str) -> str:
    """Normalise a name's Unicode, since macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", readable(name))


def stem_of(path: Path) -> str:
    extension = slicer_extension(path) or extension_of(path) or ""
    return normal_id(path.name[: len(path.name) - len(extension)])


def slicer_extension(path: Path) -> str | None:
    """Return the extension of a 3D Slicer segmentation, or None for any other file."""
    return next((extension for extension in (".seg.nrrd", ".seg.nhdr") if path.name.lower().endswith(extension)), None)


def split_channel(stem: str) -> tuple[str, int] | None:
    """Split a name such as `X_0001` into its case and channel number."""
    match = re.fullmatch(r"(.+)_([0-9]{4})", stem)
    return (match[1], int(match[2])) if match else None


def list_images(folder: Path, depth: int = 0, skip: Callable[[Path], bool] = lambda folder: False) -> list[Path]:
    """List the image files down to `depth` folders below. Pictures beside volumes are screenshots, and left out."""
    files = sorted(_walk(folder, depth, skip))
    return [path for path in files if extension_of(path) not in PICTURES] or files


def images_in(root: Path, names: Iterable[str]) -> list[Path]:
    """List the image files in those of the named folders that exist, and in their own folders."""
    return [path for name in names if (root / name).is_dir() for path in list_images(root / name, 1)]


def own_images(folder: Path) -> list[Path]:
    """List the image files that lie in the folder itself, unless they are pictures of the scans that it holds."""
    files = list_images(folder)
    if files and extension_of(files[0]) in PICTURES:
        below = list_images(folder, MAX_DEPTH, lambda inner: (inner / "cases.csv").exists())  # Not earlier outputs.
        if sum(extension_of(path) not in PICTURES for path in below) > len(files) or holds_dicom(folder):
            return []
    return files


def has_images(folder: Path) -> bool:
    return folder.is_dir() and bool(own_images(folder))


def _walk(folder: Path, depth: int, skip: Callable[[Path], bool]) -> Iterator[Path]:
    try:
        entries = [entry for entry in os.scandir(folder) if not entry.name.startswith((".", "__MACOSX", "lost+found"))]
    except OSError as error:
        raise InputError(f"{folder} cannot be listed: {error.strerror}. Check the path and its permissions.") from None
    for path in (folder / entry.name for entry in entries):
        if not os.path.isdir(path):
            yield from filter(extension_of, [path])
        elif depth and not (skip(path) or _is_beside_contours(path) or _is_loop(path)):
            yield from _walk(path, depth - 1, skip)


def _is_beside_contours(folder: Path) -> bool:
    """Tell whether it is one of the other folders that a prediction writes, which may be copied with the contours."""
    return folder.name in ("previews", "probabilities") or (
        folder.name == KEPT and folder.with_name("cases.csv").exists()
    )


def _is_loop(folder: Path) -> bool:
    return folder.is_symlink() and folder.parent.resolve().is_relative_to(folder.resolve())


def require_no_jpeg(folder: Path, files: Sequence[Path]) -> None:
    """Refuse a folder in which no case was found, if JPEG files are the likely cause. `files` are its image files."""
    if folder.is_dir() and all(extension_of(path) in PICTURES for path in files):
        jpegs = sorted(path for path in folder.rglob("[!.]*") if path.suffix.lower() in (".jpg", ".jpeg"))
        if jpegs and 2 * len(jpegs) >= len(files):
            raise InputError(
                f"{folder} holds {len(jpegs)} JPEG file(s), such as {jpegs[0]}. JPEG is not read, since its "
                "compression alters a mask's values. Convert the images to PNG, and export the masks as PNG."
            )


def same_case_fault(first: Path, second: Path) -> str:
    return f"{first} and {second.name} name the same case. Remove or rename one of them."


def holds_channels(path: Path, channel_count: int) -> bool:
    """Whether this one file has all the channels. An unreadable file is reported when it is read in full."""
    try:
        return channel_count == 1 or count_channels(path) == channel_count
    except InputError:
        return False
