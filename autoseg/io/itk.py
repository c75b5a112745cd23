"""NRRD and MetaImage, through SimpleITK. Importing this module is slow, so it is done on demand."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from autoseg.geometry import Grid
from autoseg.io.header import ImageHeader, spans_space, swap_index_order


def count_channels(path: Path) -> int:
    with _open(path) as reader:
        return int(reader.GetNumberOfComponents() * math.prod(reader.GetSize()[3:]))


def read(path: Path, ending: str) -> tuple[np.ndarray, ImageHeader]:
    """The voxels as (channel, z, y, x)."""
    with _open(path) as reader:
        image = reader.Execute()
    size, components = image.GetSize(), image.GetNumberOfComponentsPerPixel()
    if sum(length > 1 for length in (*size[3:], components)) > 1:
        raise ValueError(f"its shape {size} has more axes than three of space and one of channels")
    shape = (*size, 1)[2::-1]
    axes = np.reshape(image.GetDirection(), (len(size), -1)) * image.GetSpacing()
    spatial = min(len(size), 3)
    affine = np.eye(4)
    affine[:spatial, :spatial] = axes[:spatial, :spatial]
    affine[:spatial, 3] = image.GetOrigin()[:spatial]
    if not spans_space(affine):
        raise ValueError("its header gives no usable position for its first three axes")
    voxels = sitk.GetArrayViewFromImage(image).reshape(-1, *shape, components)
    data = np.array(np.moveaxis(voxels, -1, 0), order="C").reshape(-1, *shape)
    return data, ImageHeader(Grid(shape, swap_index_order(affine)), ending, flat=len(size) == 2)


def write(path: Path, data: np.ndarray, like: ImageHeader) -> None:
    # A flat NIfTI may lie anywhere in space, which these formats can say only with three axes.
    rank = 2 if like.flat and like.nifti is None else 3
    affine = swap_index_order(like.grid.affine)
    spacing = np.array(like.grid.spacing_mm[::-1][:rank])
    image = sitk.GetImageFromArray(data.reshape(data.shape[-rank:]), isVector=False)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((affine[:rank, :rank] / spacing).ravel().tolist())
    image.SetOrigin(affine[:rank, 3].tolist())
    try:
        sitk.WriteImage(image, str(path), useCompression=True, compressionLevel=1, imageIO=_image_io(path))
    except RuntimeError as error:
        raise OSError(f"{path} cannot be written: {_cause(error)}") from None


@contextmanager
def _open(path: Path) -> Iterator[sitk.ImageFileReader]:
    reader = sitk.ImageFileReader()
    reader.SetImageIO(_image_io(path))
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
        yield reader
    except RuntimeError as error:
        raise ValueError(f"it is truncated or damaged ({_cause(error)})") from None


def _image_io(path: Path) -> str:
    return "NrrdImageIO" if path.suffix.lower() in (".nrrd", ".nhdr") else "MetaImageIO"


def _cause(error: RuntimeError) -> str:
    """ITK puts its source file and call stack first, and the cause last."""
    return str(error).strip().splitlines()[-1]
