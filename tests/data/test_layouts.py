"""Folders as people keep them. Each file's voxels say what it is, so that a wrong pairing shows."""

import json
import re
import zipfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from dataset_builders import MASK, build, files, placed
from dicom_builders import Images, describe
from PIL import Image

import autoseg
from autoseg.core.errors import InputError
from autoseg.data.cases import read_scan
from autoseg.data.dataset import find_test_cases, open_dataset, read_case
from autoseg.data.inputs import find_input
from autoseg.io.names import Channel

PEOPLE = (1, 2, 3)
LABELS = {"background": 0, "GTV": 1, "Parotid_L": 2}


def label_map(person):
    return np.roll(MASK, person, axis=2) + 2 * np.roll(MASK, person + 6, axis=2)


def fill(root, scans, masks, description=None, people=PEOPLE):
    """Write the files, with # for the person's number. One mask is a label map, and two are a structure each."""
    for person in people:
        contents = {name: np.full(MASK.shape, 10 * person + index, np.int16) for index, name in enumerate(scans)}
        for value, name in enumerate(masks, 1):
            contents[name] = label_map(person) if len(masks) == 1 else (label_map(person) == value).astype(np.uint8)
        named = {name if name.endswith("nrrd") else f"{name}.nii": voxels for name, voxels in contents.items()}
        build(root, {name.replace("#", str(person)): placed(voxels) for name, voxels in named.items()}, description)
    return root


def assert_read(dataset, ids):
    assert [case.id for case in dataset.cases] == [ids.replace("#", str(person)) for person in PEOPLE]
    for person, case in zip(PEOPLE, dataset.cases, strict=True):
        scan, read = read_case(dataset, case)
        assert [each.max() for each in scan.channels] == [10 * person + i for i in range(len(dataset.channels))]
        assert np.array_equal(read, label_map(person))


def stated(text):
    return [json.loads(f"{{{found}}}") for found in re.findall(r'"layout": \{"images.*?["\]}]\}(?=;|$)', text, re.M)]


