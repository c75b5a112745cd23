"""A contour of an unlabelled scan, copied to labelsTr in whatever format autoseg wrote it, makes a labelled case."""

import shutil

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from dicom_builders import Images, describe
from dicom_phantoms import contours
from runs import TINY

import autoseg
from autoseg.core.errors import InputError
from autoseg.data.dataset import open_dataset, read_case
from autoseg.data.drafts import is_partly_corrected
from autoseg.data.inputs import contour_extension, find_input, write_contour
from autoseg.data.sources import named_by_folder, series_ids, write_sources
from autoseg.inference.model_folder import read_card
from autoseg.io.header import ImageHeader
from autoseg.io.images import write_image
from autoseg.io.names import Channel

HEADER = ImageHeader(TINY.grid, ".nii.gz")
FILE_FORMATS = ["nifti", "slicer", "masks"]
FORMATS = [*FILE_FORMATS, "rtstruct", "seg"]


def study(folder, seed):
    image, mask = TINY.draw(seed)
    images = Images(image.astype(np.int16), patient=f"P{seed}", spacing=(4, 4), depths_mm=4 * np.arange(len(image)))
    return images.write(folder), mask


@pytest.mark.parametrize(
    ("labelled", "bare", "format"),
    [
        *((kind, "files", format) for kind in ("files", "folders") for format in FILE_FORMATS),
        *((kind, "dicom", format) for kind in ("files", "dicom") for format in FORMATS),
    ],
)
def test_a_draft_in_any_format_labels_its_scan(unbroken, tiny_dataset, tmp_path, labelled, bare, format):
    data, (name,) = tmp_path / "dataset", read_card(unbroken / "model").labels.names
    if labelled == "files":
        shutil.copytree(tiny_dataset, data)
    elif labelled == "folders":
        for seed in range(3):
            for file, array in zip(("ct", "mask"), TINY.draw(seed), strict=True):
                write_image(data / f"p{seed}" / f"{file}.nii.gz", array, HEADER)
        describe(data, labels={name: 1})
    else:
        images, mask = study(data / "first", 0)
        images.rtstruct(data / "first" / "structures.dcm", **{name: contours(images, mask)})
        describe(data, labels=[name])
    for seed in (50, 51):
        if bare == "files":
            write_image(data / "imagesUnlabelled" / f"bare{seed}_0000.nii.gz", TINY.draw(seed)[0], HEADER)
        else:
            study(data / "imagesUnlabelled" / f"bare{seed}", seed)
    before = open_dataset(data)
    draft, other = autoseg.predict(unbroken, data / "imagesUnlabelled", tmp_path / "drafts", format=format)
    (data / "labelsTr").mkdir(exist_ok=True)
    shutil.move(draft.path, data / "labelsTr")

    after = open_dataset(data)
    (case,) = {each.id for each in after.cases} - {each.id for each in before.cases}
    assert case == draft.case and [each.id for each in after.unlabelled] == [other.case]
    scan, label_map = read_case(after, next(each for each in after.cases if each.id == case))
    assert label_map.any() and scan.automatic_labels, "the mark in the file matches only the very voxels written"
    assert not is_partly_corrected(next(each for each in after.cases if each.id == case), after.labels)


@pytest.mark.parametrize("change", ["none", "redrawn", "emptied"])
@pytest.mark.parametrize("format", ["slicer", "masks", "rtstruct"])
def test_one_corrected_structure_among_untouched_ones_is_the_users_work(tmp_path, format, change):
    boxes = {"a": np.s_[1:3, 2:5, 2:5], "b": np.s_[3:5, 5:8, 5:8]}
    own = Images().write(tmp_path / "first").rtstruct(tmp_path / "rs", **boxes)
    describe(tmp_path, labels={"a": 1, "b": 2}, channel_names=["CT"], absent="empty")
    data = open_dataset(tmp_path)
    (case,) = data.cases
    (scan, label_map), path = read_case(data, case), tmp_path / "labelsTr" / (case.id + contour_extension(case, format))
    (path if format == "masks" else path.parent).mkdir(parents=True)
    write_contour(path, format, label_map, case, scan, data.labels, ())
    own.unlink()
    Images(patient="other").write(tmp_path / "other").rtstruct(tmp_path / "other" / "rs", **boxes)
    if change != "none" and format == "rtstruct":
        edited = pydicom.dcmread(path)
        del edited.ROIContourSequence[1].ContourSequence[change == "redrawn" :]
        edited.save_as(path)
    elif change != "none":
        image = sitk.ReadImage(file := path / "b.nii.gz" if format == "masks" else path)
        for index in np.argwhere(sitk.GetArrayFromImage(image) == 1 + (format == "slicer"))[change == "redrawn" :]:
            image[index[::-1].tolist()] = 0
        sitk.WriteImage(image, file)
    data = open_dataset(tmp_path)
    case = next(each for each in data.cases if each.id == case.id)
    assert read_case(data, case)[0].automatic_labels and is_partly_corrected(case, data.labels) == (change != "none")


def test_a_mask_of_a_study_that_has_structures_is_refused_rather_than_passed_over(tmp_path):
    images, mask = study(tmp_path / "first", 0)
    images.rtstruct(tmp_path / "first" / "structures.dcm", tumour=contours(images, mask))
    write_image(tmp_path / "labelsTr" / f"{open_dataset(tmp_path).cases[0].id}.nii.gz", mask, HEADER)
    with pytest.raises(InputError, match="has an RTSTRUCT or SEG file too"):
        open_dataset(tmp_path)


def test_a_draft_that_is_named_after_its_folder_labels_its_scan_beside_its_sources(unbroken, tmp_path):
    data, (name,) = tmp_path / "dataset", read_card(unbroken / "model").labels.names
    images, mask = study(data / "first", 0)
    images.rtstruct(data / "first" / "structures.dcm", **{name: contours(images, mask)})
    study(data / "imagesUnlabelled" / "second", 1)
    (bare,) = open_dataset(data).unlabelled
    autoseg.predict(unbroken, data / "imagesUnlabelled", tmp_path / "drafts", format="slicer", folder_names=True)
    shutil.copytree(tmp_path / "drafts", data / "labelsTr")
    assert {case.id: case.label.name for case in open_dataset(data).cases}[bare.id] == "second.seg.nrrd"


def test_a_folder_name_that_passes_to_another_series_leads_to_that_one(tmp_path):
    ids = []
    for number in range(2):
        study(tmp_path / str(number) / "P1", number)
        cases = find_input(tmp_path / str(number), [Channel.named("CT")]).cases
        write_sources(tmp_path, named_by_folder(cases, tmp_path / str(number)))
        ids.append(cases[0].id)
    assert ids[0] != ids[1] and series_ids(tmp_path) == {"P1": ids[1]}
