"""Compares models of incomplete data with those of complete data, at equal steps and on the same held-out cases."""

import argparse
import json
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np

import autoseg
from autoseg.core.plans import Plan
from autoseg.data.dataset import open_dataset
from autoseg.io.images import read_image, write_image
from autoseg.planning.folds import Split
from autoseg.runtime.storage import read_json, write_json
from benchmarks.datasets import Datasets

STRUCTURES = "PTV70 PTV63 PTV56 Brainstem SpinalCord LeftParotid RightParotid Mandible Larynx Esophagus"
GEOMETRY = ("spacing", "patch_size", "batch_size", "levels")

Arm = tuple[Path, Split]


def unchanged(source: Path, folder: Path, split: Split) -> Arm:
    return source, split


def every_patient(source: Path, folder: Path, split: Split) -> Arm:
    """All ten structures, from every patient who is not held out."""
    shutil.copytree(source.with_name("HeadNeck"), folder)
    description = {"channel_names": {"0": "CT"}, "labels": STRUCTURES.split(), "absent": "unknown"}
    write_json(folder / "dataset.json", description)
    others = [case.id for case in open_dataset(folder).cases if case.id not in split.val]
    return folder, Split(train=others, val=split.val)


def with_posterior_removed(source: Path, folder: Path, split: Split) -> Arm:
    """Nine training cases in ten lose the posterior part. The held-out cases keep both, to be scored on."""
    changed(source, folder, absent="unknown")
    labels = {case.id: case.label for case in open_dataset(folder).cases}
    order = np.random.default_rng(0).permutation(split.train)
    for case in order[len(order) // 10 :]:
        (volume,), header = read_image(labels[case])
        write_image(labels[case], np.where(volume.data == 2, 0, volume.data), header)
    return folder, split


def with_optional_contrast(source: Path, folder: Path, split: Split) -> Arm:
    return changed(source, folder, optional_channels=["T1c"]), split


def without_contrast(source: Path, folder: Path, split: Split) -> Arm:
    for path in changed(source, folder, channel_names=["T1", "FLAIR"]).glob("imagesTr/*_0002.*"):
        path.unlink()
    return folder, split


def changed(source: Path, folder: Path, **settings: object) -> Path:
    shutil.copytree(source, folder, copy_function=shutil.copyfile, ignore=shutil.ignore_patterns("*Ts"))
    write_json(folder / "dataset.json", json.loads((source / "dataset.json").read_text()) | settings)
    return folder


ARMS: dict[str, tuple[str, Callable[[Path, Path, Split], Arm]]] = {
    "complete_patients": ("head_and_neck", unchanged),
    "every_patient": ("head_and_neck", every_patient),
    "both_parts": ("hippocampus", unchanged),
    "posterior_removed": ("hippocampus", with_posterior_removed),
    "optional_contrast": ("glioma", with_optional_contrast),
    "without_contrast": ("glioma", without_contrast),
}


def scores(summary: Path) -> str:
    """Each label's Dice and number of cases, after the mean over the labels that every held-out case has."""
    labels = [each for each in json.loads(summary.read_text())["statistics"].values() if each["cases"]]
    most = max(each["cases"] for each in labels)
    mean = np.mean([each["Dice"]["mean"] for each in labels if each["cases"] == most])
    return f"{mean:.4f}; " + ", ".join(f"{s['name']} {s['Dice']['mean']:.4f} ({s['cases']})" for s in labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public datasets")
    parser.add_argument("work", type=Path)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--folds", nargs="+", type=int, choices=range(5), default=[0])
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--like", type=Path, help="a plan.json whose spacing, patch and network all arms take")
    asked = parser.parse_args()
    for arm in asked.arms:
        (name, make), datasets = ARMS[arm], Datasets(asked.data, asked.work / arm)
        splits = read_json(datasets.splits(name, 5), list[Split], "")
        for fold in asked.folds:
            work = asked.work / arm / f"fold_{fold}"
            shutil.rmtree(work, ignore_errors=True)
            dataset, split = make(datasets.folder(name), work / "dataset", splits[fold])
            write_json(work / "splits.json", [split.model_dump()])
            plan = autoseg.plan(dataset, work / "experiment", splits=work / "splits.json", steps=asked.steps)
            if asked.like:
                other = read_json(asked.like, Plan, "")
                plan = plan.model_copy(update={name: getattr(other, name) for name in GEOMETRY})
                write_json(work / "experiment" / "plan.json", plan)
            print(f"{arm}: {plan.batch_size} patches of {plan.patch_size} voxels at {plan.spacing} mm", flush=True)
            autoseg.train(work / "experiment", report=False)
            for path in sorted((work / "experiment" / "cv").rglob("summary.json")):
                print(f"{arm}, {asked.steps} steps, fold {fold}, {path.parent.name}: {scores(path)}", flush=True)


if __name__ == "__main__":
    main()