BIDS = "sub-0#/ses-a/anat/sub-0#_ses-a"
LAYOUTS = [
    ("T1 FLAIR", "P#/P#_t1 P#/P#_flair", "P#/P#_seg", "P#"),
    ("T1ce T1 T2-FLAIR T2", "B-#/B-#-t1c B-#/B-#-t1n B-#/B-#-t2f B-#/B-#-t2w", "B-#/B-#-seg", "B-#"),
    ("T1 T1Gd", "U#_nifti/U#_T1 U#_nifti/U#_T1c", "U#_nifti/U#_tumor_segmentation", "U#_nifti"),
    ("CT", "case_#/imaging", "case_#/segmentation", "case_#"),
    ("CT", "P#/planning", "P#/Mask", "P#"),
    ("CT", "P#/P#", "P#/P#_gt", "P#"),
    ("CT", "pt#/ct", "pt#/segmentations/gtv pt#/segmentations/PAROTID_L", "pt#"),
    ("CT PET", "P#/CT P#/SUV", "P#/GTV P#/Parotid_L", "P#"),
    ("CT", "P#/image", "P#/mask_GTV P#/mask_Parotid_L", "P#"),
    ("CT", "P#/IMAGES/P#_ct", "P#/STRUCTURES/P#_GTV P#/STRUCTURES/P#_Parotid_L", "P#"),
    ("CT PET", "P#/pre/CTres P#/pre/SUV", "P#/pre/SEG", "P#_pre"),
    ("MRI", "p#/p#_frame01", "p#/p#_frame01_gt", "p#_frame01"),
    ("CT", "images/volume-#", "masks/segmentation-#", "#"),
    ("CT", "images/p#", "labels/p#_mask", "p#"),
    ("CT", "img/img000#", "label/label000#", "000#"),
    ("CT", "scans/scan_#", "gt/scan_#", "scan_#"),
    ("CT", "images/liver_p#_orig", "masks/outline_p#", "p#"),
    ("CT", "images/p#", "masks/p#_drawn", "p#"),
    ("T1_post T1", "images/p_#_t1_post images/p_#_t1", "masks/p_#_seg", "p_#"),
    ("T1 FLAIR", "train_images/t1_p# train_images/flair_p#", "train_labels/p#", "p#"),
    ("T2 ADC", "t2/p# adc/p#", "masks/p#", "p#"),
    ("CT", "images/p#", "masks/p#/GTV masks/p#/Parotid_L", "p#"),
    ("CT", "images/p#", "masks/GTV/p# masks/Parotid_L/p#", "p#"),
    ("CT", "images/p#", "masks/p#_GTV masks/p#_Parotid_L", "p#"),
    ("CT PET", "imagesTr/CHUM-#__CT imagesTr/CHUM-#__PT", "labelsTr/CHUM-#", "CHUM-#"),
    ("CT", "imagesTr/p#_0000", "labelsTr/p#/GTV labelsTr/p#/Parotid_L", "p#"),
    ("CT", "train_#_image", "train_#_label", "train_#"),
    ("CT", "volume-c19-#_ct", "volume-c19-#_seg", "volume-c19-#"),
    ("CT", "p#", "labels/final/p#", "p#"),
    ("CT", "imagesTr/liver#", "labelsTr/outline#", "#"),
    ("CT", "data/train/images/p#", "data/train/masks/p#", "p#"),
    ("CT", "images/train/p#", "masks/train/p#", "p#"),
    ("CT", "rawdata/sub-#/sub-#_ct", "derivatives/sub-#/sub-#_seg-vert_msk", "sub-#"),
    ("CT", "P#/planning/ct", "P#/rt/drawn/GTV P#/rt/drawn/Parotid_L", "P#"),
    ("CT PET", "P#/P#_ct P#/P#_pet", "P#/P#_ct_mask", "P#"),
    ("T2 T1", "P#/t2/image P#/t1/image", "P#/seg/mask", "P#"),
    ("T2 T1", "P#/T2/P#_T2 P#/T1/P#_T1", "P#/P#_seg", "P#"),
    ("T1 T2", "P#/t1 P#/t2", "masks/P#", "P#"),
    ("T1", f"{BIDS}_space-MNI_T1w", f"{BIDS}_space-MNI_label-L_desc-lesion_mask", "sub-0#_ses-a"),
    ("CT", "Task01/p#", "Task01/p#_seg", "p#"),
    ("CT", "Case0#", "Case0#_segmentation", "Case0#"),
    ("CT", "volume-#", "segmentation-#", "#"),
    ("CT", "data/P#/ct", "data/P#/seg", "P#"),
    ("CT", "imagesTr/case_#_0000", "labelsTr/Case-00#", "case_#"),
    ("CT", "images/img#", "labels/label00#", "#"),
    ("CT", "images/P#/visit1", "masks/P#/visit1", "P#_visit1"),
    ("CT", "P#/ct", "P#/gtv P#/parotid-l", "P#"),
    ("T2 ADC", "images/1#/1#_70#_t2w images/1#/1#_70#_adc images/1#/1#_70#_sag", "labels/1#_70#", "1#_70#"),
    ("T2 T1", "P#/t2/#_tse P#/t1/x#0_mprage", "P#/seg", "P#"),
    ("T1 FLAIR", f"{BIDS}_T1w {BIDS}_acq-x_FLAIR", f"derivatives/manual/{BIDS}_desc-tumour_dseg", "sub-0#_ses-a"),
    ("T2", "rawdata/sub-#/anat/sub-#_T2w", "derivatives/sub-#/sub-#_msk", "sub-#"),
    (
        "T1w",
        "sub-#/anat/sub-#_T1w",
        "derivatives/l/sub-#/anat/sub-#_label-GTV_mask derivatives/l/sub-#/anat/sub-#_label-Parotid_L_mask",
        "sub-#",
    ),
]


@pytest.mark.parametrize(("channels", "scans", "masks", "ids"), LAYOUTS, ids=[f"{a[1]} {a[2]}" for a in LAYOUTS])
def test_a_layout_is_recognised_restated_predicted_on_and_scored(tmp_path, channels, scans, masks, ids):
    description = {"channel_names": channels.split(), "labels": LABELS}
    root = fill(tmp_path / "d", scans.split(), masks.split(), description)
    dataset = open_dataset(root)
    assert_read(dataset, ids)
    found = find_input(root, Channel.each_named(dataset.channels)).cases
    assert [(case.id, case.images) for case in found] == [(case.id, case.images) for case in dataset.cases]
    build(tmp_path / "p", {f"{ids.replace('#', '2')}.nii": placed(label_map(2))})
    scores = autoseg.evaluate(root, tmp_path / "p", predicted_only=True).cases
    assert scores["dice"].tolist() == [1, 1]
    assert autoseg.evaluate(root, root).cases["dice"].tolist() == [1] * 6
    (lines,) = stated(dataset.layout)
    assert open_dataset(build(root, {}, description | lines)).cases == dataset.cases


