"""An experiment grows by more steps, more cases and unlabelled scans, and stays honest and usable as it does."""

import itertools
import json
import logging
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
from builders import dice
from runs import STEPS, TINY, contents, edit, raising, results, watching

import autoseg
from autoseg.api import train as training
from autoseg.core.errors import InputError
from autoseg.core.geometry import Grid
from autoseg.data.phantoms import write_phantom_dataset
from autoseg.experiment import self_training
from autoseg.experiment.folder import Experiment
from autoseg.experiment.paths import model_folder
from autoseg.inference.model_folder import Segmenter, read_card
from autoseg.io.header import ImageHeader
from autoseg.io.images import write_image
from autoseg.runtime import ownership
from autoseg.runtime.devices import choose_device
from autoseg.training.trainer import Trainer

MORE = 4
GRID = Grid.canonical((12, 16, 16), (4, 4, 4))


class KilledError(Exception):
    pass


@pytest.fixture(scope="module")
def grown(unbroken, tmp_path_factory):
    folder = shutil.copytree(unbroken, tmp_path_factory.mktemp("grown") / "experiment")
    autoseg.train(folder, more_steps=MORE, report=False)
    return folder


@pytest.fixture
def trusting(monkeypatch):
    """Folds learn from all their contours, however briefly they were trained."""
    monkeypatch.setattr(self_training, "FITTED_DICE", 0)
    monkeypatch.setattr(self_training, "TRUSTED_SHARE", 1)


def held_out(folder):
    return [set(split["val"]) for split in json.loads((folder / "splits.json").read_text())]


def test_more_steps_go_on_from_each_folds_weights_and_keep_the_earlier_model(unbroken, grown):
    assert results(grown / "earlier" / "1") == results(unbroken) != results(grown)
    before, now = Experiment(unbroken), Experiment(grown)
    for fold in before.splits:
        first, last = now.job(fold, "denseunet").first_weights, before.checkpoint(fold, "denseunet").weights()
        assert all(first[name].equal(tensor) for name, tensor in last.items())
    assert now.plan.steps == MORE and held_out(grown) == held_out(unbroken) and not (grown / "next").exists()


def test_a_kill_in_training_leaves_the_model_and_any_train_command_resumes(trained, unbroken, grown):
    with pytest.raises(KilledError), watching(Trainer, "advance", at=MORE + 2, then=raising(KilledError)):
        autoseg.train(trained, more_steps=MORE, report=False)
    assert results(trained) == results(unbroken)
    autoseg.train(trained, report=False)
    assert results(trained) == results(grown)


def test_a_kill_at_any_step_of_the_change_of_places_leaves_a_model_and_resumes(trained, unbroken, grown, tmp_path):
    with pytest.raises(KilledError), watching(training, "promote", at=1, then=raising(KilledError)):
        autoseg.train(trained, more_steps=MORE, report=False)
    models = [contents(folder / "model") for folder in (unbroken, grown)]
    for moment in itertools.count(1):
        folder = shutil.copytree(trained, tmp_path / str(moment))
        try:
            with watching(ownership, "rename", at=moment, then=raising(KilledError)):
                training.promote(folder)
            break
        except KilledError:
            assert contents(model_folder(folder)) in models
        autoseg.train(folder, more_steps=MORE, report=False)
        assert results(folder) == results(grown) and results(folder / "earlier" / "1") == results(unbroken)
        assert ownership.is_own(folder / "model" / "model.json")
    assert moment > 20


def test_a_worse_model_is_announced_and_reported(trained, caplog):
    with pytest.raises(KilledError), watching(Trainer, "advance", at=1, then=raising(KilledError)):
        autoseg.train(trained, more_steps=MORE)
    edit(trained / "next" / "plan.json", learning_rate=20)
    autoseg.train(trained)
    assert any("worse" in record.message for record in caplog.records if record.levelno == logging.WARNING)
    page = (trained / "report.html").read_text()
    assert "worse" in page and "earlier/1" in page and "<title>experiment:" in page


