"""The training loop of `compare`, the demo and the benchmarks."""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import UnionType
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_transforms._core import checks, dtypes, paths
from optim_transforms._core.states import (
    AdaptiveCurvatureState,
    AveragedState,
    CurvatureState,
    LossScaleState,
)
from optim_transforms._core.types import AnyTransformation, Batch, PyTree, Scalar, Transformation
from optim_transforms._engine import sharding
from optim_transforms._inspect.abstract_state import abstract_state
from optim_transforms._inspect.actual_params import LOOK_AHEAD, actual_params
from optim_transforms._wrappers.average import averaged_params

Loss: TypeAlias = Callable[[PyTree, Batch], jax.Array]
# The hyperparameters of a run, which are traced.
Numbers: TypeAlias = Mapping[str, jax.Array]

# The host loads this many batches, and then runs their steps without waiting for any but the last.
# So loading is never timed, and a run that diverges is soon stopped.
_CHUNK = 16
# A run whose loss has grown so many times, and that has no finite score, has diverged.
_BLOW_UP = 100


class Point(NamedTuple):
    """A point on a learning curve. The seconds leave out compiling, loading and evaluating."""

    step: int
    seconds: float
    loss: float


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Constants:
    """The leaves that do not train: arrays such as integers, and the functions of a module."""

    arrays: dict[str, jax.Array]
    objects: tuple[tuple[str, object], ...] = dataclasses.field(metadata={"static": True})

    def joined(self, trained: PyTree) -> PyTree:
        """The whole model."""
        return paths.replace_leaves(trained, self.arrays | dict(self.objects))


class Trainer:
    """One optimizer on one loss. Its step compiles once, for any values of its hyperparameters.

    Args:
        build: Makes the optimizer from the hyperparameters, as traced keywords.
        loss: `loss(params, batch)`.
    """

    def __init__(self, build: Callable[..., AnyTransformation], loss: Loss) -> None:
        self._build = build
        self._loss = loss
        self._init = jax.jit(self._first)
        self._step = jax.jit(self._next, donate_argnums=(0, 1))
        self._shardings: list[jax.sharding.Sharding] = []
        self._traces = 0
        self.compile_seconds = 0.0

    def start(self, numbers: Numbers, params: PyTree, batches: Iterable[Batch]) -> "Run":
        """A run from a copy of `params`."""
        trained, rest = split(params)
        is_sharded = any(len(leaf.devices()) > 1 for leaf in jax.tree.leaves(trained))
        if is_sharded and not self._shardings:
            state = abstract_state(self._optimizer(numbers), trained)
            self._shardings = [leaf.sharding for leaf in jax.tree.leaves((trained, state))]
        trained, state = self._init(numbers, trained)
        return Run(
            trainer=self,
            numbers=numbers,
            trained=trained,
            state=state,
            rest=rest,
            batches=iter(batches),
        )

    def compile(self, run: "Run", batch: Batch) -> None:
        """Compiles the step ahead of time, and so raises any error that tracing it would."""
        start = time.perf_counter()
        self._step.lower(run.trained, run.state, run.rest, run.numbers, batch).compile()
        self.compile_seconds += time.perf_counter() - start

    def step(self, run: "Run", batch: Batch) -> jax.Array:
        """Starts a step of `run`, and returns its loss. A new shape of batch compiles again."""
        start = time.perf_counter()
        traces = self._traces
        (run.trained, run.state), value = self._step(
            run.trained, run.state, run.rest, run.numbers, batch
        )
        if self._traces > traces:
            self.compile_seconds += time.perf_counter() - start
        return value

    def _first(self, numbers: Numbers, trained: PyTree) -> tuple[PyTree, optax.OptState]:
        copy = jax.tree.map(jnp.copy, trained)
        state = self._optimizer(numbers).init(trained)
        return self._pinned(copy, state)

    def _pinned(self, trained: PyTree, state: optax.OptState) -> tuple[PyTree, optax.OptState]:
        """Left to itself, the compiler would shard these otherwise, and then compile again."""
        if not self._shardings:
            return trained, state
        arrays, structure = jax.tree.flatten((trained, state))
        return jax.tree.unflatten(structure, map(sharding.put, arrays, self._shardings))

    def _optimizer(self, numbers: Numbers) -> Transformation:
        tx = self._build(**numbers)
        checks.transformation("The optimizer", tx)
        return optax.with_extra_args_support(tx)

    def _next(
        self,
        trained: PyTree,
        state: optax.OptState,
        rest: Constants,
        numbers: Numbers,
        batch: Batch,
    ) -> tuple[tuple[PyTree, optax.OptState], jax.Array]:
        self._traces += 1

        def value_fn(trained: PyTree, batch: Batch = batch) -> jax.Array:
            return checked_loss(self._loss, rest.joined(trained), batch)

        value, backward = jax.vjp(value_fn, trained)
        scales = _find(LossScaleState, state)
        loss_scale = scales[0].loss_scale if scales else 1
        (grads,) = backward(jnp.full_like(value, loss_scale))
        grads = jax.tree.map(jnp.conj, grads)
        # A curvature method calls the model itself, so it needs the functions of a module too.
        calls_model = _find(CurvatureState | AdaptiveCurvatureState, state)
        params = rest.joined(trained) if calls_model else trained
        extra = {"batch": batch, "value": value, "grad": grads, "value_fn": value_fn}
        updates, state = self._optimizer(numbers).update(grads, state, params, **extra)
        updates = paths.replace_leaves(updates, dict.fromkeys(rest.arrays))
        with jax.numpy_dtype_promotion("standard"):
            return self._pinned(optax.apply_updates(trained, updates), state), value