@pytest.mark.parametrize(
    ("scans", "masks", "channels", "labels"),
    [
        ("P#/P#_flair P#/P#_t1", "P#/P#_seg", "flair t1", "label_1 label_2"),
        ("P#/imaging", "P#/segmentation", "channel_0", "label_1 label_2"),
        ("P#/ct", "P#/structures/GTV P#/structures/Parotid_L", "ct", "GTV Parotid_L"),
        ("P#/ct", "P#/GTV P#/Parotid_L", "ct", "GTV Parotid_L"),
    ],
)
def test_without_a_description_the_files_name_channels_and_labels(tmp_path, scans, masks, channels, labels):
    dataset = open_dataset(fill(tmp_path, scans.split(), masks.split()))
    assert_read(dataset, "P#")
    assert (list(dataset.channels), dataset.labels.names) == (channels.split(), labels.split())


@pytest.mark.parametrize("name", ["folder_per_patient", "images_and_masks"])
def test_real_scans_in_other_layouts_have_their_known_volumes(real_data, tmp_path, name):
    if not (archive := real_data.parent / "inputs.zip").is_file():
        pytest.skip("no inputs.zip beside AUTOSEG_TEST_DATA")
    with zipfile.ZipFile(archive) as members:
        members.extractall(tmp_path, [each for each in members.namelist() if name in each])
    expected = json.loads((tmp_path / "inputs" / f"{name}.expected.json").read_text())["label_volumes_ml_by_case"]
    cases = autoseg.check(tmp_path / "inputs" / name).fingerprint.cases.values()
    np.testing.assert_allclose([[label.volume_ml for label in case.labels] for case in cases], expected)


def test_other_files_in_a_patients_folder_are_named_and_not_used(tmp_path):
    fill(
        tmp_path, ["P#/t1", "P#/t1ce", "P#/dose", "P#/t1_brain_mask"], ["P#/seg"], {"modality": "T1", "labels": LABELS}
    )
    (tmp_path / "P1/screenshot.png").write_bytes(b"x")
    assert_read(dataset := open_dataset(tmp_path), "P#")
    assert "not used: P1/dose.nii, P1/t1_brain_mask.nii, P1/t1ce.nii" in dataset.layout


@pytest.mark.parametrize("aid", ["couch_mask", "mask_brain", "auto_seg"])
def test_a_mask_that_names_no_label_is_not_preferred_to_a_file_that_may_be_one(tmp_path, aid):
    fill(tmp_path, ["P#/ct", "P#/drawing"], [f"P#/{aid}"], {"channel_names": ["CT"], "labels": LABELS})
    with pytest.raises(InputError, match="no known layout fits"):
        open_dataset(tmp_path)
    for path in tmp_path.glob(f"*/{aid}.nii"):
        path.rename(path.with_stem("tumour_mask"))
    assert_read(open_dataset(tmp_path), "P#")


def one_structure(root, scan, mask):
    names = {f"{name.replace('#', str(person))}.nii" for person in PEOPLE for name in (scan, mask)}
    return build(root, dict.fromkeys(names, placed(MASK)), {"labels": {"GTV": 1}})


@pytest.mark.parametrize(
    ("scan", "mask"),
    [("P#/ct", "P#/Heart_mask"), ("p#", "p#_mask_Pons"), ("images/p#", "masks/p#_Heart"), ("P#/a/ct", "P#/b/seg_Pons")],
)
def test_a_lone_mask_of_another_structure_is_not_taken_for_the_label(tmp_path, scan, mask):
    with pytest.raises(InputError, match=r"is named as a mask of (heart|pons)") as refusal:
        open_dataset(one_structure(tmp_path, scan, mask))
    (lines,) = stated(str(refusal.value))
    assert len(open_dataset(build(tmp_path, {}, {"labels": {"GTV": 1}} | lines)).cases) == len(PEOPLE)


