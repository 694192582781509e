"""Problems for the curvature methods: badly scaled curve fits, a Poisson equation, and digits."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

TRAINED = 1500


class Fit(NamedTuple):
    """A curve, the parameters that make its data, and the span of its inputs."""

    curve: Callable[[Any, Any], Any]
    truth: tuple[float, ...]
    span: tuple[float, float]

    def residuals(self, w: jax.Array, batch: Any) -> jax.Array:
        return self.curve(w, batch[0]) - batch[1]

    def data(self, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """60 points, with noise of 0.5% of their spread."""
        x = np.linspace(*self.span, 60)
        y = np.asarray(self.curve(np.array(self.truth), x))
        return x, y + 0.005 * y.std() * np.random.default_rng(seed).standard_normal(60)

    def starts(self) -> np.ndarray:
        """Each parameter in turn ten times too large and too small, and then all of them."""
        powers = np.vstack([np.eye(len(self.truth)), np.ones(len(self.truth))])
        return np.array(self.truth) * 10.0 ** np.vstack([powers, -powers])


def _peak(x: Any, height: Any, centre: Any, width: Any) -> Any:
    return height * jnp.exp(-(((x - centre) / width) ** 2) / 2)


FITS = {
    "saturation": Fit(lambda w, x: w[0] * (1 - jnp.exp(-w[1] * x)), (2.4e4, 5e-4), (50, 4000)),
    "two exponentials": Fit(
        lambda w, x: w[0] * jnp.exp(-w[1] * x) + w[2] * jnp.exp(-w[3] * x),
        (1e5, 2e-2, 3e4, 1e-3),
        (0, 2000),
    ),
    "rational": Fit(
        lambda w, x: (w[0] + w[1] * x) / (1 + w[2] * x + w[3] * x**2),
        (1e3, 80, 1e-2, 1e-4),
        (0, 600),
    ),
    "Michaelis-Menten": Fit(lambda w, x: w[0] * x / (w[1] + x), (2e-4, 3e3), (100, 2e4)),
    "logistic": Fit(
        lambda w, x: w[0] / (1 + w[1] * jnp.exp(-w[2] * x)), (7e4, 200, 4e-3), (0, 3000)
    ),
    "peak": Fit(lambda w, x: w[0] + _peak(x, *w[1:]), (2e-3, 5e-2, 400, 900), (-4000, 5000)),
    "peak on a decay": Fit(
        lambda w, x: w[0] * jnp.exp(-w[1] * x) + _peak(x, *w[2:]),
        (9e3, 1e-3, 4e3, 150, 200),
        (0, 2500),
    ),
}


def distance(w: jax.Array, best: jax.Array) -> jax.Array:
    """The largest relative error. Two terms may have changed places, and a width its sign."""
    ours = jnp.sort(jnp.abs(w))
    theirs = jnp.sort(jnp.abs(best))
    return jnp.max(jnp.abs(ours - theirs) / theirs)


def network(key: jax.Array, *widths: int) -> list[dict[str, jax.Array]]:
    """Dense layers, with weights of variance 1 over their inputs and biases of variance 1 or 0."""
    layers = []
    for inputs, outputs in itertools.pairwise(widths):
        key, of_w, of_b = jax.random.split(key, 3)
        w = jax.random.normal(of_w, (inputs, outputs)) / inputs**0.5
        # With one input, the biases are all that spreads the units out.
        layers.append({"w": w, "b": jax.random.normal(of_b, (outputs,)) * float(inputs == 1)})
    return layers


def forward(layers: Any, x: jax.Array) -> jax.Array:
    hidden, last = layers
    return jnp.tanh(x @ hidden["w"] + hidden["b"][None]) @ last["w"] + last["b"][None]


def poisson_residuals(layers: Any, points: jax.Array) -> dict[str, jax.Array]:
    """Of -u'' = π² sin(πx) on (-1, 1), with u = 0 at both ends."""

    def u(x: jax.Array) -> jax.Array:
        return forward(layers, x.reshape(1, 1))[0, 0]

    inside = jax.vmap(jax.grad(jax.grad(u)))(points) + jnp.pi**2 * jnp.sin(jnp.pi * points)
    return {"inside": inside / len(points) ** 0.5, "ends": jax.vmap(u)(jnp.array([-1.0, 1.0]))}


def poisson_error(layers: Any) -> jax.Array:
    """The relative L2 distance from the solution, sin(πx), on a finer grid."""
    x = jnp.linspace(-1, 1, 1001)
    exact = jnp.sin(jnp.pi * x)
    return jnp.linalg.norm(forward(layers, x[:, None])[:, 0] - exact) / jnp.linalg.norm(exact)


def digits() -> tuple[np.ndarray, np.ndarray]:
    """scikit-learn's digits, shuffled, with pixels in [0, 1]. Train on the first `TRAINED`."""
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    return np.float32(pixels[order] / 16), np.int32(labels[order])


def sampler(data: Any, size: int) -> Callable[[jax.Array], Any]:
    """A random batch of the training digits for each step."""

    def batch_at(step: jax.Array) -> Any:
        rows = jax.random.choice(jax.random.key(step), TRAINED, (size,), replace=False)
        return jax.tree.map(lambda x: x[rows], data)

    return batch_at


def logits(layers: Any, batch: Any) -> jax.Array:
    return forward(layers, batch[0])


def cross_entropy(layers: Any, batch: Any) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits(layers, batch), batch[1]).mean()


def half_squares(residuals: Callable[[Any, Any], Any]) -> Callable[[Any, Any], jax.Array]:
    return lambda params, batch: optax.tree.norm(residuals(params, batch), squared=True) / 2


def train(tx: Any, loss: Any, params: Any, batch_at: Callable[[Any], Any], steps: int) -> Any:
    """The last parameters and state, and the loss before each step."""

    def step(carry: Any, taken: jax.Array) -> Any:
        params, state = carry
        batch = batch_at(taken)
        value, grads = jax.value_and_grad(loss)(params, batch)
        updates, state = tx.update(grads, state, params, batch=batch)
        return (optax.apply_updates(params, updates), state), value

    (params, state), losses = jax.lax.scan(step, (params, tx.init(params)), jnp.arange(steps))
    return params, state, losses
