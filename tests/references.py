"""Float64 NumPy loops, written from the equations. This file imports nothing of the library.

Each takes the first parameters and a gradient function, and yields the parameters after each step.
A setting is a number or a function of the number of steps taken.
"""

import itertools

import numpy as np
from scipy import special

JORDAN = [(3.4445, -4.7750, 2.0315)] * 5


def at(setting, taken):
    return float(setting(taken) if callable(setting) else setting)


def square(x):
    return np.abs(x) ** 2


def sgd(x, grad, rate, momentum=0.0, nesterov=False, dampening=0.0):
    v = 0
    for t in itertools.count():
        g, mu = grad(x), at(momentum, t)
        v = mu * v + (1 - at(dampening, t)) * g
        x = x - at(rate, t) * (g + mu * v if nesterov else v)
        yield x


def sign_sgd(x, grad, rate):
    for t in itertools.count():
        x = x - at(rate, t) * np.sign(grad(x))
        yield x


def heavy_ball(x, grad, rate, momentum=0.9):
    v = 0
    for t in itertools.count():
        v = at(momentum, t) * v + at(rate, t) * grad(x)
        x = x - v
        yield x


def sutskever(x, grad, rate, momentum):
    v = 0
    for t in itertools.count():
        mu = at(momentum, t)
        v = mu * v - at(rate, t) * grad(x + mu * v)
        x = x + v
        yield x


def pytorch_note(x, grad, rate, momentum):
    v = 0
    for t in itertools.count():
        eta, mu = at(rate, t), at(momentum, t)
        v = mu * v + grad(x - eta * mu * v)
        x = x - eta * v
        yield x


def pytorch_actual(phi, grad, rate, momentum):
    """Yields θ = φ + ημv, where φ follows PyTorch's rule."""
    v = 0
    for t in itertools.count():
        eta, mu, g = at(rate, t), at(momentum, t), grad(phi)
        v = mu * v + g
        phi = phi - eta * (g + mu * v)
        yield phi + eta * mu * v


def leapfrog(x, grad, step_size, friction):
    gamma = 0
    for t in itertools.count():
        h, f = at(step_size, t), at(friction, t)
        gamma = (1 - f * h / 2) / (1 + f * h / 2) * gamma - h * grad(x) / (1 + f * h / 2)
        x = x + h * gamma
        yield x


def adagrad(x, grad, rate, initial=0.1, eps=1e-7):
    total = initial
    for t in itertools.count():
        g = grad(x)
        total = total + square(g)
        x = x - at(rate, t) * g / np.sqrt(total + at(eps, t))
        yield x


def rmsprop(
    x,
    grad,
    rate,
    decay=0.9,
    eps=1e-8,
    initial_scale=0.0,
    eps_in_sqrt=True,
    centered=False,
    momentum=0.0,
    nesterov=False,
    bias_correction=False,
):
    m, v, velocity, product = 0, initial_scale, 0, 1
    for t in itertools.count():
        g, b, e, mu = grad(x), at(decay, t), at(eps, t), at(momentum, t)
        m, v, product = b * m + (1 - b) * g, b * v + (1 - b) * square(g), product * b
        weight = 1 - product if bias_correction else 1
        spread = v / weight - (square(m / weight) if centered else 0)
        step = at(rate, t) * g / (np.sqrt(spread + e) if eps_in_sqrt else np.sqrt(spread) + e)
        velocity = mu * velocity + step
        x = x - (step + mu * velocity if nesterov else velocity)
        yield x


def adam(
    x,
    grad,
    rate,
    b1=0.9,
    b2=0.999,
    eps=1e-8,
    eps_root=0.0,
    weight_decay=0.0,
    nesterov=False,
    amsgrad=False,
    cautious=False,
    decay_inside=False,
    independent_decay=0.0,
):
    m, v, peak, product1, product2 = 0, 0, 0, 1, 1
    for t in itertools.count():
        g, beta1, beta2, decay = grad(x), at(b1, t), at(b2, t), at(weight_decay, t) * x
        m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * square(g)
        product1, product2 = product1 * beta1, product2 * beta2
        m_hat, v_hat = m / (1 - product1), v / (1 - product2)
        if nesterov:
            ahead = at(b1, t + 1)
            m_hat = ahead * m / (1 - product1 * ahead) + (1 - beta1) * g / (1 - product1)
        if amsgrad:
            v_hat = peak = np.maximum(peak, v_hat)
        divisor = np.sqrt(v_hat + at(eps_root, t)) + at(eps, t)
        if cautious:
            decay = np.where(m_hat * x >= 0, decay, 0)
        direction = (m_hat + decay) / divisor if decay_inside else m_hat / divisor + decay
        x = x - at(rate, t) * direction - at(independent_decay, t) * x
        yield x