@pytest.mark.parametrize("mask", ["final_seg", "tumour_mask", "sarcoma_mask", "ct_mask", "Segmentation_2"])
def test_a_lone_mask_whose_name_says_no_other_structure_is_the_label(tmp_path, mask):
    assert open_dataset(one_structure(tmp_path, "P#/ct", f"P#/{mask}")).cases[0].label == tmp_path / f"P1/{mask}.nii"


def test_a_label_map_may_be_named_after_the_whole_of_its_parts(tmp_path):
    assert_read(open_dataset(fill(tmp_path, ["P#/ct"], ["P#/neck_mask"], {"labels": LABELS})), "P#")


def test_a_cine_series_beside_its_frames_is_no_case(tmp_path):
    for frame in ("01", "1#"):
        fill(tmp_path, [f"p#/p#_frame{frame}"], [f"p#/p#_frame{frame}_gt"])
    build(tmp_path, {f"p{n}/p{n}_4d.nii": nib.Nifti1Image(np.ones((4, 4, 4, 5)), np.eye(4)) for n in PEOPLE})
    ids = [f"p{n}_frame{frame}" for n in PEOPLE for frame in ("01", f"1{n}")]
    assert [case.id for case in open_dataset(tmp_path).cases] == ids
    assert [case.id for case in find_input(tmp_path, [Channel.named("MRI")]).cases] == ids
    with pytest.raises(InputError, match=r"p1_4d\.nii has no label"):
        open_dataset(build(tmp_path, {"p1/p1_4d.nii": placed(MASK)}))


@pytest.mark.parametrize(
    ("scan", "mask", "case"),
    [
        (f"{BIDS}_run-@_T1w", f"derivatives/labels/{BIDS}_run-@_T1w_seg", "sub-0#_ses-a_run-@"),
        ("sub-#/anat/sub-#_run-@_T1w", "derivatives/sub-#/anat/sub-#_run-@_desc-x_dseg", "sub-#_run-@"),
        ("images/P#/visit@/t1", "masks/P#/visit@", "P#_visit@"),
        ("P#/images/visit@", "P#/masks/visit@", "P#_visit@"),
    ],
)
def test_each_run_or_visit_is_a_case_of_its_patient(tmp_path, scan, mask, case):
    for run in "12":
        fill(tmp_path, [scan.replace("@", run)], [mask.replace("@", run)], {"modality": "T1w"})

    def spelt(text, person, run):
        return text.replace("#", str(person)).replace("@", run)

    dataset, runs = open_dataset(tmp_path), [(person, run) for person in PEOPLE for run in "12"]
    assert dataset.recorded_patients == {spelt(case, n, run): spelt(case, n, "1") for n, run in runs}
    paths = [[tmp_path / f"{spelt(text, *each)}.nii" for text in (scan, mask)] for each in runs]
    assert [[*each.images, each.label] for each in dataset.cases] == paths
    assert open_dataset(build(tmp_path, {}, stated(dataset.layout)[0] | {"modality": "T1w"})).cases == dataset.cases


def test_scans_in_numbered_batches_are_refused_with_one_line_for_all(tmp_path):
    for batch, people in (("part1", [3, 4]), ("part2", [5, 6])):
        fill(tmp_path, [f"{batch}/volume-#"], ["segmentations/segmentation-#"], people=people)
    with pytest.raises(InputError) as refusal:
        open_dataset(tmp_path)
    assert [case.id for case in open_dataset(build(tmp_path, {}, *stated(str(refusal.value)))).cases] == list("3456")


@pytest.mark.parametrize(("scan", "mask"), [("images/#.jpg", "masks/#.png"), ("imagesTr/#.JPG", "labelsTr/#.jpeg")])
def test_jpeg_files_are_named_as_the_cause(tmp_path, scan, mask):
    for path in (tmp_path / name.replace("#", f"p{person}") for name in (scan, mask) for person in PEOPLE):
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(MASK[3]).save(path)
    with pytest.raises(InputError, match="JPEG is not read"):
        open_dataset(tmp_path)
    with pytest.raises(InputError, match="JPEG is not read"):
        find_input((tmp_path / scan).parent, [Channel.named("CT")])


