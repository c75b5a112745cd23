"""nnU-Net's 2D datasets, from the check to the scores."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from quality_builders import check_of, statistics_of
from scipy import ndimage

import autoseg
from autoseg.data.cases import Case, read_scan
from autoseg.data.dataset import open_dataset, read_case
from autoseg.runtime.tables import read_csv


def disc(radius, centre=(16, 18)):
    return (np.hypot(*(np.indices((32, 40)) - np.reshape(centre, (2, 1, 1)))) < radius).astype(np.uint8)


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def test_rgb_slices_train_and_predict_in_pixels_with_patients_apart(tmp_path, command):
    root, experiment, random = tmp_path / "d", tmp_path / "e", np.random.default_rng(0)
    for number, patient in enumerate(("DU_A5TS", "EZ_7264", "CS_4941", "HT_8105", "FG_5962")):
        for index, radius in enumerate((0, 5, 8)):
            mask, part = disc(radius, random.integers(12, 20, 2)), "Tr" if number else "Ts"
            scan = (random.integers(0, 60, (32, 40, 3)) + 150 * mask[..., None]) * bool(radius)
            save(root / f"images{part}/{patient}_{index:03d}_0000.png", scan.astype(np.uint8))
            save(root / f"labels{part}/{patient}_{index:03d}.png", mask)
    (root / "dataset.json").write_text(json.dumps({"channel_names": list("RGB"), "labels": {"lesion": 1}}))
    checked = command("check", root)
    done = command("run", root, "-o", experiment, "--steps", 12, "--folds", 2, "--device", "cpu")
    assert (checked.code, done.code) == (0, 0) and f"lesion {disc(5).sum()} px" in checked.out + checked.err

    for split in json.loads((experiment / "splits.json").read_text()):
        train, val = ({case[:7] for case in split[side]} for side in ("train", "val"))
        assert len(train) == len(val) == 2 and not train & val
    contours = experiment / "test/predictions"
    sizes = {row["case"]: float(row["lesion_px"]) for row in read_csv(contours / "cases.csv")}
    assert sizes == {path.stem: np.count_nonzero(Image.open(path)) for path in contours.glob("*.png")}
    assert sizes["DU_A5TS_002"] == pytest.approx(disc(8).sum(), rel=0.3)
    assert len(read_csv(experiment / "test/cases.csv")) == 3
    shown = ["report.html", "model/README.md", "cv/cases.csv", "test/summary.json", "test/predictions/cases.csv"]
    texts = [(experiment / name).read_text() for name in shown] + [each.out + each.err for each in (checked, done)]
    assert not [text for text in texts if re.search(r"[ (_]ml\b|[ (]mm\b|front-back|millimetres", text)]


@pytest.mark.parametrize("path", ["P{patient}/{kind}/{slice}.png", "{kind}/P{patient}/{slice}.bmp"])
def test_slices_may_lie_in_their_patients_folders_and_one_name_may_stand_for_rgb(tmp_path, path):
    for patient, index in np.ndindex(2, 2):
        mask = disc(3 + 2 * patient + index)
        for kind, pixels in (("images", mask[..., None] * np.uint8([1, 2, 3])), ("masks", mask)):
            save(tmp_path / path.format(patient=patient, kind=kind, slice=index), pixels)
    (tmp_path / "dataset.json").write_text('{"channel_names": {"0": "RGB"}}')
    dataset = open_dataset(tmp_path)
    assert dataset.recorded_patients == {"P0_0": "P0_0", "P0_1": "P0_0", "P1_0": "P1_0", "P1_1": "P1_0"}
    for radius, case in enumerate(dataset.cases, 3):
        scan, label = read_case(dataset, case)
        assert [each.max() for each in scan.channels] == [1, 2, 3] and label.sum() == disc(radius).sum()


def test_pictures_are_scored_by_their_outlines_in_pixels(tmp_path):
    reference, prediction = disc(9), disc(6)
    save(tmp_path / "r/a.png", reference)
    save(tmp_path / "p/a.bmp", prediction)
    result = autoseg.evaluate(tmp_path / "r", tmp_path / "p")
    outer, inner = (mask.astype(bool) & ~ndimage.binary_erosion(mask) for mask in (reference, prediction))
    distances = [*ndimage.distance_transform_edt(~inner)[outer], *ndimage.distance_transform_edt(~outer)[inner]]
    row = result.cases.iloc[0]
    assert (row["reference_px"], row["assd_px"]) == pytest.approx((reference.sum(), np.mean(distances)))
    assert row["assd_mm"] is None and "reference_ml" not in row
    assert result.summary["statistics"]["1"]["volume_bias"]["px"] == int(prediction.sum()) - int(reference.sum())


def test_a_pictures_flags_speak_of_its_own_sides_and_pixels(tmp_path):
    save(tmp_path / "a.png", disc(5))
    grid = read_scan(Case("a", (tmp_path / "a.png",)), 1).grid
    main, stray = disc(7, (14, 10)), disc(8, (31, 30))
    check = check_of([0.7 * (main | stray)[None]], [statistics_of([disc(radius)[None] for radius in (6, 7, 8, 9)])])
    flags = "; ".join(replace(check, contours=[replace(each, grid=grid) for each in check.contours]).flags())
    assert re.search(rf"component of {stray.sum()} px lies 1\d px to the bottom and 20 px to the right", flags)
    assert "edge (bottom)" in flags


def test_a_labels_name_that_holds_a_unit_stays_as_it_is(tmp_path, command):
    name, root = "cyst over 5 ml (10 mm)", tmp_path / "d"
    for case, radius in (("a", 5), ("b", 7)):
        save(root / f"imagesTr/{case}_0000.png", 9 * disc(radius))
        save(root / f"labelsTr/{case}.png", disc(radius))
    (root / "dataset.json").write_text(json.dumps({"labels": {name: 1}}))
    checked = command("check", root)
    assert f"{name} {disc(5).sum()} px" in checked.out + checked.err
    autoseg.evaluate(root, root / "labelsTr", tmp_path / "scores")
    for text in ((tmp_path / "scores" / file).read_text() for file in ("report.html", "table.md")):
        assert "cyst over 5 ml" in text and not re.search(r"[ (]m[lm]\b", re.sub(r"cyst over 5 ml .{12}", "", text))
