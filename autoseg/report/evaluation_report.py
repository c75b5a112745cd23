"""The tables and the report.html of `autoseg evaluate`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL.Image import Image

from autoseg.core.errors import first_few
from autoseg.core.units import Units
from autoseg.evaluation.ranking import Method, ScoredScan, defined_values, rank_rows
from autoseg.evaluation.scores import LESION_COUNTS
from autoseg.evaluation.statistics import estimate_dice, mean_of_known, typical_cases
from autoseg.report import charts
from autoseg.report.markup import Entry, Sheet
from autoseg.report.rendering import render
from autoseg.report.score_tables import BLANK, COLUMNS, Columns, p_text, score_entries

_OVERLAP: Columns = {heading: COLUMNS[heading] for heading in ("Dice", "Precision", "Recall")}
_SURFACE: Columns = {
    **{heading: COLUMNS[heading] for heading in ("Surface Dice", "ASSD (mm)", "HD95 (mm)")},
    "Median HD95 (mm)": ("hd95_mm", "median", 2),
    "APL (mm)": ("apl_mm", "mean", 0),
}
_TESTED = {
    metric: (heading, decimals)
    for heading, (metric, statistic, decimals) in {**_OVERLAP, **_SURFACE}.items()
    if statistic == "mean"
}


@dataclass(frozen=True)
class EvaluationReport:
    methods: Sequence[Method]
    """The predictions and, if there is one, the baseline."""
    summary: Mapping[str, Any]
    """The content of summary.json."""
    units: Units

    @cached_property
    def sheets(self) -> list[Sheet]:
        return [*self._scores(), self._volumes(), *self._paired()]

    def html(self, title: str, draw: Callable[[ScoredScan], Image], with_images: bool) -> str:
        scans = {scan.case: scan for scan in self.methods[0].scans}
        dice = {case: [score.dice for score in scan.labels] for case, scan in scans.items()}
        examples = [(role.capitalize(), case, mean_of_known(dice[case])) for case, role in typical_cases(dice).items()]
        return render(
            "evaluation.html",
            self.units.in_pixels,
            title=title,
            summary=self.summary,
            sheets=self.sheets,
            tests=self._tests,
            scans=list(scans.values()),
            scores=[score for own in dice.values() for score in own],
            patients=defined_values(self.methods[0], "dice", None)[1],
            overall=estimate_dice(np.array(list(dice.values()), float), [scan.patient for scan in scans.values()]),
            examples=examples,
            pictures={case: draw(scans[case]) for _, case, _ in examples},
            with_images=with_images,
            line_colours=charts.line_colours(self._names),
            score_plots=self._score_plots(),
            volume_plots=self._bland_altman_plots(),
        )

    @property
    def _tests(self) -> list[Mapping[str, Any]]:
        return [test for test in self.summary.get("against_baseline", ()) if test["patients"]]

    @property
    def _labels(self) -> list[Mapping[str, Any]]:
        return list(self.summary["statistics"].values())

    @property
    def _names(self) -> list[str]:
        return [label["name"] for label in self._labels]

    def _scores(self) -> list[Sheet]:
        overlaps, surfaces = [], []
        for index, name in enumerate(self._names):
            for method, standing in zip(self.methods, rank_rows(self.methods, index), strict=True):
                interval, count = standing.spreads["dice"].interval, len(defined_values(method, "dice", index)[0])
                first = Entry(f"{name}, {method.method}" if self._tests else name)
                overlaps.append(
                    [first, Entry(str(count)), *score_entries(standing, _OVERLAP), _span(interval, "{:.3f}")]
                )
                surfaces.append([first, *score_entries(standing, _SURFACE)])
        tolerances = self.summary["label_tolerances_mm"]
        usual = Counter(tolerances.values()).most_common(1)[0][0]
        unit = self.units.length
        others = "".join(f", and of {mm:g} {unit} for {name}" for name, mm in tolerances.items() if mm != usual)
        notes = [
            f"Mean ± SD. Surface Dice and the added path length (APL) have a tolerance of {usual:g} {unit}{others}.",
            "Where one mask is empty, distances are the scan's diagonal.",
        ]
        header = ["Label", "Cases", *_OVERLAP, "95% interval of Dice"]
        return [
            Sheet("Overlap with the reference", header, overlaps, list(self._notes())),
            Sheet("Agreement of the surfaces", ["Label", *map(self.units.heading, _SURFACE)], surfaces, notes),
        ]

    def _notes(self) -> Iterator[str]:
        bold = " The better values are bold." if self._tests else ""
        yield f"Mean ± SD over the cases in which the label is in the reference or the prediction.{bold}"
        for method in self.methods:
            if method.missing:
                yield f"The {method.method} had no file for {first_few(method.missing)}, so each scores the worst."
        if left_out := self.summary["left_out"]:
            yield f"{len(left_out)} case(s) are left out: {first_few(left_out)}."

    def _volumes(self) -> Sheet:
        rows = []
        for label in self._labels:
            bias = label["volume_bias"]
            figures = (("{:.2f}", "reference_ml"), ("{:+.2f}", "ml"), ("{:+.1f}", "percent"))
            cells = [BLANK if bias[key] is None else Entry(form.format(bias[key])) for form, key in figures]
            counts = [Entry(str(label[name])) for name in LESION_COUNTS]
            rows.append([Entry(label["name"]), *cells, _span(bias["limits_ml"], "{:+.2f}"), *counts])
        header = ["Label", "Reference (ml)", "Bias (ml)", "Bias (%)", "Limits of agreement (ml)"]
        notes = [
            "Bias is the mean of predicted minus reference volume, and its limits lie 1.96 SD to either side.",
            "Found, missed and false count connected components, by whether they overlap the other mask.",
        ]
        return Sheet(
            "Volumes of the predictions", [*map(self.units.heading, header), "Found", "Missed", "False"], rows, notes
        )

    def _paired(self) -> Iterator[Sheet]:
        """Give one table of all metrics or, with several labels, one for each metric."""
        several, tables = len(self._names) > 1, defaultdict(list)
        for test in self._tests:
            heading, decimals = _TESTED[test["metric"]]
            heading, form = self.units.heading(heading), f"{{:+.{decimals}f}}"
            texts = (test["label"] if several else heading, str(test["patients"]), form.format(test["difference"]))
            row = [*map(Entry, texts), _span(test["interval"], form), Entry(p_text(test["p_value"]))]
            tables[heading if several else self._names[0]].append(row)
        corrected = ", which alone has Holm's correction for the number of labels" if several else ""
        notes = [
            "Each patient counts once, and a rightly empty prediction scores the best. Intervals are by bootstrap.",
            f"p: two-sided Wilcoxon signed-rank test{corrected}.",
        ]
        header = ["Label" if several else "Metric", "Patients", "Mean difference", "95% interval", "p"]
        return (Sheet(f"Predictions minus baseline: {title}", header, rows, notes) for title, rows in tables.items())

    def _values(self, metric: str, label: int) -> list[float]:
        return defined_values(self.methods[0], metric, label)[0]

    def _score_plots(self) -> charts.Plots:
        labels = range(len(self._names))
        return charts.dice_plots(
            [list(zip(self._values("reference_ml", each), self._values("dice", each), strict=True)) for each in labels]
        )

    def _bland_altman_plots(self) -> charts.Plots:
        plots: charts.Plots = {}
        for index, label in enumerate(self._labels):
            if not label["cases"]:
                continue
            reference, predicted = (np.array(self._values(name, index)) for name in ("reference_ml", "prediction_ml"))
            panel = charts.add_plot(plots, label["name"], left=0.25)  # For signed figures of five digits.
            points = list(zip((reference + predicted) / 2, predicted - reference, strict=True))
            colour = charts.line_colours(self._names)[label["name"]]
            charts.draw_points(panel, [points], "Mean of both volumes, ml", "Predicted - reference, ml", [colour])
            panel.axhline(0, color="lightgrey", linewidth=0.6, zorder=0)
            panel.axhline(label["volume_bias"]["ml"], color=charts.PLAIN_COLOUR, linewidth=1)
            for limit in label["volume_bias"]["limits_ml"] or ():
                panel.axhline(limit, color=charts.PLAIN_COLOUR, linewidth=0.8, linestyle="--")
        return plots


def _span(interval: Sequence[float] | None, form: str) -> Entry:
    return Entry(" to ".join(map(form.format, interval))) if interval else BLANK