def test_a_lacking_sequence_is_never_replaced_by_another(tmp_path):
    description = {"channel_names": ["FLAIR", "T1"], "labels": LABELS}
    fill(tmp_path, ["P#/flair", "P#/t1", "P#/t1ce"], ["P#/seg"], description)
    (tmp_path / "P2/t1.nii").unlink()
    with pytest.raises(InputError, match=r"P2 has no file for the channel T1.*optional_channels"):
        open_dataset(tmp_path)
    dataset = open_dataset(build(tmp_path, {}, description | {"optional_channels": ["T1"]}))
    assert [case.missing for case in dataset.cases] == [(), (1,), ()]


@pytest.mark.parametrize(
    ("scans", "masks"),
    [
        ("images/p#", "masks/p# labels/p#"),
        ("P#/ct", "P#/seg P#/mask"),
        ("train/P#/ct test/Q#/ct", "train/P#/seg test/Q#/seg"),
        ("sub-#/anat/sub-#_CT", "derivatives/a/sub-#/anat/sub-#_mask derivatives/b/sub-#/anat/sub-#_mask"),
        ("A/x#", "B/y#_mask"),
        ("P#/ct", "P#/tumour"),
        ("P#/P#_0000", "P#/P#"),
        ("images/p#_visit1", "masks/p#_visit2"),
        ("P#/x/ct", "P#/y/predicted_mask"),
        ("P#/P#_2#0_ct", "P#/drawn/P#_3#0_seg"),
        ("P#/ct", "P#/body_mask"),
        ("P#/ct", "P#/prediction_mask"),
        ("images/p#", "masks/p#_pred"),
        ("P#/imaging", "P#/majority_seg P#/union_seg"),
        ("train/images/p# test/images/q#", "train/labels/p# test/labels/q#"),
    ],
)
def test_where_none_fits_or_two_do_the_refusal_has_lines_that_work(tmp_path, scans, masks):
    description = {"channel_names": ["CT"], "labels": {"GTV": 1, "Parotid_L": 2}}
    for scan in scans.split():
        for mask in masks.split():
            fill(tmp_path, [scan], [mask], description)
    with pytest.raises(InputError) as refusal:
        open_dataset(tmp_path)
    options = stated(str(refusal.value).partition("or, to use them all")[0])
    assert len(options) == len(masks.split())
    chosen = {open_dataset(build(tmp_path, {}, description | lines)).cases[2].label for lines in options}
    assert chosen == {tmp_path / f"{mask.replace('#', '3')}.nii" for mask in masks.split()}


@pytest.mark.parametrize(("scan", "mask"), [("@/P#/ct", "@/P#/seg"), ("images/@/P#", "masks/@/P#")])
def test_cohorts_are_refused_with_a_line_that_joins_them_and_sets_the_test_set_apart(tmp_path, scan, mask):
    for cohort, people in (("HGG", [1, 2]), ("LGG", [3, 4]), ("test", [5, 6])):
        fill(tmp_path, [scan.replace("@", cohort)], [mask.replace("@", cohort)], people=people)
    with pytest.raises(InputError) as refusal:
        open_dataset(tmp_path)
    dataset = open_dataset(build(tmp_path, {}, stated(str(refusal.value))[-1]))
    assert [case.id for case in dataset.cases] == ["P1", "P2", "P3", "P4"]
    assert [case.id for case in find_test_cases(dataset) if case.label] == ["P5", "P6"]


