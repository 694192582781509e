"""Four small training tasks, each with real data or a known solution, in the form of `compare`."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn import datasets

import optim_transforms as ot
from optim_transforms.demo import text, training, transformer


class Task(NamedTuple):
    """The arguments of `compare`, after its optimizers."""

    loss: Callable[[Any, Any], jax.Array]
    init: Callable[[jax.Array], Any]
    batches: Callable[[int], Iterable[Any]]
    steps: int
    evaluate: Callable[[Any], Any]

    def matrices(self) -> dict[str, ot.Matrix | None]:
        batch = next(iter(self.batches(0)))
        return ot.trace_matrices(self.loss, self.init(jax.random.key(0)), batch)

    def compare(self, optimizers: dict[str, Any], **options: Any) -> ot.Comparison:
        return ot.compare(optimizers, *self[:4], evaluate=self.evaluate, progress=False, **options)


def language_model(width: int = transformer.WIDTH) -> Task:
    """The demo's transformer, with the demo's weights for each seed, by its validation loss."""
    corpus = text.split(text.python_manual())
    return Task(
        transformer.loss,
        lambda key: transformer.init(int(jax.random.key_data(key)[-1]), width),
        functools.partial(training.batches, corpus),
        training.STEPS,
        functools.partial(training.validation_loss, corpus),
    )


class _ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for channels, stride in ((16, 1), (32, 2), (32, 1)):
            x = nn.relu(nn.Conv(channels, (3, 3), stride)(x))
        return nn.Dense(10)(nn.relu(nn.Dense(64)(x.reshape(len(x), -1))))


def convolutional() -> Task:
    """scikit-learn's 8 x 8 digits, by the loss on a held-out fifth.

    Each image is shifted by up to a pixel and gets noise, so that the net cannot learn it by heart.
    """
    digits, model = datasets.load_digits(), _ConvNet()
    images = np.pad(digits.images / 16, [(0, 0), (1, 1), (1, 1)])
    train, held_out = np.split(np.random.default_rng(0).permutation(len(images)), [1437])

    def disturbed(chosen: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        rows, columns = rng.integers(3, size=(2, len(chosen), 1)) + np.arange(8)
        crops = images[chosen[:, None, None], rows[:, :, None], columns[:, None]]
        return np.float32(crops + rng.normal(0, 0.2, crops.shape))[..., None], digits.target[chosen]

    def batches(seed: int) -> Iterable[Any]:
        rng = np.random.default_rng(seed)
        return (disturbed(rng.choice(train, 64), rng) for _ in itertools.count())

    def loss(params: Any, batch: Any) -> jax.Array:
        logits = model.apply(params, batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    test = disturbed(np.tile(held_out, 4), np.random.default_rng(2**20))
    init = jax.jit(lambda key: model.init(key, test[0][:1]))
    return Task(loss, init, batches, 400, functools.partial(jax.jit(loss), batch=test))


class _Recurrent(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        return nn.Dense(transformer.BYTES)(
            nn.RNN(nn.GRUCell(64))(nn.Embed(transformer.BYTES, 32)(tokens))
        )


def recurrent() -> Task:
    """A GRU on the demo's text, by its validation loss."""
    corpus, model = text.split(text.python_manual()), _Recurrent()

    def loss(params: Any, windows: jax.Array) -> jax.Array:
        logits = model.apply(params, windows[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()

    return Task(
        loss,
        jax.jit(lambda key: model.init(key, corpus.validation[:1])),
        functools.partial(training.batches, corpus),
        400,
        functools.partial(jax.jit(loss), windows=corpus.validation),
    )


def physics_informed() -> Task:
    """Poisson's equation on the unit square, by the decimal logarithm of the relative error."""
    model = nn.Sequential([*(x for _ in range(4) for x in (nn.Dense(32), nn.tanh)), nn.Dense(1)])

    def solution(x: jax.Array) -> jax.Array:
        return jnp.sin(2 * jnp.pi * x[0]) * jnp.sin(3 * jnp.pi * x[1])

    def field(params: Any, x: jax.Array) -> jax.Array:
        # The factor meets the boundary condition exactly.
        return 16 * jnp.prod(x * (1 - x)) * model.apply(params, 2 * x - 1)[0]

    def loss(params: Any, points: jax.Array) -> jax.Array:
        def residual(x: jax.Array) -> jax.Array:
            laplacian = jnp.trace(jax.jacfwd(jax.jacfwd(field, 1), 1)(params, x))
            return laplacian / (13 * jnp.pi**2) + solution(x)

        return jnp.mean(jax.vmap(residual)(points) ** 2)

    def batches(seed: int) -> Iterable[Any]:
        rng = np.random.default_rng(seed)
        return (rng.random((256, 2), np.float32) for _ in itertools.count())

    @jax.jit
    def error(params: Any) -> jax.Array:
        grid = (jnp.indices((40, 40)).reshape(2, -1).T + 0.5) / 40
        exact = jax.vmap(solution)(grid)
        difference = jax.vmap(field, (None, 0))(params, grid) - exact
        return jnp.log10(jnp.linalg.norm(difference) / jnp.linalg.norm(exact))

    return Task(loss, jax.jit(lambda key: model.init(key, jnp.zeros(2))), batches, 1000, error)


TASKS = {
    "transformer": language_model,
    "convolutional": convolutional,
    "recurrent": recurrent,
    "physics-informed": physics_informed,
}
