"""Structures in a file each, in 4D masks and in DICOM: one set of rules for names, overlaps and absence."""

import json
import zipfile

import numpy as np
import pytest
import SimpleITK as sitk
from dataset_builders import placed
from dicom_builders import VOXELS, Images, filled, read_all
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from study_builders import APART, CTV, GTV, study

import autoseg
from autoseg.core.errors import InputError
from autoseg.core.geometry import Grid, Volume
from autoseg.data.dataset import find_test_cases, open_dataset, read_case
from autoseg.data.mask_pairing import compare_cases
from autoseg.evaluation.comparison import score_pairs
from autoseg.evaluation.tolerance import tolerances_of
from autoseg.io import regrid
from autoseg.io.description import Description
from autoseg.io.viewers import SLICER_TABLE, colour_tables

ACROSS = np.s_[3:6, 5:11, 0:7]
EMPTY = np.zeros(VOXELS.shape, bool)


def save(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, path)


def as_files(root, patient, boxes, crop=False):
    save(root / patient / "ct.nii.gz", placed(VOXELS.astype(np.int16)))
    (root / patient / "masks").mkdir(exist_ok=True)
    for name, box in boxes.items():
        image = placed(255 * filled(box).astype(np.uint8))
        save(root / patient / "masks" / f"{name}.nii.gz", image[box[::-1]] if crop else image)


def as_cropped_files(root, patient, boxes):
    as_files(root, patient, boxes, crop=True)


def as_rtstruct(root, patient, boxes):
    study(root, patient, **boxes)


def as_segments(root, patient, boxes):
    image = sitk.Compose([placed(filled(box).astype(np.uint8)) for box in boxes.values()])
    for index, name in enumerate(boxes):
        for key, value in (("Name", name), ("Layer", index), ("LabelValue", 1)):
            image.SetMetaData(f"Segment{index}_{key}", str(value))
    save(root / "imagesTr" / f"{patient}_0000.nii.gz", placed(VOXELS.astype(np.int16)))
    save(root / "labelsTr" / f"{patient}.seg.nrrd", image)


def as_4d(root, patient, volumes):
    save(root / "imagesTr" / f"{patient}_0000.nii.gz", placed(VOXELS.astype(np.int16)))
    save(root / "labelsTr" / f"{patient}.nii.gz", sitk.JoinSeries([placed(each.astype(np.uint8)) for each in volumes]))


def described(root, **description):
    (root / "dataset.json").write_text(json.dumps(description))
    return root


def masks_read(root, **description):
    """Each case's masks in the order of the labels. The cases with most voxels come first, as DICOM's ids vary."""
    dataset = open_dataset(described(root, **description))
    maps = [read_case(dataset, case)[1] for case in dataset.cases]
    return sorted(([label.mask(each) for label in dataset.labels.labels] for each in maps), key=np.sum, reverse=True)


def masks_of(*boxes):
    return [filled(box).astype(bool) if box else EMPTY for box in boxes]


every_form = pytest.mark.parametrize("write", [as_files, as_cropped_files, as_rtstruct, as_segments])


@every_form
def test_names_and_patterns_match_in_any_case_and_overlaps_lose_no_voxel(tmp_path, write):
    write(tmp_path, "a", {"GTV": GTV, "CTV_1": CTV, "cord": ACROSS, "couch": APART})
    write(tmp_path, "b", {"Cord": APART, "ctv_high": CTV, "gtv": ACROSS})
    read = masks_read(tmp_path, labels={"GTV": 1, "CTV": "CTV_*", "Cord": 3})
    np.testing.assert_equal(read, [masks_of(GTV, CTV, ACROSS), masks_of(ACROSS, CTV, APART)])


@every_form
def test_several_matches_are_refused_unless_joined(tmp_path, write):
    write(tmp_path, "a", {"node_1": GTV, "node_2": APART})
    with pytest.raises(InputError, match=r"'node_1', 'node_2' all match the label nodes.*merge"):
        masks_read(tmp_path, labels={"nodes": "node_*"})
    read = masks_read(tmp_path, labels={"nodes": "node_*"}, rois={"nodes": {"merge": True}})
    np.testing.assert_equal(read, [[np.logical_or(*masks_of(GTV, APART))]])


