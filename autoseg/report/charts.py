"""The plots that several pages share. None uses pyplot, so no global state is touched."""

import itertools
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

LINE_COLOURS = (
    "#d98600", "#0091c2", "#d93f8e", "#1f9e57", "#7e62d9", "#c81e1e", "#9c9400", "#1c2430", "#7a4a21", "#1f3fbf",
    "#8c96a3", "#35d0ba",
)  # fmt: skip
PLAIN_COLOUR = "#44546a"

Plots = dict[str, Figure]
"""Figures by their captions."""
Points = Sequence[tuple[float, float]]


def line_colours(names: Sequence[str]) -> dict[str, str]:
    return dict(zip(names, itertools.cycle(LINE_COLOURS)))


def dice_plots(scored: Sequence[Points]) -> Plots:
    """Plot each label's cases, which are given as the reference's volume and the Dice."""
    plots: Plots = {}
    if any(scored):
        panel = add_plot(plots, "Dice of each label, over the scored cases.")
        draw_distributions(panel, [[dice for _, dice in label] for label in scored], "Dice")
        panel.set_xlim(right=1)
    sizes = [[(volume_ml, dice) for volume_ml, dice in label if volume_ml] for label in scored]
    if any(sizes):
        panel = add_plot(plots, "Dice against size. Small structures score lower for the same error of the outline.")
        draw_points(panel, sizes, "Labelled volume, ml", "Dice")
        panel.set_ylim(top=1)
        use_log_scale(panel)
    return plots


def draw_points(
    panel: Axes, groups: Sequence[Points], across: str, up: str, colours: Sequence[str] = LINE_COLOURS
) -> None:
    size = 4.5 if sum(map(len, groups)) < 300 else 3
    for points, colour in zip(groups, itertools.cycle(colours)):
        x, y = np.reshape(points, (-1, 2)).T
        panel.plot(x, y, "o", color=colour, markersize=size, markeredgewidth=0, alpha=0.6, clip_on=False)
    panel.set(xlabel=across, ylabel=up)


def draw_distributions(panel: Axes, groups: Sequence[Sequence[float]], across: str) -> None:
    """Draw cumulative distributions, so that no choice of bins hides a tail and labels share one panel."""
    for values, colour in zip(groups, itertools.cycle(LINE_COLOURS)):
        if len(values):
            panel.ecdf(values, color=colour)
    panel.set(xlabel=across, ylabel="Share of cases at or below", ylim=(0, 1))


def use_log_scale(panel: Axes) -> None:
    """Make the x axis logarithmic, with plain numbers for ticks."""
    panel.set_xscale("log")
    low, high = panel.get_xlim()
    steps = (1,) if high > 200 * low else (1, 3) if high > 20 * low else (1, 2, 5)
    panel.xaxis.set_major_locator(LogLocator(subs=steps) if high > 5 * low else MaxNLocator(4))
    panel.xaxis.set_minor_locator(NullLocator())
    panel.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))


def add_plot(plots: Plots, caption: str, left: float = 0.19) -> Axes:
    """Add a figure with fixed margins, since a computed layout takes as long as drawing."""
    plots[caption] = Figure((3.2, 2.72), dpi=130)
    panel = plots[caption].add_axes((left, 0.17, 0.95 - left, 0.79))
    panel.spines[["top", "right"]].set_visible(False)
    panel.tick_params(labelsize=8)
    for axis in (panel.xaxis, panel.yaxis):
        axis.set_major_locator(MaxNLocator(5, steps=(1, 2, 5, 10)))
        axis.label.set_fontsize(9)
    return panel
