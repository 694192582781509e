"""A contender's run on the demo's transformer."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from optim_transforms._compare.trainer import Loss, Point, Run, Trainer
from optim_transforms._core.types import AnyTransformation, Batch, PyTree, Scalar
from optim_transforms._schedules import warmup_stable_decay
from optim_transforms.demo import text, transformer

BATCH = 24
STEPS = 400

Recipe: TypeAlias = Callable[..., AnyTransformation]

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
    recipe: Recipe
    settings: Mapping[str, float]
    decays: bool = True

    def optimizer(self, steps: int) -> AnyTransformation:
        """The optimizer for a run of this length."""
        return _build(self.recipe, self.decays, steps, **self.settings)

    def start(self, loss: Loss, params: PyTree, batches: Iterable[Batch], steps: int) -> Run:
        """A run. Its settings and its length are traced, so that several runs compile once."""
        numbers = jax.tree.map(jnp.float32, {**self.settings, "steps": steps})
        return _trainer(self.recipe, self.decays, loss).start(numbers, params, batches)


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
    every = every or steps
    stops = [*range(every, steps, every), steps]
    return run.curve(stops, functools.partial(validation_loss, corpus))


def batches(corpus: text.Corpus, seed: int) -> Iterator[np.ndarray]:
    """Random training windows, without end."""
    rng = np.random.default_rng(seed)
    return (text.sample(corpus, rng, BATCH) for _ in itertools.count())


def validation_loss(corpus: text.Corpus, params: PyTree) -> jax.Array:
    """The loss on the held-out windows."""
    return _validate(params, corpus.validation)


@functools.cache
def _trainer(recipe: Recipe, decays: bool, loss: Loss) -> Trainer:
    return Trainer(functools.partial(_build, recipe, decays), loss)


def _build(
    recipe: Recipe, decays: bool, steps: int, rate: Scalar, **settings: Scalar
) -> AnyTransformation:
    schedule = warmup_stable_decay(rate, steps, steps // 10, final_fraction=0.0 if decays else 1.0)
    return recipe(schedule, **settings)