@every_form
def test_a_lacking_structure_is_refused_until_absent_says_what_it_means(tmp_path, write):
    write(tmp_path, "a", {"GTV": GTV, "node": APART})
    write(tmp_path, "b", {"GTV": GTV})
    labels, both = ["GTV", "node"], [masks_of(GTV, APART), masks_of(GTV, None)]
    for description in ({}, {"absent": "unknown", "rois": {"node": {"absent": "refuse"}}}):
        with pytest.raises(InputError, match=r"no contour of node; it holds 'GTV'.*\"absent\": \"unknown\""):
            masks_read(tmp_path, labels=labels, **description)
    np.testing.assert_equal(masks_read(tmp_path, labels=labels, absent="exclude"), both[:1])
    np.testing.assert_equal(masks_read(tmp_path, labels=labels, absent="empty"), both)
    np.testing.assert_equal(masks_read(tmp_path, labels=labels, absent="unknown", rois={"node": {"merge": True}}), both)
    dataset = open_dataset(tmp_path)
    assert dataset.labels.known([5, 0]).tolist() == [True, False] and not dataset.labels.regions
    with pytest.raises(InputError, match=r"matches the label lymph.*'node'"):
        masks_read(tmp_path, labels=["GTV", "lymph"], absent="unknown")


@every_form
@pytest.mark.parametrize("is_declared", [True, False])
@pytest.mark.parametrize("names", [["Spinal Cord", "spinal_cord", "SpinalCord"], ["PTV70", "PTV_70", "ptv 70"]])
def test_a_structure_with_other_separators_is_not_taken_for_absent(tmp_path, write, is_declared, names):
    for patient, name in zip("abc", names, strict=True):
        write(tmp_path, patient, {"GTV": GTV, name: APART})
    labels = ["GTV", names[0]] if is_declared else None
    np.testing.assert_equal(masks_read(tmp_path, labels=labels, absent="Empty"), [masks_of(GTV, APART)] * 3)


def test_a_files_name_may_have_other_separators_unless_it_is_another_labels(tmp_path):
    as_files(tmp_path, "a", {"PTV_1": GTV, "Left-Lung": APART})
    read = masks_read(tmp_path, labels=["PTV 1", "PTV_1", "Left Lung"], rois={"PTV 1": {"absent": "empty"}})
    np.testing.assert_equal(read, [masks_of(None, GTV, APART)])


@every_form
def test_structures_that_were_never_drawn_together_may_overlap(tmp_path, write):
    for patient, boxes in zip("abcd", [{"GTV": GTV}, {"CTV": CTV}] * 2, strict=True):
        write(tmp_path, patient, boxes)
    labels = open_dataset(described(tmp_path, absent="unknown")).labels
    label_map = labels.paint(masks_of(GTV, CTV))
    assert sorted(labels.names) == ["CTV", "GTV"]
    np.testing.assert_equal([label.mask(label_map) for label in labels.labels], masks_of(GTV, CTV))


def test_rois_apply_to_labels_that_are_not_declared(tmp_path):
    as_files(tmp_path, "a", {"GTV": GTV, "node": APART})
    labels = open_dataset(described(tmp_path, absent="unknown", rois={"NODE": {"absent": "empty"}})).labels
    assert [label.roi.absent for label in labels.labels] == ["unknown", "empty"]
    with pytest.raises(InputError, match="rois: nodes is not among the labels: GTV, node"):
        open_dataset(described(tmp_path, rois={"nodes": {"absent": "empty"}}))


def test_thirty_structures_overlap_freely_and_are_scored_whole(tmp_path):
    masks = np.random.default_rng(0).random((30, *VOXELS.shape)) < 0.2
    as_4d(tmp_path / "data", "a", masks)
    np.testing.assert_equal(masks_read(tmp_path / "data"), [list(masks)])
    dataset = open_dataset(tmp_path / "data")
    scan, label_map = read_case(dataset, dataset.cases[0])
    scan.write(tmp_path / "predictions" / "a.nii.gz", label_map)
    described(tmp_path / "data", labels={f"s{value}": value for value in range(1, 31)})
    assert autoseg.evaluate(tmp_path / "data", tmp_path / "predictions").cases.dice.tolist() == [1] * 30


