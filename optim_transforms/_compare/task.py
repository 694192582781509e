"""What all the runs of a comparison share, and the checks of it that come before any training."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_transforms._compare.progress import Begin
from optim_transforms._compare.trainer import Point, Run, Trainer
from optim_transforms._compare.user_model import loaded
from optim_transforms._core import nesting, paths
from optim_transforms._core.types import PyTree

_POINTS = 10  # on a learning curve


@dataclasses.dataclass
class Task:
    """The arguments of `compare`, and a sentence for each doubt about its fairness."""

    loss: Callable[..., Any]
    init: Callable[[jax.Array], PyTree]
    batches: Callable[[int], Iterable[Any]]
    steps: int
    evaluate: Callable[[PyTree], Any] | None
    schedule: Callable[[float, int], Any]
    doubts: list[str] = dataclasses.field(default_factory=list)

    def train(self, trainer: Trainer, begin: Begin, rate: float, seed: int) -> list[Point]:
        """The learning curve of one run."""
        stops = sorted({math.ceil(self.steps * (at + 1) / _POINTS) for at in range(_POINTS)})
        on_steps = begin(f"learning rate {rate:.3g}, seed {seed}")
        run = self._start(trainer, rate, seed, self.batches(seed))
        return [*run.curve(stops, self.evaluate, on_steps)]

    def check_and_compile(self, trainers: Mapping[str, Trainer]) -> dict[str, int]:
        """Raises what errors it can before any training. Returns the bytes of each state."""
        signatures = {"loss": "(params, batch)", "init": "(key)", "batches": "(seed)"}
        signatures |= {"schedule": "(peak, steps)", "evaluate": "(params)"}
        for argument, signature in signatures.items():
            function = getattr(self, argument)
            if not (callable(function) or (argument, function) == ("evaluate", None)):
                kind = type(function).__name__
                raise ValueError(f"{argument} must be a function {signature}, got a {kind}")
        self._rates(1e-3)
        if not _are_equal(batch := self._first_batch(), self._first_batch()):
            self.doubts.append(
                "batches(seed) gives other batches each time, so the runs of a seed differ by "
                "chance. Seed your loader's shuffling with its argument."
            )
        state_bytes: dict[str, int] = {}
        for name, trainer in trainers.items():
            try:
                trainer.compile(run := self._start(trainer, 1e-3, 0, ()), batch)
            except Exception as error:
                error.add_note(f"compare was compiling the step of optimizers[{name!r}].")
                raise
            if self.evaluate and not state_bytes:
                _check_score(self.evaluate(run.params()))
            state_bytes[name] = sum(leaf.nbytes for leaf in jax.tree.leaves(run.state))
            if paths.find(nesting.accumulates, run.state):
                self.doubts.append(
                    f"{name} accumulates gradients, so its schedule only advances at real steps. "
                    "For it to end with the run, use lambda step: schedule(every * step)."
                )
            del run
        return state_bytes

    def _first_batch(self) -> Any:
        source = self.batches(0)
        if not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
            raise ValueError(f"batches(seed) must return an iterable, got {source!r}")
        if isinstance(source, Iterator) and source is self.batches(0):
            raise ValueError("batches(seed) must start afresh, but it returns one iterator again.")
        if isinstance(source, Sequence | np.ndarray | jax.Array) and len(source) < self.steps:
            raise ValueError(f"batches(seed) has {len(source)} batches, but steps is {self.steps}.")
        for batch in source:
            return loaded(batch)
        raise ValueError("batches(seed) gives no batch.")

    def _start(self, trainer: Trainer, peak: float, seed: int, batches: Iterable[Any]) -> Run:
        return trainer.start({"rates": self._rates(peak)}, self.init(jax.random.key(seed)), batches)

    def _rates(self, peak: float) -> jax.Array:
        """The rate of each step. These are traced, as some schedules refuse a traced peak."""
        with jax.numpy_dtype_promotion("standard"):
            given = self.schedule(peak, self.steps)
            schedule = given if callable(given) else lambda _: given
            table = np.array(jax.vmap(schedule)(jnp.arange(self.steps + 1, dtype=jnp.int32)), float)
        table[-1] = np.fmax(table[-1], 0)  # only a method that looks one step ahead reads this
        if table.ndim > 1 or not (is_valid := np.isfinite(table) & (table >= 0)).all():
            step = 0 if table.ndim > 1 else np.argmin(is_valid)
            raise ValueError(
                "schedule(peak, steps) must give one finite rate of at least 0 for each step, but "
                f"gives {table[step]} at step {step}."
            )
        return jnp.asarray(table)


def _check_score(score: Any) -> None:
    if not hasattr(score, "__float__") or np.ndim(score):
        raise ValueError(f"evaluate(params) must return one number, got {score!r}")


def _are_equal(first: Any, second: Any) -> bool:
    def is_same(a: jax.Array, b: jax.Array) -> bool:
        return a.shape == b.shape and bool(jnp.all((a == b) | (a != a)))

    return all(map(is_same, jax.tree.leaves(first), jax.tree.leaves(second)))