def test_the_users_edits_to_the_plan_and_files_outlast_a_generation(trained):
    edit(trained / "plan.json", test_mirror_axes=[], test_shifts=False)
    (trained / "notes.txt").write_text("mine")
    result = autoseg.train(trained, more_steps=STEPS + 2, report=False)
    assert result.card.plan.test_mirror_axes == () and (trained / "notes.txt").read_text() == "mine"
    autoseg.plan(trained.parent / "dataset", trained, steps=STEPS, overwrite=True)
    assert not list(trained.glob("earlier/*/model")) and not Experiment(trained).lineage.earlier


def test_an_update_takes_in_added_corrected_and_removed_cases(trained, command):
    data, before = trained.parent / "dataset", held_out(trained)
    assert "nothing to take in" in command("update", trained).out + command("update", trained).err
    for part in ("images", "labels"):
        for path in (data / f"{part}Ts").glob("phantom_00[67]*"):
            path.rename(data / f"{part}Tr" / path.name)
        next((data / f"{part}Tr").glob("phantom_000*")).unlink()
    image = nibabel.load(data / "labelsTr" / "phantom_001.nii.gz")
    corrected = np.roll(np.asarray(image.dataobj), 2, axis=0)
    nibabel.save(nibabel.Nifti1Image(corrected, image.affine), data / "labelsTr" / "phantom_001.nii.gz")
    assert "autoseg update" in command("train", trained).err

    run = command("update", trained, "--steps", MORE)
    assert run.code == 0 and "phantom_000 left the dataset" in run.out + run.err
    after = held_out(trained)
    assert all(old - {"phantom_000"} <= new for old, new in zip(before, after, strict=True))
    assert sorted(case for fold in after for case in fold) == [f"phantom_00{number}" for number in range(1, 8)]
    earlier = {
        case: scores for fold in Experiment(trained).lineage.earlier_dice.values() for case, scores in fold.items()
    }
    contour = nibabel.load(trained / "earlier/1/cv/predictions/phantom_001.nii.gz").get_fdata()
    assert len(earlier) == 7 and earlier["phantom_001"][0] == pytest.approx(dice(contour, corrected), abs=0.05)


def test_an_experiment_of_the_first_release_grows(tmp_path):
    stored = shutil.copytree(Path(__file__).parents[1] / "formats" / "1", tmp_path / "stored")
    folder = stored / "experiment"
    edit(folder / "origin.json", dataset=str(stored / "dataset"))
    first = autoseg.train(folder, report=False)
    next((stored / "dataset" / "imagesTs").iterdir()).rename(stored / "dataset" / "imagesTr" / "new_0000.nii.gz")
    next((stored / "dataset" / "labelsTs").iterdir()).rename(stored / "dataset" / "labelsTr" / "new.nii.gz")
    result = autoseg.update(folder, steps=MORE, report=False)
    assert "new" in set(result.cases["case"]) and result.dice > first.dice - 0.1
    assert read_card(folder / "earlier" / "1" / "model") == first.card


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (("train", "--more", "soon"), "--more soon is not a length of time"),
        (("train", "--more", "1m", "--fold", "0"), "Leave out --fold"),
        (("update", "--budget", "1m", "--steps", "5"), "Give one"),
    ],
)
def test_a_wrong_request_is_refused(unbroken, command, arguments, phrase):
    run = command(arguments[0], unbroken, *arguments[1:])
    assert run.code == 2 and phrase in run.err


def test_an_untrained_experiment_cannot_grow(tiny):
    with pytest.raises(InputError, match="no trained model yet"):
        autoseg.train(tiny, more_steps=MORE)