@pytest.mark.parametrize("background", ["none", "first", "last", "blank"])
@pytest.mark.parametrize("second", [APART, ACROSS, None])
def test_a_4d_mask_has_a_volume_for_each_label(tmp_path, background, second):
    masks = masks_of(GTV, second)
    rest = ~np.logical_or(*masks)
    as_4d(
        tmp_path,
        "a",
        {"none": masks, "first": [rest, *masks], "last": [*masks, rest], "blank": [EMPTY, *masks]}[background],
    )
    np.testing.assert_equal(masks_read(tmp_path, labels={"b": 41, "a": 2}), [masks])


@pytest.mark.parametrize(
    ("volumes", "cause"),
    [
        (masks_of(GTV, APART, CTV), "holds 3 volumes, but there are 2"),
        ([~masks_of(GTV)[0], *masks_of(GTV)], "holds 1 volumes and a background, but there are 2"),
        ([filled(GTV) + 2 * filled(APART), EMPTY], "volume 0 should be the mask of one structure"),
    ],
)
def test_a_4d_mask_that_does_not_fit_the_labels_is_refused(tmp_path, volumes, cause):
    as_4d(tmp_path, "a", volumes)
    with pytest.raises(InputError, match=cause):
        masks_read(tmp_path, labels={"a": 1, "b": 2})


def test_a_4d_mask_of_regions_has_a_volume_for_each_region_and_not_each_value(tmp_path):
    regions = {"labels": {"whole": [1, 2], "core": 2}, "regions_class_order": [1, 2]}
    as_4d(tmp_path, "a", masks_of(CTV, GTV))
    np.testing.assert_equal(masks_read(tmp_path, **regions), [masks_of(CTV, GTV)])
    as_4d(tmp_path, "a", masks_of(GTV, APART))
    with pytest.raises(InputError, match="the region core lies outside that of whole"):
        masks_read(tmp_path, **regions)


def test_a_list_that_starts_with_the_background_numbers_a_label_map(tmp_path):
    save(tmp_path / "imagesTr" / "a_0000.nii.gz", placed(VOXELS.astype(np.int16)))
    save(tmp_path / "labelsTr" / "a.nii.gz", placed((filled(GTV) + 2 * filled(APART)).astype(np.uint8)))
    np.testing.assert_equal(masks_read(tmp_path, labels=["background", "GTV", "node"]), [masks_of(GTV, APART)])


def test_a_channel_that_only_the_files_name_may_be_optional(tmp_path):
    for name in ("a/t1", "a/t1ce", "a/seg", "b/t1", "b/seg", "c/t1", "c/t1ce", "c/seg"):
        save(tmp_path / f"{name}.nii.gz", placed(filled(GTV).astype(np.uint8)))
    cases = open_dataset(described(tmp_path, optional_channels="T1ce")).cases
    assert [case.missing for case in cases] == [(), (1,), ()]
    with pytest.raises(InputError, match="T2 is not among the channel_names: t1, t1ce"):
        open_dataset(described(tmp_path, optional_channels="T2"))


def test_real_one_hot_labels_have_their_known_volumes(real_data, tmp_path):
    if not (archive := real_data.parent / "inputs.zip").is_file():
        pytest.skip("no inputs.zip beside AUTOSEG_TEST_DATA")
    with zipfile.ZipFile(archive) as files:
        files.extractall(tmp_path, [each for each in files.namelist() if "one_hot" in each])
    expected = json.loads((tmp_path / "inputs" / "one_hot_labels.expected.json").read_text())
    cases = autoseg.check(tmp_path / "inputs" / "one_hot_labels").fingerprint.cases.values()
    volumes = [[label.volume_ml for label in case.labels] for case in cases]
    np.testing.assert_allclose(volumes, expected["label_volumes_ml_by_case"])


def test_a_structure_file_is_checked_against_its_image_as_a_label_map_is(tmp_path):
    as_files(tmp_path, "a", {"GTV": GTV})
    save(tmp_path / "a" / "masks" / "node.nii.gz", sitk.GetImageFromArray(filled(APART).astype(np.uint8)))
    with pytest.raises(InputError, match=r"node.nii.gz seems to have lost its header"):
        masks_read(tmp_path)
    np.testing.assert_equal(masks_read(tmp_path, labels_on_image_grid=True), [masks_of(GTV, APART)])


