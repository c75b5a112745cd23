"""No score rests on a choice made on its own cases, on a training patient, or on an automatic contour."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from dicom_builders import describe
from dicom_phantoms import contours
from dicom_phantoms import phantom as dicom_phantom
from runs import STEPS, TINY, edit, watching
from selector_builders import choose, kinds, phantom

import autoseg
from autoseg.benchmarking import benchmark as benchmarking
from autoseg.benchmarking.protocols import draw_parts
from autoseg.data.phantoms import write_phantom_dataset
from autoseg.experiment import cross_validation, out_of_fold
from autoseg.postprocessing.level_set import LevelSet
from autoseg.postprocessing.steps import DropSmall, LabelSteps, Postprocessing
from autoseg.runtime.tables import read_csv


def read(path):
    return json.loads(path.read_text())


def folds_of(count, folds):
    return {str(fold): {f"patient {index}" for index in range(fold, count, folds)} for fold in range(folds)}


def test_a_step_that_only_one_folds_patients_gain_from_does_not_score_that_fold():
    cases = [phantom(seed, speck=3 if seed % 2 else 0) for seed in range(24)]
    selection = choose(cases, folds=folds_of(24, 2))
    assert kinds(selection) == kinds(selection.by_fold["0"]) == ["drop_small"]
    assert kinds(selection.by_fold["1"]) == []
    assert selection.model_copy(update={"by_fold": {}}) == choose(cases)


def test_a_real_gain_reaches_every_fold_for_few_more_trials():
    cases, runs = [phantom(seed, short_mm=(2, 3)) for seed in range(30)], []
    for folds in (None, folds_of(30, 5)):
        with watching(LevelSet, "edit") as calls:
            selection = choose(cases, effort=2, workers=1, folds=folds)
        runs.append(len(calls))
    assert [kinds(each) for each in selection.by_fold.values()] == [["level_set"]] * 5
    assert runs[1] <= 1.25 * runs[0]


def test_a_fold_that_holds_the_whole_pilot_gets_a_pilot_of_its_own():
    selection = choose([phantom(seed, short_mm=(2, 3)) for seed in range(20)], effort=0, folds=folds_of(20, 2))
    assert [kinds(each) for each in selection.by_fold.values()] == [["level_set"]] * 2


def variants_given(monkeypatch, held_out, dice):
    """Cases are their own patients, and `dice` gives a variant's score on a case."""

    def outcome(variant, cases):
        found = [SimpleNamespace(fold=fold, dice=dice(variant, case)) for fold, case in cases]
        return out_of_fold.Outcome(found, np.array([each.dice for each in found]))

    def predict(experiment, variants, cases, *rest):
        return {variant: outcome(variant, cases) for variant in variants}

    monkeypatch.setattr(out_of_fold, "_predict", predict)
    experiment = SimpleNamespace(
        plan=SimpleNamespace(
            architectures=("denseunet", "msdensenet"),
            tested_mirror_axes=(0,),
            test_shifts=False,
            slices=None,
        ),
        splits={fold: SimpleNamespace(val=cases) for fold, cases in held_out.items()},
        patients={case: case for cases in held_out.values() for case in cases},
        held_out_patients=held_out.get,
    )
    return out_of_fold.choose_variant(experiment, list(held_out), None, None)


def test_each_fold_is_scored_with_the_networks_and_augmentation_that_the_others_prefer(monkeypatch):
    def dice(variant, case):
        plain = {("denseunet",): (0.9, 0.5), ("msdensenet",): (0.6, 0.7)}.get(variant.architectures, (0.6, 0.6))
        return plain[case in "xy"] + (0 if not variant.mirror_axes else -0.01 if case in "xy" else 0.05)

    choice = variants_given(monkeypatch, {"0": "abc", "1": "xy"}, dice)
    assert choice.final == choice.by_fold["1"] == out_of_fold.Variant(architectures=["denseunet"], mirror_axes=[0])
    assert choice.by_fold["0"] == out_of_fold.Variant(architectures=["msdensenet"])
    assert [case.dice for case in choice.to_score] == pytest.approx([0.6] * 3 + [0.49] * 2)


def test_a_patient_whom_two_folds_hold_out_chooses_for_neither(monkeypatch):
    def dice(variant, case):
        return {("denseunet",): (1, 0.5), ("msdensenet",): (0, 0.6)}.get(variant.architectures, (0, 0))[case != "a"]

    choice = variants_given(monkeypatch, {"0": "ab", "1": "ac"}, dice)
    assert choice.final.architectures == ("denseunet",)
    assert [variant.architectures for variant in choice.by_fold.values()] == [("msdensenet",)] * 2


