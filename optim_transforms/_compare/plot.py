"""Draws a comparison. Only this module needs Matplotlib."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import pyplot, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from optim_transforms._compare.search import LEARNING_RATE, Search
from optim_transforms._compare.trainer import Point

# Okabe and Ito's colours, with markers that tell the lines apart in grey too.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "os^Dv<>P"
_COLUMNS = 3

Style = Mapping[str, Any]
Curves = Mapping[str, Sequence[Sequence[Point]]]


def plot(curves: Curves, searches: Mapping[str, Search]) -> Figure:
    """The score against steps, seconds, the learning rate and each other hyperparameter."""
    keywords = [keyword for search in searches.values() for keyword in search.best]
    keywords = list(dict.fromkeys(keywords))
    count = 2 + len(keywords)
    rows = math.ceil(count / _COLUMNS)
    figure = pyplot.figure(figsize=(10, 0.3 + 3 * rows), dpi=150, layout="constrained")
    panels = [figure.add_subplot(rows, _COLUMNS, place + 1) for place in range(count)]
    looks = zip(curves, itertools.cycle(_COLOURS), itertools.cycle(_MARKERS))
    styles = {
        name: {"color": colour, "marker": marker, "markersize": 3.5, "linewidth": 1.4}
        for name, colour, marker in looks
    }

    scores = [point.loss for runs in curves.values() for curve in runs for point in curve]
    by_step, by_time, *by_keyword = panels
    for name, runs in curves.items():
        _draw_curves(by_step, by_time, runs, styles[name])
    by_step.set(xlabel="Step", title="Mean and range of the seeds")
    by_time.set(xlabel="Training time (s)", title="The same runs, by time")
    for axes in (by_step, by_time):
        axes.set_xlim(left=0)
        _fit(axes, scores)

    worst = max(filter(math.isfinite, scores), default=math.inf)
    for axes, keyword in zip(by_keyword, keywords, strict=True):
        _draw_searches(axes, keyword, searches, styles, worst)

    for axes in panels[::_COLUMNS]:
        axes.set_ylabel("Score (lower is better)")
    for axes in panels:
        axes.grid(alpha=0.25, linewidth=0.6)
        axes.spines[["top", "right"]].set_visible(False)
        axes.title.set_fontsize("medium")
    columns = min(len(curves), 6)
    figure.legend(by_step.lines, curves, loc="outside lower center", ncols=columns, frameon=False)
    pyplot.close(figure)  # or a notebook would show it twice
    return figure


def _draw_curves(
    by_step: Axes, by_time: Axes, runs: Sequence[Sequence[Point]], style: Style
) -> None:
    length = min(map(len, runs))
    steps, seconds, scores = np.transpose([curve[:length] for curve in runs], (2, 0, 1))
    for axes, x in ((by_step, steps.min(0)), (by_time, seconds.mean(0))):
        axes.plot(x, scores.mean(0), **style)
        axes.fill_between(
            x, scores.min(0), scores.max(0), color=style["color"], alpha=0.2, linewidth=0
        )


def _draw_searches(
    axes: Axes,
    keyword: str,
    searches: Mapping[str, Search],
    styles: Mapping[str, Style],
    worst: float,
) -> None:
    """The scores along one hyperparameter. The best has a ring, and a run that diverged a cross."""
    shown: list[float] = []
    for name, search in searches.items():
        if keyword not in search.best:
            continue
        colour = styles[name]["color"]
        trials = search.along(keyword)
        axes.plot(list(trials), list(trials.values()), **styles[name])
        best = search.best[keyword]
        axes.scatter(best, trials[best], s=90, facecolors="none", edgecolors=colour)
        diverged = [value for value, score in trials.items() if score == math.inf]
        on_top: Style = {
            "transform": axes.get_xaxis_transform(),
            "clip_on": False,
            "in_layout": False,
        }
        axes.plot(diverged, [1] * len(diverged), "x", color=colour, **on_top)
        # A value that blows up must not flatten the curve near the best one.
        ranked = sorted(trials.values())
        shown += ranked[:3] + [score for score in ranked if score <= worst]
    axes.set(xlabel=keyword, title="Final score on seed 0")
    if keyword == LEARNING_RATE:
        axes.set_xlabel("Peak learning rate")
        axes.set_xscale("log", base=2)
        _label_learning_rates(axes, searches)
    _fit(axes, shown)


def _label_learning_rates(axes: Axes, searches: Mapping[str, Search]) -> None:
    """Puts the ticks at some of the learning rates that were tried."""
    tried = sorted({rate for search in searches.values() for rate in search.along(LEARNING_RATE)})
    axes.xaxis.set_major_locator(ticker.FixedLocator(tried, nbins=4))
    axes.xaxis.set(major_formatter="{x:.3g}", minor_locator=ticker.NullLocator())


def _fit(axes: Axes, scores: Iterable[float]) -> None:
    """Shows the finite `scores`, on a logarithmic axis if they span more than a decade."""
    finite = set(filter(math.isfinite, scores))
    if len(finite) < 2:
        return
    low = min(finite)
    high = max(finite)
    if 0 < 10 * low < high:
        margin = (high / low) ** 0.06
        axes.set(yscale="log", ylim=(low / margin, high * margin))
        if high < 1000 * low:
            axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set(major_formatter="{x:g}", minor_formatter=ticker.NullFormatter())
    else:
        axes.set_ylim(low - 0.06 * (high - low), high + 0.06 * (high - low))
        axes.ticklabel_format(axis="y", useOffset=False)
