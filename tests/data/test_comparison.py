"""RTSTRUCT and SEG on either side of an evaluation."""

import numpy as np
import pytest
import SimpleITK as sitk
from dicom_builders import Images, describe, edit, filled, only_case, unzipped

import autoseg
from autoseg.core.errors import InputError
from autoseg.data.inputs import write_contour
from autoseg.data.mask_files import involves_dicom
from autoseg.data.mask_pairing import compare
from autoseg.data.sources import write_sources
from autoseg.io.description import Description
from autoseg.runtime.tables import read_csv

TRUE, FOUND, WIDE = np.s_[2:5, 4:7, 5:8], np.s_[3:6, 4:7, 5:9], np.s_[1:4, 2:10, 3:11]


def put(folder, kind, images, **boxes):
    """The boxes as one file of that kind, named after its series' case."""
    case, scan = only_case(images.paths[0])
    if kind == "rtstruct":
        return images.rtstruct(folder / f"{case.id}.dcm", **boxes)
    labels = Description(labels=list(boxes)).label_set()
    mask = labels.paint(map(filled, boxes.values()))
    path = folder / (case.id + (".dcm" if kind == "seg" else ".nii.gz"))
    write_contour(path, kind, mask, case, scan, labels, [])
    if kind == "nifti":
        sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage(path), "SRA"), path)
    else:
        edit(path, unmarked, Manufacturer="an editor", SeriesDescription="")
    return path


def unmarked(segmentation):
    for segment in segmentation.SegmentSequence:
        segment.SegmentAlgorithmType = "MANUAL"
        del segment.SegmentDescription, segment.SegmentAlgorithmName


def masks(references, predictions, labels=None):
    assert involves_dicom(references, predictions)
    comparison = compare(references, predictions, labels and Description(labels=labels).label_set())
    (case,) = (case for case, pair in comparison.pairs.items() if pair.prediction)
    *sides, own, grid = comparison.read(case)
    assert grid.spacing_mm == pytest.approx((2.5, 1.1, 0.8))
    return [[label.mask(side) for label in own.labels] for side in sides]


@pytest.mark.parametrize("predicted", ["rtstruct", "seg", "nifti"])
@pytest.mark.parametrize("reference", ["rtstruct", "seg", "nifti"])
def test_any_two_formats_meet_on_one_grid(tmp_path, reference, predicted):
    # With an image file on one side, no series is needed.
    images = Images().write(tmp_path / ("elsewhere" if "nifti" in (reference, predicted) else "r"))
    files = put(tmp_path / "r", reference, images, GTV_Mass=TRUE), put(tmp_path / "p", predicted, images, GTV=FOUND)
    if reference == predicted == "nifti":
        assert not involves_dicom(tmp_path / "r", tmp_path / "p")
        return
    for sides in ((tmp_path / "r", tmp_path / "p"), files):
        assert np.array_equal(masks(*sides), [[filled(TRUE)], [filled(FOUND)]])


def test_rois_are_compared_by_name_and_may_overlap_in_any_way(tmp_path):
    images = Images().write(tmp_path / "r")
    put(tmp_path / "r", "rtstruct", images, Body=np.s_[0:8, 0:12, 0:14], GTV=TRUE, CTV=WIDE, node=FOUND)
    put(tmp_path / "p", "rtstruct", images, ctv=TRUE, node=[], gtv=FOUND)
    expected = [[filled(TRUE), filled(WIDE), filled(FOUND)], [filled(FOUND), filled(TRUE), filled()]]
    assert np.array_equal(masks(tmp_path / "r", tmp_path / "p"), expected)


@pytest.mark.parametrize("labels", [None, ["Spinal Cord", "GTV"]])
def test_the_two_sides_may_space_a_name_differently(tmp_path, labels):
    images = Images().write(tmp_path / "r")
    put(tmp_path / "r", "rtstruct", images, **{"Spinal Cord": TRUE, "GTV": WIDE})
    (tmp_path / "p").mkdir()
    put(tmp_path / "p", "rtstruct", images, spinal_cord=FOUND, GTV=WIDE)
    expected = [[filled(TRUE), filled(WIDE)], [filled(FOUND), filled(WIDE)]]
    assert np.array_equal(masks(tmp_path / "r", tmp_path / "p", labels), expected)


