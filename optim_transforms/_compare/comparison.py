"""The result of `compare`, and its table."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from optim_transforms._compare.search import LEARNING_RATE, Search
from optim_transforms._compare.trainer import Point
from optim_transforms._inspect.explanation import format_bytes

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Row(NamedTuple):
    """One optimizer's result. All but `trials` is from the runs at its best settings."""

    learning_rate: float
    loss: float
    losses: tuple[float, ...]
    step_seconds: float
    compile_seconds: float
    state_bytes: int
    trials: dict[float, float]
    curve: tuple[Point, ...]
    hyperparameters: dict[str, float]


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found. It prints as a table, in a notebook too.

    Attributes:
        rows: A named tuple for each optimizer, under its name. It has the best `learning_rate`
            and `hyperparameters`; the final score of each seed in `losses`, and their mean in
            `loss`; `step_seconds`, `compile_seconds` and `state_bytes`; `trials`, a dict from each
            learning rate that was tried at those hyperparameters to its score on seed 0; and the
            mean learning `curve`, whose points are (`step`, `seconds`, `loss`). A run that diverged
            scores infinity.
    """

    rows: Mapping[str, Row]
    _searches: Mapping[str, Search]
    _curves: Mapping[str, Sequence[Sequence[Point]]]
    _doubts: tuple[str, ...]
    _ignores_seed: bool

    @property
    def best(self) -> str | None:
        """The name of the optimizer with the lowest mean score, or `None` if all diverged."""
        return next(iter(self._ranking()), None)

    @property
    def warnings(self) -> tuple[str, ...]:
        """A sentence for each optimizer that diverged, or whose result may not be a fair one."""
        lines = list(self._doubts)
        if self._ignores_seed:
            lines.append(
                "init and batches both ignore the seed, so the runs of all seeds are one and the "
                "same, and it is the run that the search tuned. Shuffle the batches by the seed."
            )
        for name, row in self.rows.items():
            lines += _warnings(name, row, self._searches[name])
        return tuple(lines)

    def plot(self) -> "Figure":
        """A Matplotlib figure of the score against steps, seconds and each hyperparameter."""
        from optim_transforms._compare.plot import plot

        return plot(self._curves, self._searches)

    def __repr__(self) -> str:
        keywords = [keyword for row in self.rows.values() for keyword in row.hyperparameters]
        keywords = list(dict.fromkeys(keywords))
        results = ["runs", "score", "spread", "step", "compile", "state"]
        table = [["optimizer", "learning rate", *keywords, *results]]
        table += [self._cells(name, keywords) for name in self.rows]
        first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        lines = [
            "  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in table
        ]
        warnings = [f"Warning: {warning}" for warning in self.warnings]
        return "\n".join([*lines, *self._verdict(), *warnings])

    def _cells(self, name: str, keywords: Sequence[str]) -> list[str]:
        row = self.rows[name]
        best = {keyword: f"{value:g}" for keyword, value in row.hyperparameters.items()}
        is_finite = math.isfinite(row.loss)
        has_spread = is_finite and len(row.losses) > 1 and not self._ignores_seed
        return [
            name,
            f"{row.learning_rate:.3g}",
            *(best.get(keyword, "") for keyword in keywords),
            str(len(self._searches[name].runs)),
            f"{row.loss:#.4g}" if is_finite else "diverged",
            f"{_spread(row):.2g}" if has_spread else "",
            f"{1e3 * row.step_seconds:.2f} ms",
            f"{row.compile_seconds:.1f} s",
            format_bytes(row.state_bytes),
        ]

    def _ranking(self) -> list[str]:
        finite = (name for name, row in self.rows.items() if math.isfinite(row.loss))
        return sorted(finite, key=lambda name: self.rows[name].loss)

    def _verdict(self) -> Iterator[str]:
        names = self._ranking()
        if len(names) < 2:
            return
        leader = self.rows[names[0]]
        second = self.rows[names[1]]
        margin = second.loss - leader.loss
        lead = f"{names[0]} leads {names[1]} by {margin:.2g}"
        if self._ignores_seed:
            yield "Each score is from one run, which cannot tell a better optimizer from chance."
        elif len(leader.losses) == 1:
            yield f"{lead}. With one seed, that may be chance."
        elif margin <= max(_spread(leader), _spread(second)):
            yield f"{lead}, which is within the spread of the seeds."
        else:
            yield f"{lead}."


def _spread(row: Row) -> float:
    return max(row.losses) - min(row.losses)


def _warnings(name: str, row: Row, search: Search) -> Iterator[str]:
    rate = f"{row.learning_rate:.3g}"
    if min(row.trials.values()) == math.inf:
        yield f"Every run of the search for {name} diverged, down to a learning rate of {rate}."
        return
    for keyword, values in {LEARNING_RATE: list(row.trials), **search.values}.items():
        best = search.best[keyword]
        if len(values) > 1 and best in (values[0], values[-1]):
            end = "lowest" if best == values[0] else "highest"
            label = "learning rate" if keyword == LEARNING_RATE else keyword
            yield f"The best {label} of {name}, {best:g}, is at the end of those tried: the {end}."
    diverged = row.losses.count(math.inf)
    seeds = len(row.losses)
    if diverged:
        yield f"{name} diverged on {diverged} of {seeds} seeds at a learning rate of {rate}."
