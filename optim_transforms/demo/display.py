"""Progress bars, the table and the plot: all that needs the `demo` extra."""

import io
from collections.abc import Iterable
from typing import NamedTuple

from matplotlib.figure import Figure
from tqdm import tqdm

from optim_transforms._compare.trainer import Point


class Result(NamedTuple):
    """One optimizer's run."""

    title: str
    rate: float
    state_bytes: int
    curve: list[Point]


def follow(title: str, reports: Iterable[Point], steps: int) -> list[Point]:
    """Collects `reports` behind a progress bar."""
    curve = []
    with tqdm(total=steps, desc=f"{title:<15}", unit="step") as bar:
        for report in reports:
            curve.append(report)
            bar.set_postfix_str(f"validation loss {report.loss:.3f}", refresh=False)
            bar.update(report.step - bar.n)
    return curve


def table(results: list[Result]) -> str:
    """A line for each run."""
    lines = [f"{'optimizer':<16}{'rate':>8}{'validation loss':>18}{'time a step':>14}{'state':>11}"]
    for title, rate, state_bytes, curve in results:
        last = curve[-1]
        lines.append(
            f"{title:<16}{rate:>8g}{last.loss:>18.3f}"
            f"{1e3 * last.seconds / last.step:>11.1f} ms{state_bytes / 1e6:>8.2f} MB"
        )
    return "\n".join(lines)


def plot(results: list[Result]) -> bytes:
    """The learning curves, against steps and against time, as a PNG."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for result in results:
        steps, seconds, losses = zip(*result.curve, strict=True)
        by_step.plot(steps, losses, marker=".", label=result.title)
        by_time.plot(seconds, losses, marker=".")
    by_step.set(xlabel="step", ylabel="validation loss (nats a byte)")
    by_time.set(xlabel="seconds of training")
    for axes in (by_step, by_time):
        axes.grid(alpha=0.3)
    by_step.legend()
    figure.suptitle("A byte-level transformer, trained with each optimizer at its tuned settings")
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=110)
    return png.getvalue()
