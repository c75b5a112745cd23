"""Makes the measurements whose names match, keeps them in results/, and rewrites the docs' tables from there."""

import argparse
import itertools
import json
from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from autoseg.devices import choose_device
from autoseg.storage import write_json
from benchmarks import report
from benchmarks.datasets import DERIVED, PUBLIC, Datasets
from benchmarks.ours import CHOICES, Autoseg, Figures
from benchmarks.peer import Nnunet

HERE = Path(__file__).parent
FIVE_FOLDS = {"hippocampus": ("5m", "10m", "1h"), "sarcoma_ct": ("10m",), "sarcoma_pet": ("5m",)}


def measurements(datasets: Datasets, nnunet_environment: Path) -> dict[str, Callable[[], Figures]]:
    """In an order in which each finds what it needs."""
    ours, peer = Autoseg(datasets), Nnunet(datasets, nnunet_environment)
    jobs: dict[str, Callable[[], Figures]] = {"start_up": ours.start_up}
    for name, budgets in FIVE_FOLDS.items():
        jobs |= {f"five_folds/{name}/{budget}": partial(ours.train, name, budget, False) for budget in budgets}
    one_fold = [
        *itertools.product(PUBLIC, ("30s", "2m", "8m")),
        *((name, "2m") for name in DERIVED),
        ("whole_scans", "10m"),
    ]
    jobs |= {f"one_fold/{name}/{budget}": partial(ours.train, name, budget, True) for name, budget in one_fold}
    for name, choice in itertools.product([*PUBLIC, *DERIVED], CHOICES):
        jobs[f"choices/{name}/{choice}"] = partial(ours.compare, name, choice)
    jobs |= {f"long_plans/{name}": partial(ours.long_plans, name) for name in ("sarcoma_ct", *DERIVED)}

    scans = {
        "sarcoma_ct": datasets.liver_scan(),
        "hippocampus": datasets.folder("hippocampus") / "imagesTr" / "hippocampus_001.nii.gz",
    }
    for name in PUBLIC:
        jobs |= {f"nnunet/plan/{name}": partial(peer.plan, name), f"nnunet/step/{name}": partial(peer.step, name)}
    for name, scan in scans.items():
        jobs[f"predict/{name}"] = partial(ours.predict, ours.experiment(name, "10m", False), scan)
        jobs[f"nnunet/predict/{name}"] = partial(peer.predict, name, scan, False)
        jobs[f"nnunet/predict_fastest/{name}"] = partial(peer.predict, name, scan, True)
    return jobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public datasets")
    parser.add_argument("patterns", nargs="*", help="such as '*' or 'five_folds/*'; with none, the names are listed")
    parser.add_argument("--work", type=Path, default=HERE / "work")
    parser.add_argument("--nnunet", type=Path, default=HERE / "work" / "nnunet_venv", help="made if it is missing")
    arguments = parser.parse_intermixed_args()
    jobs = measurements(Datasets(arguments.data.resolve(), arguments.work.resolve()), arguments.nnunet.resolve())
    path = report.RESULTS / f"{str(choose_device().precision).removeprefix('torch.')}.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    for name, measure in jobs.items():
        if not arguments.patterns:
            print(name, "" if name in results else "(not measured)")
        elif any(fnmatch(name, pattern) for pattern in arguments.patterns):
            results[name] = measure()
            print(name, results[name], flush=True)
            write_json(path, dict(sorted(results.items())))
    if arguments.patterns:
        report.main()


main()
