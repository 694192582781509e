"""The training loop."""

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optim_transforms as ot
from optim_transforms._core.types import AnyTransformation, PyTree, Schedule
from optim_transforms.demo import text, transformer

BATCH, STEPS = 24, 400
Recipe = Callable[[Schedule], AnyTransformation]

_validate = jax.jit(transformer.loss)


class Report(NamedTuple):
    """A point on a learning curve. The time leaves out compiling and validating."""

    step: int
    seconds: float
    validation_loss: float


class Trainer:
    """Trains with one optimizer. The peak rate is traced, so a sweep over it compiles once.

    A schedule-free optimizer keeps its peak rate, and is validated at its mean.
    """

    def __init__(
        self,
        recipe: Recipe,
        corpus: text.Corpus,
        steps: int = STEPS,
        is_schedule_free: bool = False,
    ) -> None:
        self._is_schedule_free = is_schedule_free
        self._recipe, self._corpus, self._steps = recipe, corpus, steps
        self._step = jax.jit(self._pure_step, donate_argnums=(0, 1))

    def optimizer(self, peak_rate: Any) -> AnyTransformation:
        """The optimizer under a linear warm-up for a tenth of the run, and a linear decay."""
        warmup = max(self._steps // 10, 1)

        def schedule(step: jax.Array) -> jax.Array:
            step = jnp.asarray(step, jnp.float32)
            falling = (self._steps - step) / max(self._steps - warmup, 1)
            return peak_rate * jnp.minimum(
                (step + 1) / warmup, 1 if self._is_schedule_free else falling
            )

        return self._recipe(schedule)

    def run(self, params: PyTree, peak_rate: float, seed: int, every: int) -> Iterator[Report]:
        """Uses up `params`. Reports after each `every` steps, and after the last."""
        rng, rate = np.random.default_rng(seed), jnp.float32(peak_rate)
        state = jax.jit(self.optimizer(peak_rate).init)(params)
        windows = text.sample(self._corpus, rng, BATCH)
        step = self._step.lower(params, state, windows, rate).compile()
        seconds = 0.0
        for taken in range(1, self._steps + 1):
            start = time.perf_counter()
            params, state = jax.block_until_ready(step(params, state, windows, rate))
            seconds += time.perf_counter() - start
            windows = text.sample(self._corpus, rng, BATCH)
            if taken % every == 0 or taken == self._steps:
                actual = ot.actual_params(state, params) if self._is_schedule_free else params
                yield Report(taken, seconds, float(_validate(actual, self._corpus.validation)))

    def _pure_step(
        self, params: PyTree, state: Any, windows: jax.Array, peak_rate: jax.Array
    ) -> tuple[PyTree, Any]:
        grads = jax.grad(transformer.loss)(params, windows)
        updates, state = self.optimizer(peak_rate).update(grads, state, params)
        return optax.apply_updates(params, updates), state
