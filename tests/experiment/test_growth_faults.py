"""What users do around a generation costs them no model, correction or honest score."""

import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
import torch
from dicom_builders import describe
from dicom_phantoms import contours, phantom
from runs import STEPS, TINY, edit, raising, results, watching

import autoseg
from autoseg.api import blueprint, next_generation
from autoseg.experiment.folder import Experiment
from autoseg.experiment.options import GrowthOptions
from autoseg.io.dicom.series import series_id
from autoseg.io.header import ImageHeader
from autoseg.io.images import write_image
from autoseg.networks import build_network
from autoseg.runtime.tables import read_csv
from autoseg.training.trainer import Trainer

MORE = 2


class KilledError(Exception):
    pass


def move_cases(data, pattern, source, target):
    for part in ("images", "labels"):
        for path in list((data / f"{part}{source}").glob(pattern)):
            path.rename(data / f"{part}{target}" / path.name)


def redraw(path, change):
    image = nibabel.load(path)
    nibabel.save(nibabel.Nifti1Image(change(np.asarray(image.dataobj).copy()), image.affine), path)
    return path.read_bytes()


def write_case(data, case, seed, part="Tr", channels=(0,)):
    (image, mask), header = TINY.draw(seed), ImageHeader(TINY.grid, ".nii.gz")
    for channel in channels:
        write_image(data / f"images{part}" / f"{case}_000{channel}.nii.gz", image + channel, header)
    if part != "Unlabelled":
        write_image(data / f"labels{part}" / f"{case}.nii.gz", mask.astype(np.uint8), header)


def test_a_fold_that_begins_in_a_later_generation_makes_up_for_the_steps_that_it_missed(trained):
    autoseg.train(trained, more_steps=MORE, report=False)
    with watching(Trainer, "advance") as steps:
        result = autoseg.train(trained, folds="all", report=False)
    assert len(steps) == STEPS + MORE and result.card.folds == ["0", "1", "all"]


def test_a_stopped_update_resumes_without_its_length_and_is_dropped_once_the_data_is_put_back(trained, unbroken):
    data = trained.parent / "dataset"
    move_cases(data, "phantom_006*", "Ts", "Tr")
    for steps in (MORE, None):
        with pytest.raises(KilledError), watching(Trainer, "advance", at=1, then=raising(KilledError)):
            autoseg.update(trained, steps=steps, report=False)
    planned = Experiment(trained / "next").plan.steps
    move_cases(data, "phantom_006*", "Tr", "Ts")
    autoseg.update(trained, report=False)
    autoseg.train(trained, report=False)
    assert planned == MORE and results(trained) == results(unbroken) and not (trained / "next").exists()


def test_corrections_that_move_with_the_earlier_model_are_named_and_outlast_it(trained, caplog):
    data = trained.parent / "dataset"
    autoseg.predict(trained, data / "imagesTs" / "phantom_006_0000.nii.gz", trained / "test" / "predictions")
    names = ("cv/predictions/phantom_001.nii.gz", "test/predictions/phantom_006.nii.gz")
    corrected = {name: redraw(trained / name, lambda mask: 1 - mask) for name in names}
    autoseg.train(trained, more_steps=MORE, report=False)
    warned = " ".join(record.message for record in caplog.records if "corrected" in record.message)
    autoseg.plan(data, trained, steps=STEPS, overwrite=True)
    assert all((trained / "earlier" / "1" / name).read_bytes() == content for name, content in corrected.items())
    assert all(name in warned for name in names) and "phantom_002" not in warned


def test_slow_planning_counts_against_the_budget_in_full(trained, monkeypatch):
    monkeypatch.setattr(next_generation, "time", SimpleNamespace(monotonic=lambda: time.monotonic() - 100))
    with watching(blueprint, "fit_to_budget") as calls:
        next_generation.plan_next(trained, GrowthOptions("130s", None), "cpu")
    assert calls[0][1] <= 30


def test_a_much_longer_run_takes_a_wider_network_that_starts_with_the_same_contours(trained):
    next_generation.plan_next(trained, GrowthOptions(None, 50_000), "cpu")
    before, now = Experiment(trained), Experiment(trained / "next")
    first, last = now.job("0", "denseunet").first_weights, before.checkpoint("0", "denseunet").weights()
    assert now.plan.levels[-1].width > before.plan.levels[-1].width
    image = torch.randn(1, 1, *before.plan.patch_size)
    wide, narrow = build_network(now.plan, now.origin.labels), build_network(before.plan, now.origin.labels)
    wide.load_state_dict(first, strict=False)
    narrow.load_state_dict(last)
    torch.testing.assert_close(wide.eval()(image), narrow.eval()(image), atol=1e-4, rtol=1e-4)


def test_a_fine_tuned_experiment_takes_in_new_labels_and_stops_mirroring_their_sides(unbroken, tmp_path):
    data, folder = tmp_path / "dataset", tmp_path / "experiment"
    for seed in range(6):
        write_case(data, f"patient{seed}", 100 + seed)
    (data / "dataset.json").write_text('{"labels": {"background": 0, "tumour": 1}}')
    assert 2 in autoseg.plan(data, folder, steps=MORE, folds=2, init=unbroken).mirror_axes
    autoseg.train(folder, report=False)
    for seed in range(6):
        mask = TINY.draw(100 + seed)[1].astype(np.uint8)
        mask[4:8, 10:14, 3:7], mask[4:8, 10:14, -7:-3] = 2, 3
        write_image(data / "labelsTr" / f"patient{seed}.nii.gz", mask, ImageHeader(TINY.grid, ".nii.gz"))
    edit(data / "dataset.json", labels={"background": 0, "tumour": 1, "left": 2, "right": 3})
    card = autoseg.update(folder, steps=MORE, report=False).card
    assert len(card.labels.names) == 3 and 2 not in card.plan.mirror_axes


