"""The training loop."""

import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_transforms._core.types import AnyTransformation, PyTree
from optim_transforms.demo import text, transformer

BATCH, STEPS = 24, 400

_validate = jax.jit(transformer.loss)


class Contender(NamedTuple):
    """An optimizer, with the settings at which it runs.

    Attributes:
        title: The name to show.
        recipe: Makes the optimizer from a schedule and the keywords in `settings`.
        settings: The peak `rate`, and those keywords.
        evaluated: Gives the parameters to validate, from the state and the trained ones.
        decays: Whether the rate falls after its warm-up.
    """

    title: str
    recipe: Callable[..., AnyTransformation]
    settings: Mapping[str, Any]
    evaluated: Callable[[Any, PyTree], PyTree] = lambda _, params: params
    decays: bool = True

    def optimizer(self, steps: int) -> AnyTransformation:
        """The optimizer for a run of this length."""
        return _Builder(self.recipe, self.decays, frozenset())(steps=steps, **self.settings)

    def at(self, **settings: Any) -> "Contender":
        """The same optimizer, with these settings changed."""
        return self._replace(settings={**self.settings, **settings})


class _Builder(NamedTuple):
    """What a compiled step depends on. Calling it with the other settings gives the optimizer."""

    recipe: Callable[..., AnyTransformation]
    decays: bool
    choices: frozenset[tuple[str, Any]]

    def __call__(self, steps: Any, rate: Any, **settings: Any) -> AnyTransformation:
        """Its rate rises for a tenth of the run, and then falls to 0, both in a straight line."""
        warmup = jnp.maximum(jnp.float32(steps) // 10, 1)

        def schedule(step: jax.Array) -> jax.Array:
            step = jnp.asarray(step, jnp.float32)
            falling = (steps - step) / jnp.maximum(steps - warmup, 1)
            return rate * jnp.minimum((step + 1) / warmup, falling if self.decays else 1)

        return self.recipe(schedule, **dict(self.choices), **settings)


class Report(NamedTuple):
    """A point on a learning curve. The time leaves out compiling and validating."""

    step: int
    seconds: float
    validation_loss: float


def train(
    contender: Contender,
    params: PyTree,
    corpus: text.Corpus,
    seed: int,
    steps: int = STEPS,
    every: int | None = None,
) -> Iterator[Report]:
    """Uses up `params`. Reports after each `every` steps, and after the last."""
    # The floats and the length are traced, so that a search over them compiles once.
    floats = {name: x for name, x in contender.settings.items() if isinstance(x, float)}
    choices = frozenset(contender.settings.items() - floats.items())
    build = _Builder(contender.recipe, contender.decays, choices)
    numbers = jax.tree.map(jnp.float32, floats | {"steps": steps})

    rng = np.random.default_rng(seed)
    state, windows = _init(build, numbers, params), text.sample(corpus, rng, BATCH)
    step, seconds = _step.lower(build, numbers, params, state, windows).compile(), 0.0
    for taken in range(1, steps + 1):
        start = time.perf_counter()
        params, state = jax.block_until_ready(step(numbers, params, state, windows))
        seconds += time.perf_counter() - start
        windows = text.sample(corpus, rng, BATCH)
        if taken % (every or steps) == 0 or taken == steps:
            loss = _validate(contender.evaluated(state, params), corpus.validation)
            yield Report(taken, seconds, float(loss))


@partial(jax.jit, static_argnums=0)
def _init(build: _Builder, numbers: dict[str, jax.Array], params: PyTree) -> Any:
    return build(**numbers).init(params)


@partial(jax.jit, static_argnums=0, donate_argnums=(2, 3))
def _step(
    build: _Builder, numbers: dict[str, jax.Array], params: PyTree, state: Any, windows: jax.Array
) -> tuple[PyTree, Any]:
    grads = jax.grad(transformer.loss)(params, windows)
    updates, state = build(**numbers).update(grads, state, params)
    return optax.apply_updates(params, updates), state
