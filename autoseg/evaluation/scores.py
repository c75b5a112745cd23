"""A set of cases' scores as cases.csv and summary.json."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from autoseg.evaluation.metrics import LabelScores
from autoseg.evaluation.statistics import mean_interval
from autoseg.labels import Label, LabelSet
from autoseg.storage import write_json
from autoseg.tables import write_csv

Scores = Mapping[str, Sequence[LabelScores]]
"""Each case's scores, in the order of the labels."""

_NNUNET_NAMES = {"dice": "Dice", "iou": "IoU", "tp": "TP", "fp": "FP", "fn": "FN", "tn": "TN"}
_OVERLAPS = ("Dice", "IoU", "precision", "recall", "surface_dice")
_DISTANCES = ("assd_mm", "hd95_mm", "hd_mm")
_LESIONS = ("lesions_found", "lesions_missed", "lesions_invented")


def mean_dice(scores: Scores) -> float | None:
    """The mean over labels of each label's mean over cases."""
    return _mean(_mean(score.dice for score in label) for label in zip(*scores.values(), strict=True))


def write_scores(
    folder: Path, scores: Scores, labels: LabelSet, patients: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """Write both files and return the summary. A case that `patients` does not list is a patient of its own."""
    keys = [_nnunet_key(label) for label in labels.labels]
    per_case = {case: dict(zip(keys, map(_metrics, row), strict=True)) for case, row in scores.items()}
    per_label = {key: [metrics[key] for metrics in per_case.values()] for key in keys}
    owners = [(patients or {}).get(case, case) for case in scores]
    means = {key: _means(rows) for key, rows in per_label.items()}
    summary = {
        "foreground_mean": _means(list(means.values())),
        "mean": means,
        "statistics": {
            key: {"name": label.name, **_statistics(per_label[key], owners)}
            for key, label in zip(keys, labels.labels, strict=True)
        },
        "metric_per_case": [{"case": case, "metrics": metrics} for case, metrics in per_case.items()],
    }
    write_csv(folder / "cases.csv", [{"case": case, **asdict(score)} for case, row in scores.items() for score in row])
    write_json(folder / "summary.json", summary)
    return summary


def _nnunet_key(label: Label) -> str:
    return str(label.members if len(label.members) > 1 else label.members[0])


def _metrics(score: LabelScores) -> dict[str, Any]:
    metrics = {_NNUNET_NAMES.get(name, name): value for name, value in vars(score).items() if name != "label"}
    return {**metrics, "n_pred": score.tp + score.fp, "n_ref": score.tp + score.fn}


def _mean(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return float(np.mean(defined)) if defined else None


def _means(rows: Sequence[Mapping[str, Any]]) -> dict[str, float | None]:
    return {name: _mean(row[name] for row in rows) for name in (rows[0] if rows else ["Dice"])}


def _statistics(rows: Sequence[Mapping[str, Any]], patients: Sequence[str]) -> dict[str, Any]:
    scored = [index for index, row in enumerate(rows) if row["Dice"] is not None]
    owners = [patients[index] for index in scored]
    return {
        "cases": len(scored),
        "patients": len(set(owners)),
        **{name: sum(row[name] for row in rows) for name in _LESIONS},
        **{
            name: _spread([rows[index][name] for index in scored], owners, higher_is_better=name in _OVERLAPS)
            for name in (*_OVERLAPS, *_DISTANCES)
        },
    }


def _spread(values: Sequence[float], patients: Sequence[str], higher_is_better: bool) -> dict[str, Any]:
    interval = mean_interval(values, patients)
    best_first = sorted(values, reverse=higher_is_better)
    return {
        "mean": _mean(values),
        "sd": float(np.std(values, ddof=1)) if len(values) > 1 else None,
        "median": float(np.median(values)) if values else None,
        "interval": list(interval) if interval else None,
        "mean_of_best_95": _mean(best_first[: len(values) - len(values) // 20]),
    }
