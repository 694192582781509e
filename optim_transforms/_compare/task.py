"""What all the runs of a comparison share, and the checks of it that come before any training."""

import dataclasses
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optim_transforms._compare.search import LEARNING_RATE, Settings
from optim_transforms._compare.trainer import Loss, Point, Run, Trainer, checked_loss, loaded, split
from optim_transforms._core.types import AnyTransformation, Batch, PyTree, Scalar, ScalarOrSchedule
from optim_transforms._routing.tables import Routing
from optim_transforms._routing.trace.trace_matrices import trace_matrices

OptimizerFunction: TypeAlias = Callable[..., AnyTransformation]


def with_matrices(function: OptimizerFunction, trace: Callable[[], Routing]) -> OptimizerFunction:
    """`function` with the traced table, if it has a `matrices` argument with no value yet."""
    argument = inspect.signature(function).parameters.get("matrices")
    if argument is None:
        return function
    has_value = argument.default is not None and argument.default is not argument.empty
    return function if has_value else functools.partial(function, matrices=trace())


def first_values(
    name: str, function: OptimizerFunction, values: Mapping[str, Sequence[float]]
) -> dict[str, float]:
    """Where a search begins: next to each keyword's default, or else in the middle of its list."""
    signature = inspect.signature(function)
    first = {}
    for keyword, choices in values.items():
        try:
            signature.bind_partial("learning_rate", **{keyword: choices[0]})
        except TypeError:
            raise ValueError(
                f"hyperparameters has {keyword!r}, which is not among the keywords of "
                f"optimizers[{name!r}]: {', '.join([*signature.parameters][1:]) or 'it has none'}. "
                f"To give each optimizer its own, write hyperparameters={{{name!r}: {{..}}, ..}}."
            ) from None
        default = getattr(signature.parameters.get(keyword), "default", None)
        if isinstance(default, int | float):
            first[keyword] = _nearest(choices, default)
        else:
            first[keyword] = choices[len(choices) // 2]
    return first


def _nearest(choices: Sequence[float], target: float) -> float:
    return min(choices, key=lambda value: abs(value - target))


_POINTS = 10  # on a learning curve


@dataclasses.dataclass
class Task:
    """The arguments of `compare` that describe the training."""

    loss: Loss
    init: Callable[[jax.Array], PyTree]
    batches: Callable[[int], Iterable[Batch]]
    steps: int
    evaluate: Callable[[PyTree], Scalar] | None
    schedule: Callable[[float, int], ScalarOrSchedule]

    def __post_init__(self) -> None:
        _check_function("loss", self.loss, "(params, batch)")
        _check_function("init", self.init, "(key)")
        _check_function("batches", self.batches, "(seed)")
        if self.evaluate is not None:
            _check_function("evaluate", self.evaluate, "(params)")
        _check_schedule(self.schedule)
        self._rates(1e-3)

    def start(self, trainer: Trainer, settings: Settings, seed: int) -> Run:
        """A run at its first step."""
        numbers = {name: jnp.asarray(value) for name, value in settings.items()}
        numbers[LEARNING_RATE] = self._rates(settings[LEARNING_RATE])
        return trainer.start(numbers, self.init(jax.random.key(seed)), self.batches(seed))

    def train(self, run: Run, on_steps: Callable[[int], object]) -> list[Point]:
        """The learning curve of `run`."""
        stops = {math.ceil(self.steps * (point + 1) / _POINTS) for point in range(_POINTS)}
        return list(run.curve(sorted(stops), self.evaluate, on_steps))

    def check_score(self, run: Run) -> None:
        """Refuses an `evaluate` that gives no number."""
        score = self.evaluate(run.params()) if self.evaluate else 0.0
        if not hasattr(score, "__float__") or np.ndim(score):
            raise ValueError(f"evaluate(params) must return one number, got {score!r}")

    def first_batch(self) -> Batch:
        """That of seed 0, from a loader that has passed its checks."""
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

    def matrices(self) -> Routing:
        """The model's hidden matrices."""

        def loss(model: PyTree, batch: Batch) -> jax.Array:
            return checked_loss(self.loss, model, batch)

        trained, rest = split(self.init(jax.random.key(0)))
        try:
            return trace_matrices(loss, rest.joined(trained), self.first_batch())
        except ValueError as error:
            error.add_note(
                "compare was tracing the matrices. To choose them yourself, give it "
                "partial(optimizer, matrices=..)."
            )
            raise

    def is_repeatable(self) -> bool:
        """Whether a seed gives the same batches each time."""
        return _are_equal(self.first_batch(), self.first_batch())

    def ignores_seed(self, seed: int) -> bool:
        """Whether `seed` gives the batches and the first parameters that seed 0 gives."""
        first = map(loaded, itertools.islice(self.batches(0), self.steps))
        second = map(loaded, self.batches(seed))
        if not all(map(_are_equal, first, second)):
            return False
        models = (split(self.init(jax.random.key(each))) for each in (0, seed))
        return _are_equal(*models)

    def _rates(self, peak: float) -> jax.Array:
        """The rate of each step. These are traced, as some schedules refuse a traced peak."""
        with jax.numpy_dtype_promotion("standard"):
            given = self.schedule(peak, self.steps)
            schedule = given if callable(given) else lambda _: given
            steps = jnp.arange(self.steps + 1, dtype=jnp.int32)
            table = np.array(jax.vmap(schedule)(steps), float)
        table[-1] = np.fmax(table[-1], 0)  # only a method that looks one step ahead reads this
        is_valid = np.isfinite(table) & (table >= 0)
        if table.ndim > 1 or not is_valid.all():
            step = 0 if table.ndim > 1 else np.argmin(is_valid)
            raise ValueError(
                "schedule(peak, steps) must give one finite rate of at least 0 for each step, but "
                f"gives {table[step]} at step {step}."
            )
        return jnp.asarray(table)


def trainer_for(optimizer: OptimizerFunction, task: Task) -> Trainer:
    """The trainer of the runs that `Task.start` begins."""

    def build(learning_rate: jax.Array, **hyperparameters: jax.Array) -> AnyTransformation:
        def schedule(step: ArrayLike) -> jax.Array:
            return learning_rate.at[jnp.asarray(step, jnp.int32)].get(mode="clip")

        return optimizer(schedule, **hyperparameters)

    return Trainer(build, task.loss)


def _check_function(argument: str, function: object, signature: str) -> None:
    if not callable(function):
        kind = type(function).__name__
        raise ValueError(f"{argument} must be a function {signature}, got a {kind}")


def _check_schedule(schedule: Callable[..., object]) -> None:
    try:
        inspect.signature(schedule).bind("peak", "steps")
    except TypeError:
        raise ValueError(
            "schedule must be a function (peak, steps) that makes a schedule, since the peak is "
            "searched. Write, for example, schedule=lambda peak, steps: "
            "optax.cosine_decay_schedule(peak, steps)."
        ) from None


def _are_equal(first: PyTree, second: PyTree) -> bool:
    def is_same(a: jax.Array, b: jax.Array) -> bool:
        return a.shape == b.shape and bool(jnp.all((a == b) | (a != a)))

    return all(map(is_same, jax.tree.leaves(first), jax.tree.leaves(second)))
