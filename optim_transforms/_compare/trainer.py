"""The training loop of `compare`, the demo and the benchmarks."""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_transforms._core import checks, dtypes, paths
from optim_transforms._core.states import AveragedState, LossScaleState
from optim_transforms._core.types import AnyTransformation, PyTree
from optim_transforms._inspect.abstract_state import abstract_state
from optim_transforms._inspect.actual_params import LOOK_AHEAD, actual_params
from optim_transforms._wrappers.averaged import averaged_params

# The host loads this many batches, and then runs their steps without waiting for any but the last.
# So loading is never timed, and a run that diverges is soon stopped.
_CHUNK = 16


class Point(NamedTuple):
    """A point on a learning curve. The seconds leave out compiling, loading and evaluating."""

    step: int
    seconds: float
    loss: float


class Trainer:
    """One optimizer on one loss. Its step compiles once, for any values of its hyperparameters.

    Args:
        build: Makes the optimizer from the hyperparameters, as traced keywords.
        loss: `loss(params, batch)`.
    """

    def __init__(self, build: Callable[..., AnyTransformation], loss: Callable[..., Any]) -> None:
        self._build, self._loss = build, loss
        self._programs: tuple[Any, Any] | None = None
        self._traces = 0
        self.compile_seconds = 0.0

    def start(self, numbers: Mapping[str, Any], params: PyTree, batches: Iterable[Any]) -> "Run":
        """A run from a copy of `params`."""
        trained, rest = _split(params)
        init, _ = self._programs = self._programs or self._jitted(numbers, trained)
        trained, state = init(numbers, trained)
        return Run(self, numbers, trained, state, rest, iter(batches))

    def compile(self, run: "Run", batch: Any) -> None:
        """Compiles the step ahead of time, and so raises any error that tracing it would."""
        assert self._programs
        start = time.perf_counter()
        self._programs[1].lower(run.trained, run.state, run.rest, run.numbers, batch).compile()
        self.compile_seconds += time.perf_counter() - start

    def step(self, run: "Run", batch: Any) -> jax.Array:
        """Starts a step of `run`, and returns its loss. A new shape of batch compiles again."""
        assert self._programs
        start, traces = time.perf_counter(), self._traces
        (run.trained, run.state), value = self._programs[1](
            run.trained, run.state, run.rest, run.numbers, batch
        )
        if self._traces > traces:
            self.compile_seconds += time.perf_counter() - start
        return value

    def _jitted(self, numbers: Mapping[str, Any], trained: PyTree) -> tuple[Any, Any]:
        def init(numbers: Mapping[str, Any], trained: PyTree) -> tuple[PyTree, Any]:
            return jax.tree.map(jnp.copy, trained), self._optimizer(numbers).init(trained)

        layout = None
        if any(len(leaf.devices()) > 1 for leaf in jax.tree.leaves(trained)):
            # Left to itself, the compiler would shard the results otherwise, and compile again.
            state = abstract_state(self._optimizer(numbers), trained)
            layout = jax.tree.map(lambda leaf: leaf.sharding, (trained, state))
        step = jax.jit(self._step, donate_argnums=(0, 1), out_shardings=(layout, None))
        return jax.jit(init, out_shardings=layout), step

    def _optimizer(self, numbers: Mapping[str, Any]) -> Any:
        checks.transformation("The optimizer", tx := self._build(**numbers))
        return optax.with_extra_args_support(tx)

    def _step(
        self, trained: PyTree, state: Any, rest: "_Rest", numbers: Mapping[str, Any], batch: Any
    ) -> tuple[tuple[PyTree, Any], jax.Array]:
        self._traces += 1

        def value_fn(trained: PyTree, batch: Any = batch) -> jax.Array:
            value = self._loss(rest.joined(trained), batch)
            if not dtypes.is_floating(value) or jnp.ndim(value):
                raise ValueError(f"loss(params, batch) must return one scalar, got {value!r}")
            return jnp.asarray(value)

        value, backward = jax.vjp(value_fn, trained)
        scales = paths.find(lambda node: isinstance(node, LossScaleState), state)
        (grads,) = backward(jnp.full_like(value, scales[0].loss_scale if scales else 1))
        grads = jax.tree.map(jnp.conj, grads)
        updates, state = self._optimizer(numbers).update(
            grads, state, trained, batch=batch, value=value, grad=grads, value_fn=value_fn
        )
        with jax.numpy_dtype_promotion("standard"):
            return (optax.apply_updates(trained, updates), state), value