@pytest.fixture
def fold_0_loses_everything(monkeypatch):
    """The other folds choose, for fold 0, a filter that removes every contour."""
    select = cross_validation.select

    def spoilt(*arguments):
        selection = select(*arguments)
        own, step = selection.by_fold["0"], DropSmall(below_ml=1e6)
        (label,) = own.labels
        harsh = label.candidates[0].model_copy(update={"name": "harsh", "settings": step})
        label = label.model_copy(update={"choice": ("harsh",), "candidates": (*label.candidates, harsh)})
        steps = Postprocessing(labels=[LabelSteps(name=label.name, steps=[step])])
        selection.by_fold["0"] = own.model_copy(update={"labels": (label,), "postprocessing": steps})
        return selection

    monkeypatch.setattr(cross_validation, "select", spoilt)


@pytest.fixture
def dataset(tiny_dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(benchmarking, "write_figures", lambda *arguments: None)
    return shutil.copytree(tiny_dataset, tmp_path / "dataset")


def test_every_result_uses_the_folds_own_choice_and_no_file_names_a_patient(dataset, tmp_path, fold_0_loses_everything):
    edit(
        dataset / "dataset.json",
        patients={f"Zuckerberger{n // 2}": [f"phantom_00{n}", f"phantom_00{n + 1}"] for n in (0, 2, 4)},
    )
    result = autoseg.benchmark(dataset, "auto", tmp_path / "out", steps=40, folds=2)
    cell = tmp_path / "out/cells/dataset/auto"
    trained, first = autoseg.train(cell), set(read(cell / "splits.json")[0]["val"])
    assert trained.card.postprocessing.is_nothing and trained.caveat is None
    written = autoseg.evaluate(dataset, cell / "cv/predictions").cases
    for table in (trained.cases, written, result.scores):
        assert set(table["case"][table["prediction_ml"] == 0]) == first
    summary = read(cell / "cv/summary.json")
    assert trained.dice == pytest.approx(written["dice"].mean()) == summary["foreground_mean"]["Dice"]
    assert summary["caveat"] is None and f"<b>{trained.dice:.3f}</b>" in trained.report.read_text(encoding="utf-8")
    assert "chosen on the other folds" in (tmp_path / "out/table.md").read_text(encoding="utf-8")

    assert dict(result.scores[["case", "patient"]].values) == {f"phantom_00{n}": 1 + n // 2 for n in range(6)}
    files = filter(lambda path: path.is_file(), (tmp_path / "out").rglob("*"))
    assert [path.name for path in files if b"Zuckerberger" in path.read_bytes()] == []


def test_with_one_fold_every_figure_says_what_was_chosen_on_its_cases(dataset, tmp_path, caplog):
    with caplog.at_level("INFO", "autoseg"):
        result = autoseg.benchmark(dataset, "auto", tmp_path / "out", steps=STEPS, protocol="repeated", rounds=1)
    cell = tmp_path / "out/cells/dataset/auto"
    caveat = autoseg.train(cell).caveat
    assert caveat.startswith("With one fold") and set(result.table["caveat"]) == {caveat}
    assert any("Cross-validation Dice" in line and caveat in line for line in caplog.messages)
    for path in (cell / "report.html", cell / "cv/summary.json", tmp_path / "out/table.md", tmp_path / "out/table.tex"):
        assert caveat in path.read_text(encoding="utf-8")


def rename(dataset, part, names):
    for old, new in names.items():
        for pattern in (f"images{part}/{{}}_0000.nii.gz", f"labels{part}/{{}}.nii.gz"):
            (dataset / pattern.format(old)).rename(dataset / pattern.format(new))


def label_automatically(model, dataset, part, cases):
    for case in cases:
        (result,) = autoseg.predict(model, dataset / f"images{part}/{case}_0000.nii.gz", dataset.parent / "drawn")
        shutil.copy(result.path, dataset / f"labels{part}/{case}.nii.gz")


@pytest.mark.parametrize("declared", [False, True])
def test_a_test_scan_of_a_training_patient_or_with_an_automatic_label_is_not_scored(
    dataset, unbroken, tmp_path, declared
):
    label_automatically(unbroken, dataset, "Ts", ["phantom_008"])
    if declared:
        edit(dataset / "dataset.json", patients={"Ann": ["phantom_001", "phantom_006", "phantom_007"]})
    else:
        rename(dataset, "Ts", {"phantom_006": "phantom_001_CT2", "phantom_007": "phantom_002b"})
    _, results = autoseg.run(dataset, tmp_path / "experiment", steps=STEPS, folds=2)
    assert [row["case"] for row in read_csv(tmp_path / "experiment/test/cases.csv")] == ["phantom_009"]
    assert (len(results), len(read(tmp_path / "experiment/test/summary.json")["left_out"])) == (4, 3)


def test_in_dicom_neither_a_training_patient_nor_an_automatic_structure_set_is_scored(tmp_path):
    data = tmp_path / "data"
    studies = {"a": "1", "b": "2", "c": "3", "imagesTs/d": "1", "imagesTs/e": "4", "imagesTs/f": "5"}
    for seed, (folder, patient) in enumerate(studies.items()):
        images, (gtv, _) = dicom_phantom(seed, patient=patient)
        images.write(data / folder).rtstruct(data / folder / "rs", GTV=contours(images, gtv))
    describe(data, labels={"GTV": "GTV"})

    def run(name):
        trained, _ = autoseg.run(data, tmp_path / name, steps=30, folds=2)
        return len(trained.cases), len(read_csv(tmp_path / name / "test/cases.csv"))

    assert run("first") == (3, 2)
    for folder in ("c", "imagesTs/f"):
        (result,) = autoseg.predict(tmp_path / "first", data / folder, tmp_path / "drawn")
        shutil.copy(result.path, data / folder / "rs")
    assert run("second") == (2, 1)
    assert autoseg.evaluate(data / "imagesTs", tmp_path / "second/test/predictions").cases["case"].nunique() == 2


def test_a_corrected_test_contour_does_not_raise_the_score(dataset, tmp_path):
    autoseg.run(dataset, tmp_path / "experiment", steps=STEPS, folds=2)
    test = tmp_path / "experiment/test"
    before = read(test / "summary.json")
    shutil.copy(dataset / "labelsTs/phantom_006.nii.gz", test / "predictions")
    autoseg.run(dataset, tmp_path / "experiment", steps=STEPS, folds=2)
    assert read(test / "summary.json") == before


def test_an_automatic_label_is_never_held_out_and_trained_on_only_if_the_user_lists_it(dataset, unbroken, tmp_path):
    ids = [f"phantom_00{number}" for number in range(6)]
    label_automatically(unbroken, dataset, "Tr", ids[:2])
    edit(dataset / "dataset.json", patients={"Ann": [ids[1], ids[2]]})
    autoseg.plan(dataset, tmp_path / "own", steps=STEPS, folds=2)
    splits = read(tmp_path / "own/splits.json")
    assert sorted(case for split in splits for case in split["val"]) == ids[2:]
    assert sorted(case for split in splits for case in split["train"]) == ids[2:]

    (tmp_path / "splits.json").write_text(json.dumps([{"train": ids[:3], "val": ids[3:]}]))
    autoseg.plan(dataset, tmp_path / "listed", steps=STEPS, splits=tmp_path / "splits.json")
    assert read(tmp_path / "listed/splits.json")[0]["train"] == ids[:3]

    (tmp_path / "splits.json").write_text(json.dumps([{"train": ids[3:], "val": ids[:3]}]))
    autoseg.plan(dataset, tmp_path / "given", steps=STEPS, splits=tmp_path / "splits.json")
    assert read(tmp_path / "given/splits.json")[0]["val"] == [ids[2]]
    shutil.copy(tmp_path / "splits.json", tmp_path / "given")
    assert list(autoseg.train(tmp_path / "given", report=False).cases["case"]) == [ids[2]]

    (tmp_path / "splits.json").write_text(json.dumps([{"train": ids[1:], "val": ids[:1]}]))
    with pytest.raises(autoseg.InputError, match="validates only on phantom_000"):
        autoseg.plan(dataset, tmp_path / "none", steps=STEPS, splits=tmp_path / "splits.json")


def test_evaluate_takes_no_automatic_contour_for_truth(dataset, tiny_dataset, unbroken, tmp_path):
    label_automatically(unbroken, dataset, "Ts", ["phantom_006"])
    for references in (dataset, dataset / "labelsTs"):
        result = autoseg.evaluate(references, tiny_dataset / "labelsTs")
        assert (len(result.cases), result.summary["left_out"]) == (3, ["phantom_006"])
    one = dataset / "labelsTs/phantom_006.nii.gz"
    with pytest.raises(autoseg.InputError, match="no truth to score against"):
        autoseg.evaluate(one, one)
    assert len(autoseg.evaluate(one, one, automatic_references=True).cases) == 1


@pytest.mark.parametrize("protocol", [{"folds": 2}, {"protocol": "repeated", "rounds": 9}, {"protocol": "holdout"}])
def test_a_benchmark_neither_scores_nor_learns_an_automatic_label(unbroken, tmp_path, monkeypatch, protocol):
    monkeypatch.setattr(benchmarking, "write_figures", lambda *arguments: None)
    monkeypatch.setattr(benchmarking, "_attempt", (cells := []).append)
    write_phantom_dataset(dataset := tmp_path / "dataset", training=8, phantom=TINY)
    label_automatically(unbroken, dataset, "Tr", [f"phantom_00{number}" for number in range(5)])
    edit(dataset / "dataset.json", patients={str(n): [f"phantom_00{n}", f"phantom_00{n + 5}"] for n in range(3)})
    tool = {"tool": dataset / "labelsTr"}
    scored = autoseg.benchmark(dataset, "auto", tmp_path / "out", predictions=tool, steps=2, **protocol).scores["case"]
    learned = {case for cell in cells for split in cell.design.splits for case in split.train}
    assert len(scored) and learned and {*scored, *learned} <= {"phantom_005", "phantom_006", "phantom_007"}


def test_patients_with_only_automatic_labels_always_train():
    parts = draw_parts({case: case for case in "abcdefgh"}, (1, 1, 1), np.random.default_rng(0), set("abcde"))
    assert set("abcde") < set(parts[0]) and list(map(len, parts)) == [6, 1, 1]