@dataclasses.dataclass
class Run:
    """A run in progress."""

    trainer: Trainer
    numbers: Numbers
    trained: PyTree
    state: optax.OptState
    rest: Constants
    batches: Iterator[Batch]
    steps: int = 0
    seconds: float = 0.0
    first_loss: float = math.inf
    training_loss: float = math.inf  # its mean between the last two points of the curve

    def advance(self, steps: int) -> list[float]:
        """Takes some steps, and returns their losses."""
        chunk = [loaded(batch) for batch in itertools.islice(self.batches, steps)]
        jax.block_until_ready(chunk)
        if len(chunk) < steps:
            raise ValueError(
                f"batches(seed) ended after {self.steps + len(chunk)} batches. It must give one "
                "for each step: repeat the data for more epochs."
            )
        start = time.perf_counter()
        compiled_before = self.trainer.compile_seconds
        values = [self.trainer.step(self, batch) for batch in chunk]
        jax.block_until_ready((self.trained, self.state))
        compiling = self.trainer.compile_seconds - compiled_before
        self.seconds += time.perf_counter() - start - compiling
        if not self.steps:
            self.first_loss = float(values[0])
        self.steps += steps
        return list(map(float, values))

    def params(self) -> PyTree:
        """The parameters to evaluate."""
        params = self.trained
        if _find(AveragedState, self.state):
            params = averaged_params(self.state, params)
        elif _find(LOOK_AHEAD, self.state):
            params = actual_params(self.state, params)
        else:
            for state in _find(optax.contrib.ScheduleFreeState, self.state):
                params = _schedule_free_mean(state, params)
        return self.rest.joined(params)

    def curve(
        self,
        stops: Iterable[int],
        evaluate: Callable[[PyTree], Scalar] | None,
        on_steps: Callable[[int], object] = lambda _: None,
    ) -> Iterator[Point]:
        """Trains, with a score after each of `stops`. A run that diverges ends with infinity."""
        for stop in stops:
            losses: list[float] = []
            while self.steps < stop and math.isfinite(sum(losses)):
                count = min(stop - self.steps, _CHUNK)
                losses += self.advance(count)
                on_steps(count)
            self.training_loss = _finite_or_worst(sum(losses) / len(losses))
            has_diverged = self.training_loss == math.inf
            score = self.training_loss
            if evaluate and not has_diverged:
                score = _finite_or_worst(float(evaluate(self.params())))
            if score == math.inf and self.training_loss > _BLOW_UP * abs(self.first_loss):
                self.training_loss = math.inf
            yield Point(step=self.steps, seconds=self.seconds, loss=score)
            if has_diverged:
                return


