"""Draws a comparison. Only this module needs Matplotlib."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import pyplot, ticker
from matplotlib.figure import Figure

from optim_transforms._compare.comparison import Row
from optim_transforms._compare.trainer import Point

# Okabe and Ito's colours, with markers that tell the lines apart in grey too.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "os^Dv<>P"


def plot(rows: Mapping[str, Row], curves: Mapping[str, Sequence[Sequence[Point]]]) -> Figure:
    """The score against steps, seconds and the learning rate."""
    figure, panels = pyplot.subplots(1, 3, figsize=(10, 3.3), dpi=150, layout="constrained")
    by_step, by_time, by_rate = panels
    styles = zip(itertools.cycle(_COLOURS), itertools.cycle(_MARKERS))
    for (name, row), (colour, marker) in zip(rows.items(), styles, strict=False):
        style = {"color": colour, "marker": marker, "markersize": 3.5, "linewidth": 1.4}
        steps, seconds, scores = np.transpose(row.curve)
        seeds = np.array([[point.loss for point in curve[: len(steps)]] for curve in curves[name]])
        for axes, x in ((by_step, steps), (by_time, seconds)):
            axes.plot(x, scores, label=name, **style)
            axes.fill_between(x, seeds.min(0), seeds.max(0), color=colour, alpha=0.2, linewidth=0)
        rates, trials = np.transpose(sorted(row.trials.items()))
        by_rate.plot(rates, trials, **style)
        by_rate.scatter(
            row.learning_rate, row.trials[row.learning_rate], 90, "none", edgecolors=colour
        )
        diverged, edge = rates[np.isinf(trials)], by_rate.get_xaxis_transform()
        off_scale = {"transform": edge, "clip_on": False, "in_layout": False}
        by_rate.plot(diverged, np.ones_like(diverged), "x", color=colour, **off_scale)

    by_step.set(
        xlabel="Step", ylabel="Score (lower is better)", title="Mean and range of the seeds"
    )
    by_time.set(xlabel="Training time (s)", title="The same runs, by time")
    by_rate.set(xlabel="Peak learning rate", xscale="log", title="Final score on seed 0")
    along = [point.loss for each in curves.values() for curve in each for point in curve]
    for axes in (by_step, by_time):
        axes.set_xlim(left=0)
        _fit(axes, along)
    # A rate that blows up must not flatten the curve near the best one.
    worst = max(filter(np.isfinite, along), default=np.inf)
    tried = [sorted(row.trials.values()) for row in rows.values()]
    _fit(by_rate, [x for each in tried for at, x in enumerate(each) if at < 3 or x <= worst])
    for axes in panels:
        axes.grid(alpha=0.25, linewidth=0.6)
        axes.spines[["top", "right"]].set_visible(False)
        axes.title.set_fontsize("medium")
    handles, names = by_step.get_lines(), [*rows]
    figure.legend(
        handles, names, loc="outside lower center", ncols=min(len(rows), 6), frameon=False
    )
    pyplot.close(figure)  # or a notebook would show it twice
    return figure


def _fit(axes: Any, scores: list[float]) -> None:
    """Shows the finite `scores`, on a logarithmic axis if they span more than a decade."""
    finite = [score for score in scores if np.isfinite(score)]
    if not finite or (low := min(finite)) == (high := max(finite)):
        return
    if 0 < 10 * low < high:
        margin = (high / low) ** 0.06
        axes.set(yscale="log", ylim=(low / margin, high * margin))
        if high < 1000 * low:
            axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set(major_formatter="{x:g}", minor_formatter=ticker.NullFormatter())
    else:
        axes.set_ylim(low - 0.06 * (high - low), high + 0.06 * (high - low))
