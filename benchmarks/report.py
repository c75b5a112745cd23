"""Rewrites the tables between the markers in docs/, and the plot, from results/.

A marker names a table and the precision of the processor that it was measured on.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

from autoseg.planning.rules import times
from autoseg.progress import duration
from autoseg.storage import write_text
from benchmarks.datasets import DERIVED, PUBLIC
from benchmarks.ours import CHOICES, Figures

RESULTS = Path(__file__).with_name("results")
DOCS = Path(__file__).parents[1] / "docs"
NNUNET_STEPS = 250_000
NNUNET_PUBLISHED_HIPPOCAMPUS = 0.8891
NNUNET_PET_FOLD_0 = (1273, 0.769)
"""Seconds and Dice of nnUNetTrainer_5epochs, from an earlier run on two cores with bfloat16."""
TITLES = {"sarcoma_ct": "Sarcoma CT", "sarcoma_pet": "Sarcoma PET"}

Results = Mapping[str, Figures]


def title(name: str) -> str:
    return TITLES.get(name, name.replace("_", " ").capitalize())


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (headings, ["---"] * len(headings), *rows))


def runs(results: Results, section: str, names: Iterable[str]) -> list[tuple[str, Figures]]:
    """By dataset, and then by budget."""
    found = [(name, run) for name in names for key, run in results.items() if key.startswith(f"{section}/{name}/")]
    return sorted(found, key=lambda entry: (list(names).index(entry[0]), entry[1]["budget_seconds"]))


def accuracy(results: Results, section: str, names: Iterable[str]) -> str:
    return table(
        ("Dataset", "Budget", "Took", "Dice", "False components a scan", "Spacing, mm", "Patch", "Steps a fold"),
        (
            (
                title(name), duration(run["budget_seconds"]), f"{run['seconds']:.0f} s", f"{run['dice']:.4f}",
                run["false_components"], times(run["spacing"]), times(run["patch_size"]), run["steps"],
            )
            for name, run in runs(results, section, names)
        ),
    )  # fmt: skip


def choices(results: Results) -> str:
    def cell(name: str, choice: str) -> str:
        run = results.get(f"choices/{name}/{choice}")
        return "{:.3f}, {:.3f} ({})".format(*run["dice"], run["steps"]) if run else "-"

    rows = [[title(name), *(cell(name, choice) for choice in CHOICES)] for name in (*PUBLIC, *DERIVED)]
    return table(("Dataset", *(f"`{choice}`" for choice in CHOICES)), (row for row in rows if set(row[1:]) != {"-"}))


def long_plans(results: Results) -> str:
    return table(
        ("Dataset", "Budget", "Spacing, mm", "Patch", "Batch", "Steps", "Weights", "Networks"),
        (
            (
                title(name), budget, times(plan["spacing"]), times(plan["patch_size"]), plan["batch_size"],
                f"{plan['steps']:,}", f"{plan['weights'] / 1e6:.1f} M", plan["networks"],
            )
            for name in (*PUBLIC, *DERIVED)
            for budget, plan in results.get(f"long_plans/{name}", {}).items()
        ),
    )  # fmt: skip


def versus(job: str, ours: float, theirs: float, unit: str = "s") -> tuple[str, ...]:
    return job, f"{ours:.3g} {unit}", f"{theirs:.3g} {unit}", f"{theirs / ours:.1f}x"


def speed(results: Results) -> str:
    rows = []
    for name in PUBLIC:
        ours, theirs = runs(results, "five_folds", [name]), results.get(f"nnunet/plan/{name}")
        if ours and theirs:
            seconds = ours[0][1]["plan_seconds"]
            rows.append(versus(f"Plan {title(name)}", seconds, theirs["seconds"]))
            rows.append(versus("... against its fastest worker count", seconds, theirs["fastest_seconds"]))
    for name, scan in (("sarcoma_ct", "the 512 x 512 x 41 CT"), ("hippocampus", "one hippocampus scan")):
        keys = (f"{section}/{name}" for section in ("predict", "nnunet/predict", "nnunet/predict_fastest"))
        run, peer, fastest = map(results.get, keys)
        if run and peer:
            rows.append(versus(f"Predict {scan}", run["seconds"], peer["seconds"]))
            rows.append(versus("... peak memory", run["peak_gb"], peer["peak_gb"], "GB"))
            rows += [versus("... against its fastest mode", run["seconds"], fastest["seconds"])] if fastest else []
            rows.append(("... by `autoseg.predict`, once imported", f"{run['api_seconds']:.2g} s", "", ""))
    if start := results.get("start_up"):
        rows.append(
            ("`--help`; refusing a wrong path", "{help_seconds} s; {refusal_seconds} s".format(**start), "", "")
        )
    return table(("Job", "autoseg", "nnU-Net", "Ratio"), rows)


def steps(results: Results) -> str:
    return table(
        ("Dataset", "autoseg step", "Memory", "nnU-Net step", "Memory", "Its five folds, extrapolated"),
        (
            (
                title(name), f"{run['seconds'] / (5 * run['steps']):.3f} s", f"{run['peak_gb']:.1f} GB",
                f"{peer['seconds']:.3g} s", f"{peer['peak_gb']:.1f} GB",
                f"{5 * NNUNET_STEPS * peer['seconds'] / 86400:.0f} days",
            )
            for name in PUBLIC
            for _, run in runs(results, "five_folds", [name])[:1]
            if (peer := results.get(f"nnunet/step/{name}"))
        ),
    )  # fmt: skip


def plot(by_precision: Mapping[str, Results]) -> None:
    figure = Figure((10, 3.6), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(PUBLIC)), PUBLIC, strict=True):
        for precision, results in by_precision.items():
            style = {"linestyle": "-"} if precision == "bfloat16" else {"linestyle": ":", "markerfacecolor": "white"}
            for section, folds, label, colour in (
                ("one_fold", 1, "fold 0", "C0"),
                ("five_folds", 5, "five folds", "C1"),
            ):
                points = [(run["seconds"] / folds, run["dice"]) for _, run in runs(results, section, [name])]
                seconds, dice = [x for x, _ in points], [y for _, y in points]
                axes.plot(seconds, dice, f"{colour}o", label=f"autoseg, {label}, {precision}", **style)
        if name == "sarcoma_pet":
            axes.plot(*NNUNET_PET_FOLD_0, "k^", label="nnU-Net, fold 0, five epochs")
        if name == "hippocampus" and (step := by_precision["bfloat16"].get("nnunet/step/hippocampus")):
            point = NNUNET_STEPS * step["seconds"], NNUNET_PUBLISHED_HIPPOCAMPUS
            axes.plot(*point, "ks", label="nnU-Net, five folds: published Dice, extrapolated time")
        axes.set(title=title(name), xscale="log", xlabel="seconds a fold", ylabel="Dice")
        axes.margins(0.1, 0.3)
        axes.set_xlim(10, max(axes.get_xlim()[1], 1000))
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    figure.legend(handles=list(lines.values()), fontsize=8, loc="outside lower center", ncols=3)
    figure.savefig(DOCS / "dice_against_time.png", dpi=110)


TABLES: dict[str, Callable[[Results], str]] = {
    "five_folds": partial(accuracy, section="five_folds", names=PUBLIC),
    "one_fold": partial(accuracy, section="one_fold", names=PUBLIC),
    "derived": partial(accuracy, section="one_fold", names=DERIVED),
    "choices": choices,
    "long_plans": long_plans,
    "speed": speed,
    "steps": steps,
}


def main() -> None:
    by_precision = {path.stem: json.loads(path.read_text()) for path in sorted(RESULTS.glob("*.json"))}

    def filled(marked: re.Match[str]) -> str:
        opening, name, precision, closing = marked.groups()
        return f"{opening}{TABLES[name](by_precision[precision])}\n{closing}"

    for page in DOCS.glob("*.md"):
        write_text(page, re.sub(r"(?s)(<!-- (\w+) (\w+) -->\n).*?(<!-- end -->)", filled, page.read_text("utf-8")))
    plot(by_precision)


if __name__ == "__main__":
    main()
