"""Stochastic rounding to half precision."""

import jax.numpy as jnp
import numpy as np
import pytest

from optim_transforms._numerics import rounding

HALVES = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])


@HALVES
@pytest.mark.parametrize("value", [1.001, -3.14159, 1e-7, -2.5e-6, 1.9999, 1234.5])
def test_rounds_to_a_neighbour_without_bias(dtype, value):
    count, value = 200_000, float(np.float32(value))
    bits = rounding.random_bits((count,), 0, 1)
    rounded = np.asarray(rounding.round_stochastically(jnp.full(count, value), bits, dtype))
    low, high = np.unique(rounded)
    assert low < value < high
    assert np.nextafter(low.astype(dtype), high.astype(dtype)).astype(np.float32) == high
    assert abs(np.float64(rounded).mean() - value) < 2 * (high - low) / count**0.5


@HALVES
def test_every_representable_value_is_left_alone(dtype):
    with np.errstate(invalid="ignore"):
        values = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)
    for bits in (0, 2**32 - 1):
        rounded = rounding.round_stochastically(jnp.asarray(values), jnp.uint32(bits), dtype)
        np.testing.assert_array_equal(rounded, values)


@HALVES
def test_rounding_to_nearest_is_the_cast(dtype):
    with np.errstate(invalid="ignore", over="ignore"):
        values = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)
        values = np.sort(values[(np.abs(values) < 6e4) & (np.abs(values) > 1e-30)])
    ties = values[1:] / 2 + values[:-1] / 2
    ties = ties[ties != 0]
    for x in (values, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)):
        rounded = rounding.round_to_nearest(jnp.asarray(x), dtype)
        np.testing.assert_array_equal(rounded, x.astype(dtype).astype(np.float32))
