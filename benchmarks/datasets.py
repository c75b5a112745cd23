"""The public datasets, and sets of other kinds that are derived from them or generated."""

import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import SimpleITK
from scipy import ndimage

from autoseg.geometry import Grid, whole
from autoseg.io.cases import read_scan
from autoseg.io.dataset import open_dataset, read_label
from autoseg.io.header import ImageHeader
from autoseg.io.images import write_image
from autoseg.phantoms import Phantom
from autoseg.planning.folds import Split
from autoseg.preprocessing.resampling import Resampler
from autoseg.storage import atomic_path, read_json, write_json

PUBLIC = {
    "hippocampus": "Task04_Hippocampus",
    "sarcoma_ct": "Dataset011_SarcomaCT",
    "sarcoma_pet": "Dataset013_SarcomaPET",
}

Sample = tuple[Sequence[np.ndarray], np.ndarray, tuple[float, ...]]
"""Channels, mask and spacing."""


def _public(data: Path, name: str) -> Iterator[tuple[np.ndarray, np.ndarray, tuple[float, ...]]]:
    dataset = open_dataset(data / PUBLIC[name])
    for case in dataset.cases:
        scan = read_scan(case, 1)
        yield scan.channels[0], read_label(dataset, case, scan), scan.grid.spacing_mm


def thick_slices(data: Path) -> Iterator[Sample]:
    """The sarcoma CTs as ten slices of about 10 mm, placed at random around the tumour."""
    random = np.random.default_rng(0)
    for image, mask, spacing in _public(data, "sarcoma_ct"):
        start = int(np.clip(ndimage.center_of_mass(mask)[0] - 15 + random.integers(-8, 9), 0, len(mask) - 30))
        image, mask = (
            array[start : start + 30].reshape(10, 3, *mask.shape[1:]).mean(axis=1) for array in (image, mask)
        )
        yield [image.astype(np.int16)], mask > 0.5, (3 * spacing[0], *spacing[1:])


def three_channels(data: Path) -> Iterator[Sample]:
    """Sixty hippocampus scans as three contrasts with their own scales: noisy, inverted and blurred, and shaded."""
    random = np.random.default_rng(0)
    for _, (image, mask, spacing) in zip(range(60), _public(data, "hippocampus"), strict=False):
        image = image / np.float32(image.mean())
        shading = np.exp(
            Resampler((2, 2, 2), image.shape)(random.normal(0, 0.4, (2, 2, 2)).__getitem__, whole(image.shape))
        )
        contrasts = (image, 2.5 - ndimage.gaussian_filter(image, 1), image**2 * shading)
        yield [(c + random.normal(0, 0.15, c.shape)) * random.uniform(50, 900) for c in contrasts], mask, spacing


def tiny_crops(data: Path) -> Iterator[Sample]:
    """A thousand crops, each with a lesion about three slices deep."""
    phantom = Phantom((12, 40, 40), (2.5, 0.7, 0.7), tumour_radius_mm=(3, 5), look_alikes=3, noise_hu=25)
    return (([image], mask, phantom.spacing_mm) for image, mask in map(phantom.draw, range(1000)))


def whole_scans(data: Path) -> Iterator[Sample]:
    """Thirty scans of 512 x 512 x 100, with one tumour among sixty vessels and nodes of its brightness."""
    phantom = Phantom((100, 512, 512), (3.0, 0.8, 0.8), tumour_radius_mm=(10, 18), look_alikes=60)
    return (([image], mask, phantom.spacing_mm) for image, mask in map(phantom.draw, range(30)))


DERIVED: dict[str, tuple[Callable[[Path], Iterator[Sample]], tuple[str, ...], tuple[str, ...]]] = {
    "thick_slices": (thick_slices, ("CT",), ("GTV",)),
    "three_channels": (three_channels, ("T1", "T2", "FLAIR"), ("Anterior", "Posterior")),
    "tiny_crops": (tiny_crops, ("CT",), ("nodule",)),
    "whole_scans": (whole_scans, ("CT",), ("tumour",)),
}


@dataclass(frozen=True)
class Datasets:
    data: Path
    work: Path

    def folder(self, name: str) -> Path:
        if name in PUBLIC:
            return self.data / PUBLIC[name]
        folder = self.work / "datasets" / name
        if not folder.exists():
            self._derive(name, folder)
        return folder

    def splits(self, name: str, first_only: bool) -> Path:
        """nnU-Net's folds for a public set; for a derived one, a single fold that holds out every third case."""
        if name in PUBLIC:
            published = self.data / "splits" / f"{PUBLIC[name]}.json"
            if not first_only:
                return published
            split = read_json(published, list[Split], "")[0]
        else:
            ids = [case.id for case in open_dataset(self.folder(name)).cases]
            split = Split(train=tuple(sorted(set(ids) - set(ids[::3]))), val=tuple(ids[::3]))
        path = self.work / "splits" / f"{name}.json"
        write_json(path, [split.model_dump()])
        return path

    def liver_scan(self) -> Path:
        """The uncropped abdominal CT series as NIfTI, alone in its folder."""
        path = self.work / "liver" / "liver_0000.nii.gz"
        if not path.exists():
            unpacked = self.work / "liver_dicom"
            with zipfile.ZipFile(self.data / "dicom" / "liver_ct_full.zip") as archive:
                archive.extractall(unpacked)
            series = max(unpacked.rglob("*.dcm"), key=lambda file: len(list(file.parent.iterdir()))).parent
            with atomic_path(path) as partial:
                SimpleITK.WriteImage(
                    SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(series)), partial
                )
        return path

    def _derive(self, name: str, folder: Path) -> None:
        samples, channel_names, label_names = DERIVED[name]
        with atomic_path(folder) as partial:
            for index, (channels, mask, spacing) in enumerate(samples(self.data)):
                header = ImageHeader(Grid.upright(mask.shape, spacing), ".nii.gz")
                write_image(partial / "labelsTr" / f"case_{index:04}.nii.gz", mask, header)
                for number, channel in enumerate(channels):
                    write_image(partial / "imagesTr" / f"case_{index:04}_{number:04}.nii.gz", channel, header)
            labels = {label: value for value, label in enumerate(("background", *label_names))}
            write_json(partial / "dataset.json", {"channel_names": dict(enumerate(channel_names)), "labels": labels})
