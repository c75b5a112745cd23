"""The report's plots, by caption. Users' names go in captions and never in a figure, so any script can be shown."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator

from autoseg.core.plans import Plan
from autoseg.core.units import units_of
from autoseg.planning.fingerprint import Fingerprint
from autoseg.preprocessing.intensity import PERCENTILES
from autoseg.quality.calibration import Review
from autoseg.report.charts import (
    PLAIN_COLOUR,
    Plots,
    add_plot,
    dice_plots,
    draw_distributions,
    draw_points,
    line_colours,
    use_log_scale,
)
from autoseg.report.evidence import Evidence, History, patch_dice

Triple = Sequence[float] | np.ndarray
MOST_CHANNELS_PLOTTED = 4


def data_plots(fingerprint: Fingerprint, plan: Plan) -> Plots:
    plots: Plots = {}
    cases = fingerprint.cases.values()
    axes, thickest = units_of(plan.in_pixels).axes, int(np.argmax([spread.median for spread in fingerprint.spacing_mm]))
    is_2d = all(case.shape[0] == 1 for case in cases)
    across, up = ("horizontal", "vertical") if is_2d else ("in plane", axes[thickest])

    def flattened(triple: Triple) -> tuple[float, float]:
        return (triple[2], triple[1]) if is_2d else (float(np.delete(triple, thickest).mean()), triple[thickest])

    def draw_sizes(caption: str, unit: str, triples: Sequence[Triple], planned: Triple) -> None:
        panel, points = add_plot(plots, caption), list(map(flattened, triples))
        draw_points(panel, [points], f"{unit} {across}, mm", f"{unit} {up}, mm", [PLAIN_COLOUR])
        panel.plot(*flattened(planned), "x", color="crimson", markersize=9)
        width, height = 1.1 * np.max([*points, flattened(planned)], axis=0)
        panel.set(xlim=(0, width), ylim=(0, height))

    if not plan.in_pixels:
        spacings = [case.spacing_mm for case in cases]
        draw_sizes("Voxel size of each scan. The cross is the network's.", "Spacing", spacings, plan.spacing)
    extents = [case.extent_mm for case in cases]
    patch_mm = np.multiply(plan.patch_size, plan.spacing)
    draw_sizes("Field of view of each scan. The cross is the training patch.", "Extent", extents, patch_mm)

    panel = add_plot(plots, "Volume of each label, in the cases that have it.")
    by_label = zip(*(case.labels for case in cases), strict=True)
    draw_distributions(panel, [[label.volume_ml for label in found if label] for found in by_label], "Volume, ml")
    use_log_scale(panel)

    for index, channel in enumerate(fingerprint.channels[:MOST_CHANNELS_PLOTTED]):
        panel = add_plot(plots, f"Intensities of channel {index} ({channel.name}), with a line for each scan.")
        # One broken line is drawn far faster than a line for each scan.
        levels = np.array([(*case.channels[index].percentiles, np.nan) for case in cases])
        panel.plot(np.tile((*PERCENTILES, np.nan), len(cases)), levels.ravel(), color=PLAIN_COLOUR, linewidth=0.4)
        panel.set(xlabel="Percentile", ylabel="Value")
        if channel.darkest.low >= 0 and channel.brightest.high > 20 * channel.brightest.low > 0:
            panel.set_yscale("symlog", linthresh=channel.brightest.low / 10)
        panel.yaxis.set_major_formatter(EngFormatter(sep=""))
    return plots


def draw_learning_curves(loss_axes: Axes, dice_axes: Axes, runs: Mapping[str, Sequence[History]]) -> None:
    """Draw each history in its name's colour. Training loss is dashed, and validation loss solid."""
    for name, colour in line_colours(list(runs)).items():
        for history in runs[name]:
            steps, style = [entry.step for entry in history], {"color": colour, "linewidth": 1, "alpha": 0.75}
            loss_axes.plot(steps, [entry.training_loss for entry in history], "--", **style)  # type: ignore[arg-type]
            loss_axes.plot(steps, [entry.validation_loss for entry in history], **style)  # type: ignore[arg-type]
            dice_axes.plot(steps, patch_dice(history), **style)  # type: ignore[arg-type]
    loss_axes.set(xlabel="Step", ylabel="Loss", ylim=(0, None))
    dice_axes.set(xlabel="Step", ylabel="Dice on validation patches", ylim=(0, 1))


def learning_plots(runs: Mapping[str, Sequence[History]]) -> Plots:
    plots: Plots = {}
    loss = add_plot(plots, "Loss of each fold: dashed on training patches, solid on validation patches.")
    dice = add_plot(plots, "Dice of each fold on a few validation patches. It is a guide, and not the score.")
    draw_learning_curves(loss, dice, runs)
    return plots


def score_plots(cases: Sequence[Sequence[Review]]) -> Plots:
    scored = [[(r, r.dice) for r in label if r.dice is not None] for label in zip(*cases, strict=True)]
    plots = dice_plots([[(review.reference_ml, dice) for review, dice in label] for label in scored])
    expected = [[(r.expected_dice, dice) for r, dice in label if r.expected_dice is not None] for label in scored]
    if any(expected):
        panel = add_plot(plots, "Dice against what the model expected. Far below the line, the label may be at fault.")
        draw_points(panel, expected, "Expected Dice", "Dice")
        _draw_diagonal(panel)
    return plots


def growth_plots(evidence: Evidence, cases: int) -> Plots:
    """Set this generation, which has so many labelled `cases`, beside the earlier ones."""
    plots: Plots = {}
    if change := evidence.change:
        panel = add_plot(plots, "Dice of each held-out case, before and now. Above the line, the new model is better.")
        draw_points(panel, [change.pairs], "Dice of the earlier model", "Dice of this model", [PLAIN_COLOUR])
        _draw_diagonal(panel)
    earlier = [(each.cases, each.dice) for each in evidence.lineage.earlier if each.dice is not None]
    if earlier and (estimate := evidence.estimate):
        caption = "Dice against the number of labelled cases, each model on its own cases. The cross is this one."
        panel, points = add_plot(plots, caption), [*earlier, (cases, estimate.mean)]
        panel.plot(*zip(*points, strict=True), color=PLAIN_COLOUR, linewidth=0.8)
        draw_points(panel, [earlier], "Labelled cases", "Cross-validation Dice", [PLAIN_COLOUR])
        panel.plot(cases, estimate.mean, "x", color="crimson", markersize=9)
        panel.set(xlim=(0, 1.1 * max(count for count, _ in points)), ylim=(max(np.min(points, axis=0)[1] - 0.05, 0), 1))
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return plots


def _draw_diagonal(panel: Axes) -> None:
    span = (max(min(panel.dataLim.min) - 0.02, 0), 1)
    panel.plot(span, span, color=PLAIN_COLOUR, linewidth=0.6)
    panel.set(xlim=span, ylim=span)