def two_spots(seed):
    """A scan with a bright and a dark spot, and the mask of each."""
    random = np.random.default_rng(seed)
    rows = random.permutation([4, 11])
    centres = [(random.integers(4, 8), row, random.integers(4, 12)) for row in rows]
    bright, dark = (np.linalg.norm(np.indices(GRID.shape).T - centre, axis=-1).T < 3.3 for centre in centres)
    return (bright * 1.0 - dark + random.normal(0, 0.1, GRID.shape)).astype(np.float32), (bright, dark)


def add_scan(data, case, seed, spot=None):
    image, masks = two_spots(seed)
    header, place = ImageHeader(GRID, ".nii.gz"), "imagesUnlabelled" if spot is None else "imagesTr"
    write_image(data / place / f"{case}_0000.nii.gz", image, header)
    if spot is not None:
        write_image(data / "labelsTr" / f"{case}.nii.gz", masks[spot].astype(np.uint8), header)


def test_a_leak_through_pseudo_labels_or_an_update_would_show_as_an_impossible_score(tmp_path, trusting):
    """Fold 0 holds out the patients whose bright spot is labelled, and fold 1 those whose dark spot is.

    So an honest fold draws the wrong spot and scores 0, and one that learned anything of its patients scores more.
    """
    data, folder = tmp_path / "dataset", tmp_path / "experiment"
    groups = [[f"patient{number}_scan1" for number in numbers] for numbers in ((1, 2), (3, 4))]
    for seed, case in enumerate(groups[0] + groups[1]):
        add_scan(data, case, seed, spot=seed // 2)
    for number in (1, 3, 5, 6, 7, 8):
        add_scan(data, f"patient{number}_scan2", 10 + number)
    (tmp_path / "splits.json").write_text(json.dumps([{"train": groups[1 - k], "val": groups[k]} for k in (0, 1)]))
    autoseg.plan(data, folder, steps=60, splits=tmp_path / "splits.json")
    edit(folder / "plan.json", self_training={"rounds": 2, "scans": 6}, test_mirror_axes=[])
    with watching(Trainer, "__init__") as trainers:
        first = autoseg.train(folder, report=False)
    assert first.cases["dice"].max() < 0.1

    experiment, sources = Experiment(folder), {"0": set(), "1": set()}
    for job in (arguments[1] for arguments in trainers):
        sources[str(job.number - 1)] |= {case.image_folder.stem for case in job.training if case.image_folder}
    assert "patient3_scan2" in sources["0"] - sources["1"] and "patient1_scan2" in sources["1"] - sources["0"]
    assert len(sources["0"]) == len(sources["1"]) == 3
    assert len(first.card.never_labelled) == 6 and len(first.card.trained_on) == 10

    # Each scan is labelled as the one fold that may hold it out would get wrong.
    for number in (1, 3, 5, 6, 7, 8):
        case = f"patient{number}_scan2"
        (data / "imagesUnlabelled" / f"{case}_0000.nii.gz").unlink()
        add_scan(data, case, 10 + number, spot=int(case in sources["0"]))
    for path in data.glob("*/patient[24]_scan1*"):
        path.unlink()
    autoseg.update(folder, steps=2, report=False)
    add_scan(data, "back_under_another_name", 3, spot=1)
    add_scan(data, "patient2_scan3", 30, spot=0)
    last = autoseg.update(folder, steps=2, report=False)
    assert len(last.cases) == 10 and last.cases["dice"].max() < 0.1

    for fold in experiment.splits:
        image, masks = two_spots(99)
        contour = Segmenter(folder / "model", choose_device("cpu"), [fold]).predict((image,), GRID).mask
        assert dice(contour, masks[1 - int(fold)]) > 0.7, "the score that a leak would give"

    edit_splits = json.loads((folder / "splits.json").read_text())[::-1]
    (folder / "splits.json").write_text(json.dumps(edit_splits))
    with pytest.raises(InputError, match="learned from that scan or patient"):
        autoseg.train(folder)


def test_an_uncorrected_draft_teaches_no_fold_until_it_is_corrected(tmp_path):
    """A model that knows the bright spot's patients drafts scans for a fold that was only shown the dark spot."""
    data, folder = tmp_path / "dataset", tmp_path / "experiment"
    for seed in range(4):
        add_scan(data, f"patient{seed}", seed, spot=seed // 2)
    groups = [["patient0", "patient1"], ["patient2", "patient3"]]
    (tmp_path / "splits.json").write_text(json.dumps([{"train": groups[1 - k], "val": groups[k]} for k in (0, 1)]))
    autoseg.plan(data, folder, steps=40, splits=tmp_path / "splits.json")
    autoseg.train(folder, folds=1, report=False)
    drafted = {f"patient{seed}" for seed in range(4, 16)}
    for seed in range(4, 16):
        add_scan(data, f"patient{seed}", seed)
    drafts = autoseg.predict(folder, data / "imagesUnlabelled", tmp_path / "drafts")
    autoseg.train(folder, report=False)
    for draft in drafts:
        shutil.copy(draft.path, data / "labelsTr")
    assert autoseg.update(folder, steps=40, report=False).cases["dice"].max() < 0.1
    assert drafted < set(Experiment(folder).case_ids("all")[0])

    write_image(data / "labelsTr/patient4.nii.gz", two_spots(4)[1][0].astype(np.uint8), ImageHeader(GRID, ".nii.gz"))
    shutil.copy(folder / "cv/predictions/patient0.nii.gz", data / "labelsTr")
    assert "patient4" in set(autoseg.update(folder, steps=2, report=False).cases["case"])
    trained = [case for split in Experiment(folder).splits.values() for case in split.train]
    assert sorted(trained) == ["patient1", "patient2", "patient3", "patient4"]


def test_a_fold_that_has_not_learned_its_own_cases_teaches_nothing(tmp_path):
    for seed in range(4):
        add_scan(tmp_path / "dataset", f"patient{seed}", seed, spot=0 if seed < 2 else None)
    plan = autoseg.plan(tmp_path / "dataset", tmp_path / "experiment", steps=4)
    assert plan.self_training is None and "more to teach" in plan.reasons["self_training"]
    edit(tmp_path / "experiment" / "plan.json", self_training={"rounds": 2, "scans": 2})
    with watching(self_training.Teacher, "pseudo_labels") as contoured, watching(Trainer, "advance") as steps:
        autoseg.train(tmp_path / "experiment", folds="all", report=False)
    assert len(steps) == 4 and not contoured


def test_self_training_resumes_to_the_same_model_and_spares_test_patients(tmp_path, trusting):
    data = tmp_path / "dataset"
    write_phantom_dataset(data, training=8, test=1, phantom=TINY)
    (data / "imagesUnlabelled").mkdir()
    for path in sorted((data / "imagesTr").iterdir())[2:]:
        path.rename(data / "imagesUnlabelled" / path.name)
        (data / "labelsTr" / path.name.replace("_0000", "")).unlink()
    (data / "imagesUnlabelled" / "damaged_0000.nii.gz").write_bytes(b"not an image")
    edit(data / "dataset.json", patients={"someone": ["phantom_007", "phantom_008"]})
    autoseg.plan(data, tmp_path / "whole", steps=24)
    assert list(Experiment(tmp_path / "whole").origin.unlabelled) == [f"phantom_00{n}" for n in range(2, 7)]
    edit(tmp_path / "whole" / "plan.json", self_training={"rounds": 3, "scans": 3})
    broken = shutil.copytree(tmp_path / "whole", tmp_path / "broken")
    autoseg.train(tmp_path / "whole", folds=0, report=False)
    with pytest.raises(KilledError), watching(Trainer, "advance", at=20, then=raising(KilledError)):
        autoseg.train(broken, folds=0, report=False)
    shutil.rmtree(broken / "cache")
    with watching(Trainer, "advance") as steps:
        autoseg.train(broken, folds=0, report=False)
    assert len(steps) == 8 and results(broken) == results(tmp_path / "whole")