@pytest.mark.parametrize(
    ("folder", "visits", "is_recognised"),
    [
        ("@/P#", "visit1 visit2 visit3", False),
        ("@/P#", "baseline followup", False),
        ("@/STS_00#", "2019 2020", False),
        ("P#_@/nifti", "visit1 visit2", True),
        ("0#/@", "20190102 20200301", True),
    ],
)
def test_a_patients_visits_stay_together_whichever_folders_they_lie_in(tmp_path, folder, visits, is_recognised):
    for own in (folder.replace("@", visit) for visit in visits.split()):
        fill(tmp_path, [f"{own}/ct"], [f"{own}/seg"])
    if not is_recognised:
        with pytest.raises(InputError, match="to use them all") as refusal:
            open_dataset(tmp_path)
        build(tmp_path, {}, stated(str(refusal.value))[-1])
    dataset = open_dataset(tmp_path)
    patients = dataset.recorded_patients
    found = {(patients[case.id], read_scan(case, 1).channels[0].max()) for case in dataset.cases}
    assert len(found) == len(dict(found)) == len(PEOPLE) == len(dataset.cases) / len(visits.split())


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ("masks/p3_seg", "both masks of the case p3"),
        ("masks/p3_mask_old", "p3_mask_old.nii has no image"),
        ("masks/p4_mask", "p4_mask.nii has no image"),
        ("images/p4", r"p4.nii has no label. Add .*masks.p4_mask"),
        ("images/p3_v2", "p3_v2.nii has no label"),
    ],
)
def test_a_pairing_that_is_not_one_to_one_is_refused(tmp_path, extra, cause):
    build(fill(tmp_path, ["images/p#"], ["masks/p#_mask"]), {f"{extra}.nii": placed(MASK)})
    with pytest.raises(InputError, match=cause):
        open_dataset(tmp_path)


def test_files_that_no_name_tells_apart_are_refused_until_the_layout_does(tmp_path):
    description = {"channel_names": ["T2", "ADC"], "labels": LABELS}
    fill(tmp_path, ["P#/b", "P#/a"], ["P#/seg"], description)
    with pytest.raises(InputError, match=r'no file for the channel T2.*"images": \{"T2": "\{case\}/a"'):
        open_dataset(tmp_path)
    layout = {"images": {"T2": "{case}/b", "ADC": "{case}/a"}, "labels": "{case}/seg.nii"}
    assert_read(open_dataset(build(tmp_path, {}, {"labels": LABELS, "layout": layout})), "P#")


def test_a_stated_layout_may_have_wildcards_and_a_test_set(tmp_path):
    layout = {"images": "train/*/{case}/a", "labels": r".\train\**\{case}\b", "test_images": "test/{case}/a"}
    fill(tmp_path, ["train/site#/P#/a"], ["train/site#/P#/b"], {"layout": layout | {"test_labels": "test/{case}/b"}})
    assert_read(dataset := open_dataset(fill(tmp_path, ["test/Q#/a"], ["test/Q#/b"], people=[4])), "P#")
    assert [(case.id, case.label) for case in find_test_cases(dataset)] == [("Q4", tmp_path / "test/Q4/b.nii")]


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ({"images": "ct"}, r"lacks \{case\}"),
        ({"images": "{case}/{sequence}"}, r"holds \{sequence\}"),
        ({"images": "{case}/{label}"}, r"holds \{label\}"),
        ({"images": "../{case}"}, "within the dataset"),
        ({"images": "{case}/ct", "label": "{case}/seg"}, "label"),
        ({"images": "{case}/ct", "labels": "{case}/gtv"}, "pairs no scan with a mask"),
    ],
)
def test_a_wrong_layout_is_refused(tmp_path, layout, cause):
    with pytest.raises(InputError, match=cause):
        open_dataset(fill(tmp_path, ["P#/ct"], ["P#/seg"], {"layout": layout}))


def test_bids_subjects_are_patients(tmp_path):
    for session in ("x", "y"):
        name = BIDS.replace("ses-a", f"ses-{session}")
        fill(tmp_path, [f"{name}_T1w"], [f"derivatives/labels/{name}_mask"])
    patients = open_dataset(tmp_path).recorded_patients
    assert patients == {f"sub-0{n}_ses-{session}": f"sub-0{n}_ses-x" for n in PEOPLE for session in "xy"}