def polynomial(table):
    def function(s):
        for a, b, c in table:
            s = a * s + b * s**3 + c * s**5
        return s

    return function


def zolotarev(poles, lower=1e-3):
    """In the product form, with the scale found by search."""
    m = 1 - lower**2
    sn, cn, _, _ = special.ellipj(
        np.arange(1, 2 * poles + 1) * special.ellipk(m) / (2 * poles + 1), m
    )
    c = lower**2 * sn**2 / cn**2

    def unscaled(s):
        return s * np.prod([(s**2 + c[j + 1]) / (s**2 + c[j]) for j in range(0, len(c), 2)], 0)

    values = unscaled(np.geomspace(lower, 1, 1000))
    return lambda s: unscaled(s) * 2 / (values.min() + values.max())


def lifted(matrix, function):
    u, s, vt = np.linalg.svd(matrix, full_matrices=False)
    return (u * function(s / np.linalg.norm(s))) @ vt


def newton_schulz(matrix, table=JORDAN):
    """By the singular values, not by the iteration. `table` may also be a function of them."""
    return lifted(matrix, table if callable(table) else polynomial(table))


def _muon_family(x, grad, rate, momentum, nesterov, weight_decay, direction, cautious=False):
    m = 0
    for t in itertools.count():
        g, b = grad(x), at(momentum, t)
        m = b * m + (1 - b) * g
        d = direction(b * m + (1 - b) * g if nesterov else m, t)
        decayed = np.where(d * x >= 0, x, 0) if cautious else x
        x = x - at(rate, t) * (d + at(weight_decay, t) * decayed)
        yield x


def _to_rms(x, width):
    inputs, outputs = x.shape
    rms = np.sqrt(max(1, outputs / inputs) / max(inputs, outputs)) if width else 0.2
    return rms * np.sqrt(x.size) * x / np.linalg.norm(x)


def muon(
    x,
    grad,
    rate,
    momentum=0.95,
    nesterov=True,
    weight_decay=0.0,
    width=False,
    table=JORDAN,
    cautious=False,
):
    """For one matrix of shape (inputs, outputs)."""
    inputs, outputs = x.shape
    scale = np.sqrt(max(1, outputs / inputs)) if width else 0.2 * np.sqrt(max(inputs, outputs))

    def direction(n, t):
        return scale * newton_schulz(n, table)

    return _muon_family(x, grad, rate, momentum, nesterov, weight_decay, direction, cautious)


def adamuon(
    x,
    grad,
    rate,
    momentum=0.95,
    nesterov=True,
    weight_decay=0.0,
    sign=True,
    eps=1e-8,
    cautious=False,
    width=False,
):
    v = 0

    def direction(n, t):
        nonlocal v
        o = newton_schulz(np.sign(n) if sign else n)
        v = at(momentum, t) * v + (1 - at(momentum, t)) * square(o)
        return _to_rms(o / (np.sqrt(v) + at(eps, t)), width)

    return _muon_family(x, grad, rate, momentum, nesterov, weight_decay, direction, cautious)


def normuon(
    x,
    grad,
    rate,
    momentum=0.95,
    nesterov=True,
    weight_decay=0.0,
    b2=0.95,
    eps=1e-8,
    cautious=False,
    width=False,
):
    v = 0

    def direction(n, t):
        nonlocal v
        o = newton_schulz(n)
        v = at(b2, t) * v + (1 - at(b2, t)) * square(o).mean(axis=0)
        return _to_rms(o / (np.sqrt(v) + at(eps, t)), width)

    return _muon_family(x, grad, rate, momentum, nesterov, weight_decay, direction, cautious)


def cautious_adamw(x, grad, rate, b1=0.9, b2=0.999, eps=1e-8, weight_decay=0.0):
    m, v = 0, 0
    for t in itertools.count():
        g = grad(x)
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * square(g)
        u = m / (1 - b1 ** (t + 1)) / (np.sqrt(v / (1 - b2 ** (t + 1))) + eps)
        agrees = (u * g.conj()).real > 0
        x = x - at(rate, t) * (u * agrees / max(agrees.mean(), 1e-3) + at(weight_decay, t) * x)
        yield x