def test_a_label_that_was_not_contoured_is_not_scored(tmp_path):
    as_files(tmp_path / "data", "a", {"GTV": GTV, "node": APART})
    as_files(tmp_path / "data", "b", {"GTV": GTV})
    for case in "ab":
        save(tmp_path / "predictions" / f"{case}.nii.gz", placed((filled(GTV) + 2 * filled(APART)).astype(np.uint8)))
    for absent, dice in (("unknown", [1, 1, 1]), ("empty", [1, 1, 1, 0])):
        described(tmp_path / "data", labels=["GTV", "node"], absent=absent)
        result = autoseg.evaluate(tmp_path / "data", tmp_path / "predictions")
        node = result.summary["statistics"]["2"]
        assert result.cases.dice.tolist() == dice
        assert (node["cases"], node["lesions_invented"]) == (len(dice) - 2, len(dice) - 3)


@pytest.mark.parametrize("folder", ["masks", "labelsTs"])
def test_absent_holds_for_a_folder_of_references_and_for_a_test_set(tmp_path, folder):
    root, boxes = tmp_path / "data", {"a/GTV": GTV, "a/node": APART, "b/GTV": GTV}
    for name, box in boxes.items():
        save(root / folder / f"{name}.nii", placed(filled(box).astype(np.uint8)))
    for case in "ab":
        save(tmp_path / "predictions" / f"{case}.nii", placed((filled(GTV) + 2 * filled(APART)).astype(np.uint8)))
        if folder == "labelsTs":
            save(root / "imagesTs" / f"{case}.nii", placed(VOXELS.astype(np.int16)))
            as_4d(root, f"trained_{case}", masks_of(GTV, APART))
    references, labels = root if folder == "labelsTs" else root / folder, {"GTV": 1, "node": 2}
    described(root, labels=labels)
    with pytest.raises(InputError, match="b has no contour of node"):
        autoseg.evaluate(references, tmp_path / "predictions")
    for absent, dice in (("exclude", [1, 1]), ("unknown", [1, 1, 1]), ("empty", [1, 1, 1, 0])):
        described(root, labels=labels, absent=absent)
        assert autoseg.evaluate(references, tmp_path / "predictions").cases.dice.tolist() == dice


@pytest.mark.parametrize("write", [as_files, as_rtstruct])
@pytest.mark.parametrize("names", [["GTV", "cord", "node"], ["node", "cord"], None])
@pytest.mark.parametrize("overlaps", [[], [{0, 2}, {1, 2}, {0, 1}, {0, 1, 2}]])
def test_a_models_label_map_is_scored_by_its_own_values_on_another_dataset(tmp_path, write, names, overlaps):
    model = Description(labels=["GTV", "cord", "node"]).label_set().allowing(map(frozenset, [{0}, {1}, {2}, *overlaps]))
    boxes = {"GTV": GTV, "cord": ACROSS if overlaps else np.s_[4:6, 8:10, 9:11], "node": APART}
    for patient in "ab":
        write(tmp_path / "data", patient, {name: boxes[name] for name in names or ["cord", "node"]})
    dataset = open_dataset(described(tmp_path / "data", labels=names))
    for case in dataset.cases:
        scan = read_case(dataset, case)[0]
        scan.write(tmp_path / "out" / f"{case.id}.nii.gz", model.paint(masks_of(*boxes.values())))
    (tmp_path / "out" / SLICER_TABLE).write_text(colour_tables(model)[SLICER_TABLE])
    if names or write is as_files:
        assert autoseg.evaluate(tmp_path / "data", tmp_path / "out").cases.dice.tolist() == [1] * 2 * len(names or "ab")
    else:
        with pytest.raises(InputError, match="unclear which to compare"):
            autoseg.evaluate(tmp_path / "data", tmp_path / "out")


@pytest.mark.parametrize("others", [0, 60])
def test_a_test_cases_structures_overlap_as_no_training_cases_did(tmp_path, others):
    root, names = tmp_path / "data", ["GTV", "cord", *(f"rib{number}" for number in range(others))]
    as_files(root / "train", "a", {"GTV": GTV, "cord": APART})
    as_files(root / "test", "b", {"GTV": GTV, "cord": ACROSS})
    patterns = {"images": "/{case}/ct", "labels": "/{case}/masks/{label}"}
    layout = {key: "train" + own for key, own in patterns.items()}
    layout |= {f"test_{key}": "test" + own for key, own in patterns.items()}
    dataset = open_dataset(described(root, labels=names, absent="empty", layout=layout))
    save(contour := tmp_path / "out/b.nii.gz", placed(filled(GTV).astype(np.uint8)))
    (scores,) = score_pairs(compare_cases(dataset, find_test_cases(dataset), {"b": contour}), ["b"], [2]).values()
    assert (filled(GTV) & filled(ACROSS)).any() and [each.dice for each in scores[:2]] == [1, 0]


