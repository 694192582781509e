"""Optimizers that the package does not ship, written as a user would, with the public API alone."""

import jax
import jax.numpy as jnp
import optax

import optim_transforms as ot

# Under a root, it keeps a quotient and its derivative finite when everything else is 0.
TINY = 1e-36


def adadelta(learning_rate, rho=0.9, eps=1e-6):
    def rule(g, e_g, e_x, rho, eps):
        e_g = rho * e_g + (1 - rho) * jnp.abs(g) ** 2
        u = jnp.sqrt(e_x + eps) * (g / jnp.sqrt(e_g + eps + TINY))
        return u, {"e_g": e_g, "e_x": rho * e_x + (1 - rho) * jnp.abs(u) ** 2}

    buffers = {"e_g": ot.Buffer(squares=True), "e_x": ot.Buffer(squares=True)}
    return ot.make_optimizer(learning_rate, ot.leafwise(rule, buffers, {"rho": rho, "eps": eps}))


def adabelief(learning_rate, b1=0.9, b2=0.999, eps=1e-16, eps_root=1e-16):
    def rule(g, mu, nu, step, b1, b2, eps, eps_root):
        mu = b1 * mu + (1 - b1) * g
        nu = b2 * nu + (1 - b2) * jnp.abs(g - mu) ** 2 + eps_root
        divisor = jnp.sqrt(nu / (1 - b2 ** (step + 1.0)) + TINY) + eps
        return mu / (1 - b1 ** (step + 1.0)) / divisor, {"mu": mu, "nu": nu}

    buffers = {"mu": ot.Buffer(), "nu": ot.Buffer(squares=True)}
    settings = {"b1": b1, "b2": b2, "eps": eps, "eps_root": eps_root}
    return ot.make_optimizer(learning_rate, ot.leafwise(rule, buffers, settings))


def cautious_adamw(learning_rate, b1=0.9, b2=0.999, eps=1e-8, weight_decay=0.0, dtype=None):
    def rule(g, mu, nu, step, store, b1, b2, eps):
        m = store("mu", mu + (1 - b1) * (g - mu)) / (1 - b1 ** (step + 1.0))
        v = store("nu", nu + (1 - b2) * (jnp.abs(g) ** 2 - nu)) / (1 - b2 ** (step + 1.0))
        agrees = (jnp.real(jnp.sign(m) * jnp.conj(g)) > 0).astype(v.dtype)
        return m / (jnp.sqrt(v + TINY) + eps) * agrees / jnp.fmax(agrees.mean(), 1e-3) + 0 * g, {}

    buffers = {"mu": ot.Buffer(dtype=dtype), "nu": ot.Buffer(squares=True, dtype=dtype)}
    block = ot.leafwise(rule, buffers, {"b1": b1, "b2": b2, "eps": eps})
    return ot.make_optimizer(learning_rate, block, ot.add_decayed_weights(weight_decay))


def ademamix(learning_rate, b1=0.9, b2=0.999, b3=0.9999, alpha=5.0, eps=1e-8):
    def mix(g, m1, m2, step, b1, b3, alpha):
        m1, m2 = b1 * m1 + (1 - b1) * g, b3 * m2 + (1 - b3) * g
        return m1 / (1 - b1 ** (step + 1.0)) + alpha * m2, {"m1": m1, "m2": m2}

    buffers, settings = {"m1": ot.Buffer(), "m2": ot.Buffer()}, {"b1": b1, "b3": b3, "alpha": alpha}
    v_hat = optax.chain(ot.second_moment(b2), ot.bias_correction(b2))
    quotient = ot.divide_by_root(ot.leafwise(mix, buffers, settings), v_hat, eps=eps)
    return ot.make_optimizer(learning_rate, quotient)


def one_sided_shampoo(learning_rate, b2=0.95, eps=1e-6, every=2, matrices=None):
    def rule(g, gram, root, step, b2, eps):
        def inverse_root():
            values, vectors = jnp.linalg.eigh(jax.lax.stop_gradient(gram))
            return vectors / jnp.sqrt(jnp.abs(values) + eps + TINY)[None] @ vectors.conj().T

        g = g / jnp.maximum(1, jnp.max(jnp.abs(g), initial=0) / 1e15)
        gram = b2 * gram + (1 - b2) * g @ g.conj().T
        root = jax.lax.cond(step % every == 0, inverse_root, lambda: root)
        return root @ g, {"gram": gram, "root": root}

    square = ot.Buffer(shape=lambda shape: (shape[0], shape[0]))
    buffers, settings = {"gram": square, "root": square}, {"b2": b2, "eps": eps}
    block = ot.matrixwise(rule, buffers, settings, matrices=matrices)
    return ot.make_optimizer(learning_rate, block)


def row_muon(learning_rate, momentum=0.95, shrink=0.0, matrices=None):
    def unit_rows(u):
        return 0.2 * u / jnp.sqrt(jnp.mean(jnp.abs(u) ** 2, 1, keepdims=True) + 1e-12)

    average = ot.first_moment(momentum, nesterov=True)

    def on_matrices(found):
        blocks = ot.orthogonalize(matrices=found), ot.matrixwise(unit_rows, matrices=found)
        return optax.chain(average, *blocks)

    routed = ot.route(on_matrices, ot.scale_by_adam(), matrices=matrices)
    return ot.make_optimizer(learning_rate, routed, then=[ot.decoupled_weight_decay(shrink)])