@dataclasses.dataclass
class Run:
    """A run in progress."""

    trainer: Trainer
    numbers: Mapping[str, Any]
    trained: PyTree
    state: Any
    rest: "_Rest"
    batches: Iterator[Any]
    steps: int = 0
    seconds: float = 0.0

    def advance(self, steps: int) -> list[float]:
        """Takes some steps, and returns their losses."""
        chunk = jax.block_until_ready([*map(loaded, itertools.islice(self.batches, steps))])
        if len(chunk) < steps:
            raise ValueError(
                f"batches(seed) ended after {self.steps + len(chunk)} batches. It must give one "
                "for each step: repeat the data for more epochs."
            )
        start = time.perf_counter() - self.trainer.compile_seconds
        values = [self.trainer.step(self, batch) for batch in chunk]
        jax.block_until_ready((self.trained, self.state))
        self.seconds += time.perf_counter() - self.trainer.compile_seconds - start
        self.steps += steps
        return list(map(float, values))

    def params(self) -> PyTree:
        """The parameters to evaluate."""
        for kinds, read in ((AveragedState, averaged_params), (LOOK_AHEAD, actual_params)):
            if paths.find(lambda node, kinds=kinds: isinstance(node, kinds), self.state):  # type: ignore[misc]
                return self.rest.joined(read(self.state, self.trained))
        return self.rest.joined(self.trained)

    def curve(
        self,
        stops: Iterable[int],
        evaluate: Callable[[PyTree], Any] | None,
        on_steps: Callable[[int], Any] = lambda _: None,
    ) -> Iterator[Point]:
        """Trains, with a score after each of `stops`. A run that diverges ends with infinity."""
        for stop in stops:
            losses: list[float] = []
            while self.steps < stop and math.isfinite(sum(losses)):
                losses += self.advance(count := min(stop - self.steps, _CHUNK))
                on_steps(count)
            score = sum(losses) / len(losses)
            has_diverged = not math.isfinite(score)
            if evaluate and not has_diverged:
                score = float(evaluate(self.params()))
            yield Point(self.steps, self.seconds, score if math.isfinite(score) else math.inf)
            if has_diverged:
                return


def loaded(batch: Any) -> Any:
    """`batch` on a device. It is copied, since a loader may fill one buffer again and again."""
    return jax.tree.map(
        lambda x: x if isinstance(x, jax.Array) else jax.device_put(np.asarray(x).copy()), batch
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Rest:
    """The leaves that do not train: arrays such as integers, and the functions of a module."""

    arrays: dict[str, Any]
    objects: tuple[tuple[str, Any], ...] = dataclasses.field(metadata={"static": True})

    def joined(self, trained: PyTree) -> PyTree:
        return paths.replace_leaves(trained, self.arrays | dict(self.objects))


def _split(params: PyTree) -> tuple[PyTree, _Rest]:
    def as_array(path: Any, leaf: Any) -> Any:
        # A Python float in a module's attribute is a constant, such as a dropout's rate.
        is_attribute = bool(path) and isinstance(path[-1], jax.tree_util.GetAttrKey)
        is_value = isinstance(leaf, np.ndarray | np.generic) or (
            isinstance(leaf, jax.Array) and dtypes.is_floating(leaf)
        )
        if is_value or (isinstance(leaf, float) and not is_attribute):
            return dtypes.as_array(leaf, dtypes.dtype_of(leaf))
        return leaf

    named = paths.named_leaves(params := jax.tree.map_with_path(as_array, params))
    objects = {name: x for name, x in named.items() if not isinstance(x, jax.Array)}
    arrays = {n: x for n, x in named.items() if n not in objects and not dtypes.is_floating(x)}
    if len(objects) + len(arrays) == len(named):
        raise ValueError(f"init(key) must return floating-point arrays, got {params!r}")
    trained = paths.replace_leaves(params, dict.fromkeys(arrays | objects))
    return trained, _Rest(arrays, tuple(objects.items()))