def test_an_edited_plan_takes_in_an_optional_channel_and_knows_a_copy_without_it(tmp_path):
    data, folder = tmp_path / "dataset", tmp_path / "experiment"
    for seed in range(4):
        write_case(data, f"patient{seed}", seed, channels=(0, 1))
    (data / "dataset.json").write_text('{"channel_names": {"0": "T1", "1": "T2"}}')
    autoseg.plan(data, folder, steps=MORE, folds=2)
    edit(folder / "plan.json", test_mirror_axes=[])
    autoseg.train(folder, report=False)
    edit(data / "dataset.json", optional_channels=["T1"])
    write_case(data, "patient4", 4, channels=(1,))
    write_case(data, "copy", 4, "Unlabelled", channels=(1,))
    next_generation.plan_next(folder, GrowthOptions(None, MORE, new_data=True), "cpu")
    coming = Experiment(folder / "next")
    assert (coming.plan.optional_channels, coming.origin.unlabelled["copy"].fellows) == ((0,), ("patient4",))


def test_a_test_scan_of_a_removed_patient_is_not_scored(tmp_path):
    data, folder = tmp_path / "dataset", tmp_path / "experiment"
    for seed in range(5):
        write_case(data, f"patient{seed}_scan1", seed)
    autoseg.plan(data, folder, steps=MORE, folds=2)
    autoseg.train(folder, report=False)
    for path in list(data.glob("*Tr/patient0*")):
        path.unlink()
    autoseg.update(folder, report=False)
    write_case(data, "patient0_scan2", 10, "Ts")
    write_case(data, "patient9_scan1", 11, "Ts")
    autoseg.run(data, folder, steps=MORE, folds=2)
    scores = (folder / "test" / "cases.csv").read_text()
    assert "patient9" in scores and "patient0" not in scores


@pytest.mark.parametrize("named_by", ["header", "dataset.json"])
def test_a_removed_dicom_patient_comes_back_to_the_one_fold_that_never_saw_them(tmp_path, named_by):
    data, folder, declared = tmp_path / "dataset", tmp_path / "experiment", {}

    def add(seed, patient, place=""):
        images, (gtv, _) = phantom(seed, patient=patient if named_by == "header" else "anonymous")
        own = data / place / str(seed)
        images.write(own).rtstruct(own / "rs", GTV=contours(images, gtv))
        declared[series_id("CT", images.uid)] = patient
        describe(data, labels={"GTV": "GTV"}, **({} if named_by == "header" else {"patients": declared}))
        return own, series_id("CT", images.uid)

    folders = {case: own for own, case in (add(seed, f"MRN-{seed}") for seed in range(6))}
    autoseg.plan(data, folder, steps=MORE, folds=2)
    autoseg.train(folder, report=False)
    removed, other = Experiment(folder).splits["1"].val[0], Experiment(folder).splits["0"].val[0]
    patients = [declared.pop(case) for case in (removed, other)]
    for case in (removed, other):
        shutil.rmtree(folders[case])
    add(10, "MRN-10")
    autoseg.update(folder, report=False)

    add(11, patients[1], "imagesTs")
    stranger = add(12, "MRN-12", "imagesTs")[1]
    autoseg.run(data, folder, steps=MORE, folds=2)
    assert [row["case"] for row in read_csv(folder / "test" / "cases.csv")] == [stranger]
    back = {patient: add(20 + index, patient)[1] for index, patient in enumerate(patients)}
    add(30, "MRN-30")
    next_generation.plan_next(folder, GrowthOptions(None, MORE, new_data=True), "cpu")
    splits = Experiment(folder / "next").splits
    assert back[patients[0]] in splits["1"].val and back[patients[1]] in splits["0"].val
    assert not any(b"MRN-" in path.read_bytes() for path in folder.rglob("*.json"))


def test_a_scan_that_was_corrected_in_any_format_or_has_its_label_is_not_suggested_again(unbroken, tmp_path):
    data, out = tmp_path / "dataset", tmp_path / "drafts"
    for seed in range(3):
        write_case(data, f"bare{seed}", 50 + seed, "Unlabelled")
    first, second = autoseg.suggest(unbroken, data / "imagesUnlabelled", out, count=2).suggested
    for each in (first, second):
        redraw(each.path, lambda mask: 1 - mask)
    (data / "labelsTr").mkdir()
    shutil.move(first.path, data / "labelsTr")
    again = autoseg.suggest(unbroken, data / "imagesUnlabelled", out, format="slicer")
    assert again.not_suggested.keys() == {first.case, second.case}


def test_an_experiment_of_the_first_release_grows_as_it_was_left(tmp_path):
    stored = shutil.copytree(Path(__file__).parents[1] / "formats" / "1", tmp_path / "stored")
    folder = stored / "experiment"
    edit(folder / "origin.json", dataset=str(stored / "dataset"))
    before = results(folder)
    assert autoseg.suggest(folder, stored / "dataset" / "imagesTs", tmp_path / "drafts").suggested
    assert autoseg.train(folder, more_steps=MORE).dice > 0.6 and results(folder / "earlier" / "1") == before