@pytest.mark.parametrize(
    ("channels", "names", "given", "expected"),
    [
        ("CT", "pt1/ct pt2/ct", "", {"pt1": "ct", "pt2": "ct"}),
        ("CT", "pt1/ct pt1/segmentations/GTV", "pt1", {"pt1": "ct"}),
        ("CT", "Ann/imaging Ann/segmentation", "Ann", {"Ann": "imaging"}),
        ("CT", "pt001/ct", "pt001", {"pt001": "ct"}),
        ("CT", "new/ct", "new", {"ct": "ct"}),
        ("CT", "pt1/ct", "pt1/ct.nii", {"ct": "ct"}),
        ("CT", "CT1/ct CT2/ct", "", {"CT1": "ct", "CT2": "ct"}),
        ("MRI", "pool/known pool/mri pool/p_0000", "pool", {"known": "known", "mri": "mri", "p": "p_0000"}),
        ("MRI", "pool/a pool/a_seg pool/mri", "pool", {"a": "a", "mri": "mri"}),
        ("CT", "P1/P1_ct P1/P1_ct_mask P1/dose", "P1", {"P1": "P1_ct"}),
        ("CT", "P1/ct P1/dose P2/ct P2/dose", "", {"P1": "ct", "P2": "ct"}),
        ("CT", "P1/ct_a P1/ct_b P2/ct_a", "", {"P1_ct_a": "ct_a", "P1_ct_b": "ct_b", "P2_ct_a": "ct_a"}),
        ("CT", "data/images/p1 data/images/p2", "", {"p1": "p1", "p2": "p2"}),
        ("T2 T1", "Ann/t1 Ann/t2 Bob/t1 Bob/t2 Cy/t1 Cy/t2", "", dict.fromkeys(("Ann", "Bob", "Cy"), "t2 t1")),
        ("T2 T1", "P1/t1/a P1/t2/b P2/t1/a P2/t2/b", "", {"P1": "b a", "P2": "b a"}),
        ("T2 T1", "P1/t1/image P1/t2/P1", "P1", {"P1": "P1 image"}),
        ("T2 T1", "pool/t1/p1 pool/t2/p2", "pool", {}),
        ("T2 T1", "pool/t1/p1_t1 pool/t2/p2_t2", "pool", {}),
        ("CT", "pool/CT/ct pool/p2/ct pool/p3/ct", "pool", dict.fromkeys(("CT", "p2", "p3"), "ct")),
        ("T2 T1", "P1/t1/a P1/t2/b", "", {"P1": "b a"}),
        ("T2 T1", "P1/T1/P1_T1 P1/T2/P1_T2 P1/seg/mask", "P1", {"P1": "P1_T2 P1_T1"}),
        ("T1", "Ann/t1/image Ann/t2/image", "Ann", {"Ann": "image"}),
        ("T2 T1", "pool/t1/p7 pool/t2/p7", "pool", {"p7": "p7 p7"}),
        ("CT", "pool/CT_007/scan", "pool", {"CT_007": "scan"}),
        ("CT", "P1/images/ct P1/masks/GTV", "P1", {"P1": "ct"}),
        ("T1", "sub-1/ses-a/anat/sub-1_ses-a_T1w", "sub-1", {"sub-1_ses-a": "sub-1_ses-a_T1w"}),
        ("CT", "P1/P1 P1/GT", "P1", {"P1": "P1"}),
        ("T1 FLAIR", "Ann/3_t1_mprage Ann/4_t2_tse Ann/5_t2_flair_tra", "Ann", {"Ann": "3_t1_mprage 5_t2_flair_tra"}),
        ("CT", "a_ct b_ct", "", {"a_ct": "a_ct", "b_ct": "b_ct"}),
        ("CT", "images/volume-1 masks/segmentation-1", "images", {"volume-1": "volume-1"}),
        ("T1 FLAIR", "Ann/flair Ann/t1", "Ann", {"Ann": "t1 flair"}),
        ("T1 FLAIR", "P1/P1_flair P1/P1_t1 P1/P1_t2", "P1/P1_t1.nii", {"P1": "P1_t1 P1_flair"}),
        ("T1 FLAIR", "a_1_t1 a_1_flair b_t1 b_flair", "", {"a_1": "a_1_t1 a_1_flair", "b": "b_t1 b_flair"}),
        ("T1", "sub-1/anat/sub-1_T1w sub-1/anat/sub-1_T2w", "", {"sub-1": "sub-1_T1w"}),
    ],
)
def test_input_for_prediction_is_read_in_the_same_way(tmp_path, channels, names, given, expected):
    build(tmp_path, {f"{name}.nii": placed(MASK) for name in names.split()})
    cases = find_input(tmp_path / given, Channel.each_named(channels.split())).cases
    assert {case.id: " ".join(path.stem for path in case.images) for case in cases if not case.faults} == expected


