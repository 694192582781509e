"""A contender's run on the demo's transformer."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_transforms._compare.trainer import Point, Run, Trainer
from optim_transforms._core.types import AnyTransformation, PyTree
from optim_transforms._schedules import warmup_stable_decay
from optim_transforms.demo import text, transformer

BATCH, STEPS = 24, 400

_validate = jax.jit(transformer.loss)


class Contender(NamedTuple):
    """An optimizer, with the settings at which it runs.

    Attributes:
        title: The name to show.
        recipe: Makes the optimizer from a schedule and the keywords in `settings`.
        settings: The peak `rate`, and those keywords.
        decays: Whether the rate falls after its warm-up.
    """

    title: str
    recipe: Callable[..., AnyTransformation]
    settings: Mapping[str, Any]
    decays: bool = True

    def optimizer(self, steps: int) -> AnyTransformation:
        """The optimizer for a run of this length."""
        return _build(self.recipe, self.decays, steps, **self.settings)

    def at(self, **settings: Any) -> "Contender":
        """The same optimizer, with these settings changed."""
        return self._replace(settings={**self.settings, **settings})

    def start(self, loss: Callable[..., Any], params: PyTree, batches: Any, steps: int) -> Run:
        """A run. Its floats and its length are traced, so that a search over them compiles once."""
        floats = {name: x for name, x in self.settings.items() if isinstance(x, float)}
        choices = frozenset(self.settings.items() - floats.items())
        numbers = jax.tree.map(jnp.float32, floats | {"steps": steps})
        return _trainer(self.recipe, self.decays, choices, loss).start(numbers, params, batches)


def train(
    contender: Contender,
    params: PyTree,
    corpus: text.Corpus,
    seed: int,
    steps: int = STEPS,
    every: int | None = None,
) -> Iterator[Point]:
    """Gives the validation loss after each `every` steps, and after the last."""
    run = contender.start(transformer.loss, params, batches(corpus, seed), steps)
    stops = [*range(every or steps, steps, every or steps), steps]
    return run.curve(stops, functools.partial(validation_loss, corpus))


def batches(corpus: text.Corpus, seed: int) -> Iterator[np.ndarray]:
    """Random training windows, without end."""
    rng = np.random.default_rng(seed)
    return (text.sample(corpus, rng, BATCH) for _ in itertools.count())


def validation_loss(corpus: text.Corpus, params: PyTree) -> jax.Array:
    """The loss on the held-out windows."""
    return _validate(params, corpus.validation)


@functools.cache
def _trainer(recipe: Any, decays: bool, choices: frozenset[Any], loss: Any) -> Trainer:
    return Trainer(functools.partial(_build, recipe, decays, **dict(choices)), loss)


def _build(recipe: Any, decays: bool, steps: Any, rate: Any, **settings: Any) -> AnyTransformation:
    schedule = warmup_stable_decay(rate, steps, steps // 10, final_fraction=0.0 if decays else 1.0)
    return recipe(schedule, **settings)