def _finite_or_worst(score: float) -> float:
    return score if math.isfinite(score) else math.inf


def _schedule_free_mean(state: optax.contrib.ScheduleFreeState, params: PyTree) -> PyTree:
    """`params`, with the mean that Optax evaluates for the leaves that `state` trains."""
    iterates = paths.named_leaves(state.z)
    named = paths.named_leaves(params)
    points = {name: named[name] for name in iterates}
    means = optax.contrib.schedule_free_eval_params(state._replace(z=iterates), points)
    return paths.replace_leaves(params, means)


def _find(kinds: type | UnionType | tuple[type, ...], state: optax.OptState) -> list[PyTree]:
    return paths.find(lambda node: isinstance(node, kinds), state)


def split(params: PyTree) -> tuple[PyTree, Constants]:
    """`params` with `None` for each leaf that does not train, and those leaves."""

    def as_array(path: jax.tree_util.KeyPath, leaf: Any) -> Any:
        # A Python float in a module's attribute is a constant, such as a dropout's rate.
        is_attribute = bool(path) and isinstance(path[-1], jax.tree_util.GetAttrKey)
        if isinstance(leaf, float) and is_attribute:
            return leaf
        is_value = dtypes.is_floating(leaf) or isinstance(leaf, np.ndarray | np.generic)
        return dtypes.as_array(leaf, dtypes.dtype_of(leaf)) if is_value else leaf

    params = jax.tree.map_with_path(as_array, params)
    params = sharding.place(params, params)
    named = paths.named_leaves(params)
    trainable = paths.named_leaves(paths.without_statistics(params))
    objects = {}
    arrays = {}
    for name, leaf in named.items():
        if not isinstance(leaf, jax.Array):
            objects[name] = leaf
        elif name not in trainable or not dtypes.is_floating(leaf):
            arrays[name] = leaf
    if len(objects) + len(arrays) == len(named):
        raise ValueError(f"init(key) must return floating-point arrays, got {params!r}")
    trained = paths.replace_leaves(params, dict.fromkeys(arrays | objects))
    return trained, Constants(arrays=arrays, objects=tuple(objects.items()))


def checked_loss(loss: Loss, model: PyTree, batch: Batch) -> jax.Array:
    """`loss(model, batch)`, which must be a scalar and leave the model as it was."""
    before = paths.named_leaves(model)
    value = loss(model, batch)
    after = paths.named_leaves(model)
    changed = [name for name, leaf in after.items() if leaf is not before.get(name)]
    if changed:
        raise ValueError(
            f"loss(params, batch) changes {paths.some(changed)}, but mutable state is not "
            "supported. Pass dropout a key from the batch, and put a batch norm in eval mode."
        )
    if not dtypes.is_floating(value) or jnp.ndim(value):
        raise ValueError(f"loss(params, batch) must return one scalar, got {value!r}")
    return jnp.asarray(value)


def loaded(batch: Batch) -> Batch:
    """`batch` on a device. It is copied, since a loader may fill one buffer again and again."""

    def load(path: jax.tree_util.KeyPath, leaf: Any) -> jax.Array:
        if isinstance(leaf, jax.Array):
            return leaf
        try:
            return jax.device_put(np.asarray(leaf).copy())
        except TypeError as error:
            where = f"batch{jax.tree_util.keystr(path)}"
            raise ValueError(
                f"{where} must be a numeric array that NumPy can read: {error}"
            ) from None

    return jax.tree.map_with_path(load, batch)