def test_a_slicer_file_for_each_structure_is_no_label_map(tmp_path):
    for patient in ("p1", "p2"):
        save(tmp_path / patient / "ct.nrrd", placed(VOXELS.astype(np.int16)))
        for name, box in (("cord", APART), ("GTV", GTV)):
            image = placed(filled(box).astype(np.uint8))
            image.SetMetaData("Segment0_Name", name)
            save(tmp_path / patient / "structures" / f"{name}.seg.nrrd", image)
    dataset = open_dataset(described(tmp_path, labels=["cord", "GTV"]))
    assert np.array_equal(read_case(dataset, dataset.cases[0])[1], filled(APART) + 2 * filled(GTV))


def test_settings_find_their_label_in_any_spelling():
    rois = {"spinal\N{NO-BREAK SPACE}cord": {"absent": "empty"}, "GTV 1": {"absent": "exclude"}}
    labels = Description(labels=["SpinalCord", "gtv1", "GTV_11"], rois=rois).label_set()
    assert [label.roi.absent for label in labels.labels] == ["empty", "exclude", "refuse"]
    assert list(tolerances_of(labels.names, 2, {"spinal_cord": 1, "GTV-11": 3}).values()) == [1, 2, 3]
    with pytest.raises(ValueError, match="name one label"):
        Description(labels=["SpinalCord", "gtv1"], rois=rois | {"spinalcord": {}})


def test_an_experiment_keeps_the_values_that_it_gave_to_overlaps(tmp_path):
    as_files(tmp_path, "a", {"GTV": GTV, "cord": ACROSS})
    declared = Description(labels=["GTV", "cord"]).label_set()
    members = [{"members": (1, 9)}, {"members": (2, 9)}]
    labels = tuple(label.model_copy(update=own) for label, own in zip(declared.labels, members, strict=True))
    planned = declared.model_copy(update={"labels": labels, "regions": True})
    assert open_dataset(described(tmp_path, labels=["GTV", "cord"]), planned).labels == planned
    assert open_dataset(described(tmp_path, labels=["GTV", "cord"], absent="empty"), planned).labels != planned


@pytest.mark.parametrize("channels", [["CT", "PET"], ["PET", "CT"]])
def test_a_dicom_case_may_lack_an_optional_channel(tmp_path, channels):
    for patient in "ab":
        study(tmp_path, patient)
    Images(modality="PT", patient="a").write(tmp_path / "a" / "pet")
    with pytest.raises(InputError, match="optional_channels"):
        read_all(tmp_path, channel_names=channels)
    read = read_all(tmp_path, channel_names=channels, optional_channels=["pet"])[1]
    pet = channels.index("PET")
    assert sorted((scan.missing, scan.channels[pet].any()) for scan, _ in read) == [((), True), ((pet,), False)]
    for scan, label_map in read:
        assert np.array_equal(scan.channels[1 - pet], VOXELS) and np.array_equal(label_map, filled(GTV))


@given(st.integers(0, 1000))
def test_resampling_within_a_masks_box_equals_resampling_it_all(seed):
    random = np.random.default_rng(seed)
    codes = np.array([0, 1, 2**63 + 1], np.uint64)
    numbers = np.pad(random.integers(3, size=(3, 4, 5)), random.integers(3, size=(3, 2)))
    own, other = Grid.canonical(numbers.shape, (1, 1, 1)), Grid.canonical((7, 8, 9), random.uniform(0.4, 2, 3))
    other.affine[:3] += random.normal(0, (0.1, 0.1, 0.1, 2), (3, 4))
    matrix = other.index_map(own)
    matrix[:3, 3] += 1e-3
    expected = ndimage.affine_transform(numbers, matrix, output_shape=other.shape, order=0, mode="grid-constant")
    assert np.array_equal(regrid.resample_mask(Volume(codes[numbers], own), other), codes[expected])