@pytest.mark.parametrize(
    "predicted", ["p#", "p#/GTV p#/Parotid_L", "p#/pred", "p#/segmentations/seg", "volume-p#", "P00#"]
)
@pytest.mark.parametrize("reference", ["p#_gt", "p#/GTV p#/Parotid_L", "p#/seg"])
def test_masks_alone_are_scored_in_any_layout(tmp_path, reference, predicted):
    fill(tmp_path / "r", [], reference.split(), {"labels": LABELS})
    fill(tmp_path / "p", ["probabilities/p#_1_GTV"], predicted.split())
    scores = autoseg.evaluate(tmp_path / "r", tmp_path / "p").cases
    assert scores["dice"].tolist() == [1] * 6


@pytest.mark.parametrize(
    ("scans", "masks"),
    [
        ("ct", "segmentations/GTV segmentations/Parotid_L"),
        ("imaging", "segmentation"),
        ("4_Thigh.nrrd Segmentation-label.nrrd", "Segmentation.seg.nrrd"),
    ],
)
def test_one_patients_folder_is_contoured_and_scored_under_its_name(tmp_path, scans, masks):
    folder = fill(tmp_path / "Ann", scans.split(), masks.split(), people=[2])
    assert [case.id for case in find_input(folder, [Channel.named("CT")]).cases] == ["Ann"]
    scores = autoseg.evaluate(folder, fill(tmp_path / "p", [], ["Ann"], {"labels": LABELS}, people=[2])).cases
    assert scores[["case", "dice"]].values.tolist() == [["Ann", 1]] * 2


def test_unlabelled_scans_become_cases_once_they_have_a_label(tmp_path):
    spare = {f"imagesUnlabelled/{name}_0000.nii": placed(MASK) for name in "abcd"}
    build(tmp_path, files("ae", "ab") | spare, {"exclude": ["d"], "unlabelled": True, "patients": {"P": ["a", "c"]}})
    dataset = open_dataset(tmp_path)
    assert [(case.id, case.images[0].parent.name[6:]) for case in dataset.cases] == [("a", "Tr"), ("b", "Unlabelled")]
    assert [(case.id, read_scan(case, 1).grid.shape) for case in dataset.unlabelled] == [
        (name, MASK.shape) for name in "ce"
    ]
    assert dataset.patients_of(dataset.cases + dataset.unlabelled) == {"a": "a", "b": "b", "c": "a", "e": "e"}


@pytest.mark.parametrize(("folder", "settings"), [("imagesUnlabelled", {}), ("b", {"unlabelled": True})])
def test_studies_without_structures_may_be_unlabelled(tmp_path, folder, settings):
    Images().write(tmp_path / "a").rtstruct(tmp_path / "a/rs.dcm", GTV=np.s_[2:5, 4:7, 5:8])
    Images(patient="other").write(tmp_path / folder)
    dataset = open_dataset(describe(tmp_path, **settings))
    assert [case.images for case in (*dataset.cases, *dataset.unlabelled)] == [(tmp_path / "a",), (tmp_path / folder,)]
    assert not dataset.left_out and read_scan(dataset.unlabelled[0], 1).channels


@pytest.mark.parametrize(
    ("example", "scans", "masks", "ids"),
    [
        ("folder_per_patient", "p#/p#_t1 p#/p#_flair", "p#/p#_seg", "p#"),
        ("mask_per_structure", "p#/ct", "p#/segmentations/GTV p#/segmentations/Mandible", "p#"),
        ("images_and_masks", "images/volume-#", "masks/segmentation-#", "#"),
        ("one_folder", "p#", "p#_mask", "p#"),
        ("bids", f"{BIDS}_T1w {BIDS}_FLAIR", f"derivatives/manual/{BIDS}_dseg", "sub-0#_ses-a"),
    ],
)
def test_the_published_examples_read_their_layouts(tmp_path, example, scans, masks, ids):
    description = json.loads(
        (Path(__file__).parents[2] / f"datasets_spec/examples/{example}/dataset.json").read_bytes()
    )
    labels = {"labels": LABELS} if isinstance(description["labels"], dict) else {}
    assert_read(open_dataset(fill(tmp_path, scans.split(), masks.split(), description | labels)), ids)