def test_unclear_names_are_refused_until_labels_settle_them(tmp_path):
    images = Images().write(tmp_path / "r")
    put(tmp_path / "r", "rtstruct", images, Body=WIDE, GTV_Mass=TRUE)
    put(tmp_path / "p", "rtstruct", images, tumour=FOUND, node=WIDE)
    with pytest.raises(InputError, match="'Body', 'GTV_Mass', and it is unclear"):
        masks(tmp_path / "r", tmp_path / "p")
    with pytest.raises(InputError, match="No prediction has an ROI GTV_Mass"):
        masks(tmp_path / "r", tmp_path / "p", ["GTV_Mass"])
    assert np.array_equal(masks(tmp_path / "r", tmp_path / "p", {"tumour": "GTV*"}), [[filled(TRUE)], [filled(FOUND)]])


def test_the_images_are_found_through_sources_csv(tmp_path):
    images = Images().write(tmp_path / "archive")
    put(tmp_path / "r", "rtstruct", images, GTV=TRUE)
    put(tmp_path / "p", "rtstruct", images, GTV=FOUND)
    with pytest.raises(InputError, match="no voxel grid"):
        masks(tmp_path / "r", tmp_path / "p")
    write_sources(tmp_path / "p", [only_case(tmp_path / "archive")[0]])
    assert np.array_equal(masks(tmp_path / "r", tmp_path / "p"), [[filled(TRUE)], [filled(FOUND)]])


def test_a_prediction_of_another_series_is_never_scored(tmp_path):
    first, second = (Images().write(tmp_path / "r") for _ in "12")
    sides = put(tmp_path / "r", "rtstruct", first, GTV=TRUE), put(tmp_path / "p", "rtstruct", second, GTV=TRUE)
    with pytest.raises(InputError, match=r"Nothing in .* belongs to the series of a reference"):
        masks(*sides)


def test_a_dataset_gives_its_own_cases_and_patients(tmp_path):
    first, second, excluded = (Images().write(tmp_path / "r" / name) for name in "abc")
    for name, images in zip("abc", (first, second, excluded), strict=True):
        put(tmp_path / "r" / name, "rtstruct", images, GTV=TRUE)
    put(tmp_path / "p", "seg", first, GTV=FOUND)
    comparison = compare(describe(tmp_path / "r", exclude=["c"]), tmp_path / "p", None)
    assert sorted(pair.prediction is None for pair in comparison.pairs.values()) == [False, True]
    assert len(set(comparison.patients.values())) == 1 and first.patient not in repr(comparison.patients)


def test_declared_patients_count_in_an_evaluation_too(tmp_path):
    series = [Images(patient=name).write(tmp_path / "r" / name) for name in "ab"]
    for images in series:
        put(tmp_path / "r" / images.patient, "rtstruct", images, GTV=TRUE)
    ids = sorted(put(tmp_path / "p", "rtstruct", images, GTV=FOUND).stem for images in series)
    comparison = compare(describe(tmp_path / "r", patients={"MRN-1": ids}), tmp_path / "p", None)
    assert comparison.patients == dict.fromkeys(ids, ids[0])


def test_folders_may_mix_all_formats(tmp_path):
    kinds = ["rtstruct", "seg", "nifti"]
    for reference, predicted in zip(kinds, kinds[1:] + kinds[:1], strict=True):
        images = Images().write(tmp_path / "archive" / reference)
        put(tmp_path / "r", reference, images, GTV=TRUE)
        put(tmp_path / "p", predicted, images, GTV=FOUND)
        write_sources(tmp_path / "p", [only_case(images.paths[0])[0]])
    cases = autoseg.evaluate(tmp_path / "r", tmp_path / "p").cases
    assert cases["dice"].tolist() == pytest.approx([2 * 18 / (27 + 36)] * 3)