def one_sided_shampoo(x, grad, rate, b2=0.95, eps=1e-6, every=2):
    gram = 0
    for t in itertools.count():
        g = grad(x)
        gram = at(b2, t) * gram + (1 - at(b2, t)) * g @ g.conj().T
        if t % every == 0:
            u, s, _ = np.linalg.svd(gram + at(eps, t) * np.eye(len(g)))
        x = x - at(rate, t) * u @ np.diag(s**-0.5) @ u.conj().T @ g
        yield x


def row_muon(x, grad, rate, momentum=0.95, shrink=0.0):
    m = 0
    for t in itertools.count():
        g, b = grad(x), at(momentum, t)
        m = b * m + (1 - b) * g
        rows = [o / np.sqrt(square(o).mean() + 1e-12) for o in newton_schulz(b * m + (1 - b) * g)]
        x = x - at(rate, t) * 0.2 * np.stack(rows) - at(shrink, t) * x
        yield x


def fisher(jacobian, outputs, likelihood):
    """From the Jacobian, of shape (examples, events, parameters)."""
    total = 0
    for j, z in zip(jacobian, outputs, strict=True):
        if likelihood == "categorical":
            p = np.exp(z) / np.exp(z).sum()
            h = np.diag(p) - np.outer(p, p)
        elif likelihood == "bernoulli":
            p = 1 / (1 + np.exp(-z))
            h = np.diag(p * (1 - p))
        elif likelihood == "poisson":
            h = np.diag(np.exp(z))
        else:
            h = np.eye(len(z))
        total = total + j.T @ h @ j
    return total / len(outputs)


def second_order(x, grad, curvature, rate, damping, momentum=0.0, max_kl=np.inf):
    """Natural gradient or Newton, by the matrix that `curvature` gives at the parameters."""
    v = 0
    for t in itertools.count():
        f, delta = curvature(x), at(damping, t)
        v = np.linalg.solve(f + delta * np.eye(len(f)), grad(x) + delta * at(momentum, t) * v)
        d = at(rate, t) * v
        x = x - d * min(1, np.sqrt(at(max_kl, t) / (d @ f @ d / 2)))
        yield x


def lion(x, grad, rate, b1=0.9, b2=0.99, weight_decay=1e-3):
    m = 0
    for t in itertools.count():
        g, first, second = grad(x), at(b1, t), at(b2, t)
        x = x - at(rate, t) * (np.sign(first * m + (1 - first) * g) + at(weight_decay, t) * x)
        m = second * m + (1 - second) * g
        yield x


def lamb(x, grad, rate, b1=0.9, b2=0.999, eps=1e-6, weight_decay=0.0):
    m = v = 0
    for t in itertools.count(1):
        g = grad(x)
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * square(g)
        r = m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + eps) + weight_decay * x
        ratio = np.linalg.norm(x) / np.linalg.norm(r) if x.any() and r.any() else 1
        x = x - at(rate, t - 1) * ratio * r
        yield x


def adafactor(x, grad, rate, offset=0, threshold=1.0, momentum=0.0, weight_decay=0.0, eps=1e-30):
    """For a matrix, which is factored."""
    rows = columns = m = 0
    for t in itertools.count(1):
        g, beta = grad(x), 1 - max(t - offset, 1) ** -0.8
        rows = beta * rows + (1 - beta) * np.mean(square(g) + eps, 1)
        columns = beta * columns + (1 - beta) * np.mean(square(g) + eps, 0)
        u = g / np.sqrt(np.outer(rows, columns) / rows.mean())
        u = at(rate, t - 1) * u / max(1, np.sqrt(square(u).mean()) / threshold)
        m = momentum * m + (1 - momentum) * u * max(np.sqrt(square(x).mean()), 1e-3)
        x = x - m - weight_decay * x
        yield x


