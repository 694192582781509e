"""Small training tasks, each with real data or a known solution, in the form of `compare`.

The tasks in `HELD_OUT` were fixed before any optimizer of this library ran on them. Choose no
default and no recipe by them, and do not change them.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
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

    def compare(self, optimizers: dict[str, Any], **options: Any) -> ot.Comparison:
        return ot.compare(optimizers, *self[:4], evaluate=self.evaluate, progress=False, **options)


def language_model(width: int = transformer.WIDTH, layers: int = transformer.LAYERS) -> Task:
    """The demo's transformer, with the demo's weights for each seed, by its validation loss."""
    corpus = text.split(text.python_manual())
    return Task(
        transformer.loss,
        lambda key: transformer.init(int(jax.random.key_data(key)[-1]), width, layers),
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


class _ResidualNet(nn.Module):
    channels: int
    blocks: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.Conv(self.channels, (3, 3), 2)(x)
        for _ in range(self.blocks):
            hidden = nn.Conv(self.channels, (3, 3))(nn.relu(nn.GroupNorm(1)(x)))
            x += nn.Conv(self.channels, (3, 3))(nn.relu(hidden))
        return nn.Dense(10)(nn.relu(nn.GroupNorm(1)(x)).reshape(len(x), -1))


def convolutional() -> Task:
    """Three convolutions and two dense layers, on the digits."""
    return _digits(_ConvNet())


def residual(channels: int, blocks: int) -> Task:
    """Residual blocks of two convolutions each, on the digits."""
    return _digits(_ResidualNet(channels, blocks))


def _digits(model: nn.Module) -> Task:
    """scikit-learn's 8 x 8 digits, by the loss on a held-out fifth.

    Each image is shifted by up to a pixel and gets noise, so that the net cannot learn it by heart.
    """
    digits = datasets.load_digits()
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
    corpus = text.split(text.python_manual())
    model = _Recurrent()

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


def photograph() -> Task:
    """A network from a pixel's position to its colour, by the held-out squared error in decibels.

    The photograph is scikit-learn's of a temple, at a quarter of its size.
    """
    whole = datasets.load_sample_image("china.jpg")[:424] / 255
    image = whole.reshape(106, 4, 160, 4, 3).mean((1, 3))
    positions = np.float32(np.indices(image.shape[:2]).reshape(2, -1).T / 160)
    colours = np.float32(image.reshape(-1, 3))
    fixed = np.random.default_rng(0)
    frequencies = np.float32(fixed.normal(0, 6, (2, 32)))
    held_out, train = np.split(fixed.permutation(len(colours)), [len(colours) // 10])
    model = _perceptron([64, 64, 64, 64, 3], nn.relu)

    def loss(params: Any, batch: Any) -> jax.Array:
        positions, colours = batch
        phases = 2 * jnp.pi * positions @ frequencies
        features = jnp.concatenate([jnp.sin(phases), jnp.cos(phases)], -1)
        return jnp.mean((nn.sigmoid(model.apply(params, features)) - colours) ** 2)

    def batches(seed: int) -> Iterator[Any]:
        rng = np.random.default_rng(seed)
        while True:
            chosen = rng.choice(train, 256)
            yield positions[chosen], colours[chosen]

    @jax.jit
    def decibels(params: Any) -> jax.Array:
        return 10 * jnp.log10(loss(params, (positions[held_out], colours[held_out])))

    return Task(loss, jax.jit(lambda key: model.init(key, jnp.zeros(64))), batches, 600, decibels)


class _Autoencoder(nn.Module):
    @nn.compact
    def __call__(self, pixels: jax.Array, noise: jax.Array) -> jax.Array:
        """The negative evidence lower bound of each image."""
        code = _perceptron([96, 96, 2 * noise.shape[-1]], nn.gelu)(pixels)
        mean, log_variance = jnp.split(code, 2, -1)
        latent = mean + jnp.exp(log_variance / 2) * noise
        logits = _perceptron([96, 96, 64], nn.gelu)(latent)
        mismatch = optax.sigmoid_binary_cross_entropy(logits, pixels).sum(-1)
        divergence = (jnp.exp(log_variance) + mean**2 - 1 - log_variance).sum(-1) / 2
        return mismatch + divergence


def autoencoder() -> Task:
    """A variational autoencoder of scikit-learn's digits, by its bound on a held-out fifth.

    Each pixel is drawn anew for each batch, as ink with the probability of its grey value.
    """
    greys = datasets.load_digits().data / 16
    train, held_out = np.split(np.random.default_rng(0).permutation(len(greys)), [1437])
    model = _Autoencoder()

    def drawn(chosen: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        pixels = np.float32(rng.random((len(chosen), 64)) < greys[chosen])
        return pixels, rng.standard_normal((len(chosen), 8), np.float32)

    def batches(seed: int) -> Iterator[Any]:
        rng = np.random.default_rng(seed)
        while True:
            yield drawn(rng.choice(train, 64), rng)

    def loss(params: Any, batch: Any) -> jax.Array:
        return model.apply(params, *batch).mean()

    test = drawn(np.tile(held_out, 8), np.random.default_rng(2**20))
    init = jax.jit(lambda key: model.init(key, *test))
    return Task(loss, init, batches, 600, functools.partial(jax.jit(loss), batch=test))


class _GraphNetwork(nn.Module):
    @nn.compact
    def __call__(self, bodies: jax.Array) -> jax.Array:
        """The acceleration of each body, from its position and its mass."""
        count = bodies.shape[1]
        receivers, senders = np.nonzero(~np.eye(count, dtype=bool))
        edges = jnp.concatenate([bodies[:, receivers], bodies[:, senders]], -1)
        messages = _perceptron([48, 48, 48, 16], nn.silu)(edges)
        received = messages.reshape(len(bodies), count, count - 1, -1).sum(2)
        return _perceptron([48, 2], nn.silu)(jnp.concatenate([bodies, received], -1))


def gravity() -> Task:
    """A graph network learns the softened gravity of five bodies in a plane.

    The score is the decimal logarithm of the relative error of the accelerations.
    """
    model = _GraphNetwork()

    def systems(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        positions = rng.normal(size=(count, 5, 2))
        masses = rng.uniform(0.5, 1.5, (count, 5, 1))
        offsets = positions[:, None] - positions[:, :, None]
        softened = (offsets**2).sum(-1, keepdims=True) + 0.25
        accelerations = (masses[:, None] * offsets / softened**1.5).sum(2)
        return np.float32(np.concatenate([positions, masses], -1)), np.float32(accelerations)

    def batches(seed: int) -> Iterator[Any]:
        rng = np.random.default_rng(seed)
        while True:
            yield systems(16, rng)

    def loss(params: Any, batch: Any) -> jax.Array:
        bodies, accelerations = batch
        return jnp.mean((model.apply(params, bodies) - accelerations) ** 2)

    test = systems(512, np.random.default_rng(2**20))

    @jax.jit
    def error(params: Any) -> jax.Array:
        return jnp.log10(loss(params, test) / np.mean(test[1] ** 2)) / 2

    return Task(loss, jax.jit(lambda key: model.init(key, test[0])), batches, 1000, error)


def _perceptron(widths: Sequence[int], activation: Callable[..., Any]) -> nn.Sequential:
    layers = [part for width in widths for part in (nn.Dense(width), activation)]
    return nn.Sequential(layers[:-1])


HELD_OUT = {"photograph": photograph, "autoencoder": autoencoder, "gravity": gravity}
TASKS = HELD_OUT | {
    "transformer": language_model,
    "convolutional": convolutional,
    "recurrent": recurrent,
    "physics-informed": physics_informed,
}