@pytest.mark.parametrize(("outer", "with_series"), [(np.s_[1:7, 2:10, 3:11], False), (WIDE, True)])
def test_an_image_file_has_the_overlaps_of_the_reference_rois(tmp_path, outer, with_series):
    images = Images().write(tmp_path / ("r" if with_series else "archive"))
    name = put(tmp_path / "r", "rtstruct", images, GTV=TRUE, CTV=outer).stem
    values = filled(TRUE) + 2 * filled(outer) if with_series else 2 * filled(outer) - filled(TRUE)
    only_case(images.paths[0])[1].write(tmp_path / "p" / f"{name}.nii", values.astype(np.uint8))
    describe(tmp_path / "r", labels=["GTV", "CTV"])
    assert autoseg.evaluate(tmp_path / "r", tmp_path / "p").cases["dice"].tolist() == [1, 1]


def test_a_cropped_image_file_hides_no_part_of_a_contour(tmp_path):
    images = Images().write(tmp_path / "archive")
    reference = put(tmp_path / "r", "nifti", images, GTV=TRUE)
    sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage(reference), "LPS")[5:8, 4:7, :], reference)
    with pytest.raises(InputError, match="reaches beyond the mask"):
        masks(reference, put(tmp_path / "p", "rtstruct", images, GTV=WIDE))


def test_two_segs_need_no_images(tmp_path):
    images = Images().write(tmp_path / "archive")
    put(tmp_path / "r", "seg", images, GTV=TRUE)
    put(tmp_path / "p", "seg", images, GTV=FOUND)
    assert np.array_equal(masks(tmp_path / "r", tmp_path / "p"), [[filled(TRUE)[2:6]], [filled(FOUND)[2:6]]])


@pytest.mark.parametrize("turned", [False, True])
def test_a_real_seg_scores_as_its_nrrd(real_data, tmp_path, command, turned):
    data = unzipped(real_data, "dcmqi_seg", tmp_path) / "data"
    reference, prediction = (data / "liver.dcm", data / "liver_seg.nrrd")[:: -1 if turned else 1]
    assert command("evaluate", "-r", reference, "-p", prediction, "-o", tmp_path / "scores").code == 0
    assert [float(row["dice"]) for row in read_csv(tmp_path / "scores" / "cases.csv")] == [1]


def test_a_reference_that_lacks_a_label_is_left_out_on_request_and_no_score_lands_in_the_dataset(tmp_path):
    for name in ("GTV", "Body"):
        images = Images().write(tmp_path / name)
        put(tmp_path / "r", "rtstruct", images, **{name: TRUE})
        put(tmp_path / "p", "nifti", images, GTV=TRUE)
    describe(tmp_path / "r", labels=["GTV"], rois={"GTV": {"absent": "exclude"}})
    assert autoseg.evaluate(tmp_path / "r", tmp_path / "p").cases["dice"].tolist() == [1]
    with pytest.raises(InputError, match="lies in a dataset"):
        autoseg.evaluate(tmp_path / "r", tmp_path / "p", tmp_path / "r" / "scores")


def test_each_prediction_may_spell_an_roi_its_own_way(tmp_path):
    for name in ("GTV", "GTV_primary", "Body"):
        images = Images().write(tmp_path / "images" / name)
        put(tmp_path / "r", "nifti", images, GTV=TRUE)
        put(tmp_path / "p", "rtstruct", images, **{name: TRUE})
    describe(tmp_path / "r", labels={"GTV": ["GTV", "GTV_primary"]})
    assert sorted(autoseg.evaluate(tmp_path / "r", tmp_path / "p").cases["dice"]) == [0, 1, 1]


@pytest.mark.parametrize("file_name", ["1-1.dcm", "SEG.{}.dcm"])
def test_file_names_that_repeat_or_hold_the_patient_id_name_no_case(tmp_path, file_name):
    for patient in ("MRN-1", "MRN-2"):
        images = Images(patient=patient).write(tmp_path / "images" / patient)
        for side in "rp":
            path = put(tmp_path / side / patient, "seg", images, GTV=TRUE)
            path.rename(path.with_name(file_name.format(patient)))
    cases = autoseg.evaluate(tmp_path / "r", tmp_path / "p").cases
    assert cases["dice"].tolist() == [1, 1] and cases["case"].str.fullmatch("SEG_[0-9a-f]{12}").all()
