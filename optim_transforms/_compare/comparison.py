"""The result of `compare`, and its table."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from optim_transforms._compare.trainer import Point
from optim_transforms._inspect.explanation import format_bytes


class Row(NamedTuple):
    """One optimizer's result. All but `trials` is from the runs at its best learning rate."""

    learning_rate: float
    loss: float
    losses: tuple[float, ...]
    step_seconds: float
    compile_seconds: float
    state_bytes: int
    trials: dict[float, float]
    curve: tuple[Point, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found. It prints as a table, in a notebook too.

    Attributes:
        rows: A named tuple for each optimizer, under its name. It has the best `learning_rate`;
            the final score of each seed in `losses`, and their mean in `loss`; `step_seconds`,
            `compile_seconds` and `state_bytes`; `trials`, a dict from each learning rate that was
            tried to its score on seed 0; and the mean learning `curve`, whose points are
            (`step`, `seconds`, `loss`). A run that diverged scores infinity.
    """

    rows: Mapping[str, Row]
    _curves: Mapping[str, Sequence[Sequence[Point]]]
    _doubts: tuple[str, ...] = ()

    @property
    def best(self) -> str | None:
        """The name of the optimizer with the lowest mean score, or `None` if all diverged."""
        return next(iter(self._ranking()), None)

    @property
    def warnings(self) -> tuple[str, ...]:
        """A sentence for each optimizer that diverged, or whose result may not be a fair one."""
        own = (line for name, row in self.rows.items() for line in _warnings(name, row))
        return (*self._doubts, *own)

    def plot(self) -> Any:
        """A Matplotlib figure of the score against steps, seconds and the learning rate."""
        from optim_transforms._compare.plot import plot

        return plot(self.rows, self._curves)

    def __repr__(self) -> str:
        cells = [("optimizer", "learning rate", "score", "spread", "step", "compile", "state")]
        for name, row in self.rows.items():
            is_finite = math.isfinite(row.loss)
            cells.append((
                name,
                f"{row.learning_rate:.3g}",
                f"{row.loss:#.4g}" if is_finite else "diverged",
                f"{_spread(row):.2g}" if is_finite and len(row.losses) > 1 else "",
                f"{1e3 * row.step_seconds:.2f} ms",
                f"{row.compile_seconds:.1f} s",
                format_bytes(row.state_bytes),
            ))  # fmt: skip
        first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
        lines = [
            "  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in cells
        ]
        return "\n".join([*lines, *self._verdict(), *(f"Warning: {w}" for w in self.warnings)])

    def _ranking(self) -> list[str]:
        finite = (name for name, row in self.rows.items() if math.isfinite(row.loss))
        return sorted(finite, key=lambda name: self.rows[name].loss)

    def _verdict(self) -> Iterator[str]:
        if len(names := self._ranking()) < 2:
            return
        leader, second = self.rows[names[0]], self.rows[names[1]]
        lead = f"{names[0]} leads {names[1]} by {second.loss - leader.loss:.2g}"
        if len(leader.losses) == 1:
            yield f"{lead}. With one seed, that may be chance."
        elif second.loss - leader.loss <= max(_spread(leader), _spread(second)):
            yield f"{lead}, which is within the spread of the seeds."
        else:
            yield f"{lead}."


def _spread(row: Row) -> float:
    return max(row.losses) - min(row.losses)


def _warnings(name: str, row: Row) -> Iterator[str]:
    rates, rate = sorted(row.trials), f"{row.learning_rate:.3g}"
    if min(row.trials.values()) == math.inf:
        yield f"Every run of the search for {name} diverged, down to a learning rate of {rate}."
        return
    if len(rates) > 1 and row.learning_rate in (rates[0], rates[-1]):
        end = "lowest" if row.learning_rate == rates[0] else "highest"
        yield f"The best learning rate of {name}, {rate}, is at the end of those tried: the {end}."
    if count := row.losses.count(math.inf):
        yield f"{name} diverged on {count} of {len(row.losses)} seeds at a learning rate of {rate}."