def schedule_free(y, grad, rate, b1=0.9, b2=0.999, eps=1e-8, weight_decay=0.0, power=2.0):
    """Yields y and the mean x, from the paper's three sequences."""
    x, z, v, largest, total = y, y, 0, 0, 0
    for t in itertools.count(1):
        g = grad(y)
        v = b2 * v + (1 - b2) * square(g)
        z = z - at(rate, t - 1) * (g / (np.sqrt(v / (1 - b2**t)) + eps) + weight_decay * y)
        largest = max(largest, at(rate, t))
        total += largest**power
        x = x + largest**power / total * (z - x)
        y = at(b1, t - 1) * x + (1 - at(b1, t - 1)) * z
        yield y, x


def soap(x, grad, rate, b1=0.95, b2=0.95, eps=1e-8, weight_decay=0.0, every=10, max_side=8192):
    bases, grams = [np.eye(n) for n in x.shape], [0, 0]
    m, v = np.zeros_like(x), np.zeros(x.shape)
    for i in itertools.count():
        g, (a, b), n = grad(x), bases, 0 * x
        if i:
            h = a.conj().T @ g @ b
            m, v = b1 * m + (1 - b1) * h, b2 * v + (1 - b2) * square(h)
            n = m / (1 - b1**i) / (np.sqrt(v / (1 - b2**i)) + eps)
            n = n / np.maximum(1, np.abs(n) * np.sqrt(1 - b2))
        x = x - at(rate, i) * (a @ n @ b.conj().T + weight_decay * x)
        for axis, side in enumerate((g, g.conj().T)):
            grams[axis] = b2 * grams[axis] + (1 - b2) * side @ side.conj().T
            if len(side) <= max_side and i == 0:
                bases[axis] = np.linalg.eigh(grams[axis])[1][:, ::-1]
            elif len(side) <= max_side and i % every == 0:
                z = grams[axis] @ bases[axis]
                order = np.argsort(-np.diag(bases[axis].conj().T @ z).real)
                bases[axis], v = np.linalg.qr(z[:, order])[0], np.take(v, order, axis)
        m = bases[0].conj().T @ a @ m @ b.conj().T @ bases[1]
        yield x


def int8_levels(squares):
    """The level of each code from 0 up: eight to an octave, evenly spaced within it, up to 1."""
    below_top = np.arange(255 if squares else 127)[::-1]
    octave, eighths = np.divmod(-below_top, 8)
    return np.append(0, 2.0**octave * (1 + eighths / 8))


def levenberg_marquardt(
    x, residuals, jacobian, curvature, rate, corrections=0, for_minibatches=False
):
    """Yields the parameters, with the next damping after them. `residuals` also takes the step."""
    damping, last = 1e-3, None
    for t in itertools.count():
        r, j, c = residuals(x, t), jacobian(x), curvature(x, t)
        f, g = r @ r / 2, j.T @ r
        if for_minibatches and t:
            damping = max(damping, 0.1 * (g @ g) * abs(f - last) / (f + last) ** 2)
        inverse = np.linalg.inv(c + damping * np.eye(len(x)))
        v = inverse @ g
        first = d = -rate * v
        tried, promise = square(residuals(x + d, t)).sum() / 2, -g @ d - d @ c @ d / 2
        for _ in range(corrections if f - tried < 0.75 * promise else 0):
            bent = d - inverse @ j.T @ (residuals(x + d, t) - r - j @ first)
            if (better := square(residuals(x + bent, t)).sum() / 2) >= tried:
                break
            d, tried = bent, better
        gain = np.clip((f - tried) / promise, 0, 1) if promise > 0 else 0
        noise = 4 * np.finfo(float).eps * (f + np.abs(g * x).sum())
        if -g @ first <= noise:
            damping, is_taken = damping / 3, tried <= f + noise
        elif tried < f:
            damping, is_taken = damping * max(1 / 3, 1 - (2 * gain - 1) ** 3), True
        else:
            damping, is_taken = 2 * max(damping, g @ v / (v @ v)), False
        x, last = (x + d, tried) if is_taken else (x, f)
        yield np.append(x, damping)


def spike_flags(values, deviations, length):
    """For each value of a series, whether `guarded` calls it a spike."""
    recent = []
    for value in values:
        is_spike = False
        if np.isfinite(value):
            if len(recent) >= length / 2:
                mean = np.mean(recent)
                deviation = max(np.std(recent), 0.01 * abs(mean))
                is_spike = value > mean + deviations * deviation
                value = min(value, mean + 4 * deviations * deviation)
            recent = [*recent, value][-length:]
        yield is_spike
