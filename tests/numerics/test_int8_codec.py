import jax
import jax.numpy as jnp
import numpy as np
import pytest

from optim_transforms._numerics import int8_codec, rounding
from tests import references

KINDS = pytest.mark.parametrize("dtype", [np.int8, np.uint8])


def coded(blocks, dtype, seed=0):
    blocks = jnp.asarray(blocks, jnp.float32)
    scales = int8_codec.scales_of(blocks)[..., None]
    bits = rounding.random_bits(blocks.shape, seed)
    return int8_codec.encode(blocks, scales, bits, dtype), scales


@KINDS
def test_every_code_has_its_level_and_survives_coding(dtype):
    levels = references.int8_levels(dtype is np.uint8)
    assert (levels[1], levels[-1]) == (1.25 * 2.0 ** (-32 if dtype is np.uint8 else -16), 1)
    for sign in (1, -1) if dtype is np.int8 else (1,):
        codes = (sign * np.arange(len(levels))).astype(dtype)
        values = int8_codec.decode(jnp.array(codes), jnp.float32(4))
        np.testing.assert_array_equal(values, 4 * sign * levels)
        np.testing.assert_array_equal(coded(values, dtype)[0], codes)


@KINDS
def test_rounding_picks_a_neighbour_and_has_no_bias(dtype):
    levels = references.int8_levels(dtype is np.uint8)
    values = np.append(1, np.geomspace(levels[1] * (1 if dtype is np.uint8 else 0.2), 1, 31))
    read = np.float64(int8_codec.decode(*coded(np.tile(3 * values, (50_000, 1)), dtype))) / 3
    above = np.searchsorted(levels, values * (1 - 1e-6))
    assert np.all((read <= levels[above] * (1 + 1e-6)) & (read >= levels[above - 1] * (1 - 1e-6)))
    np.testing.assert_allclose(read.mean(0)[5:], values[5:], rtol=1e-3)
    np.testing.assert_allclose(read.mean(0)[:5], values[:5], rtol=2e-2)


def test_a_square_is_zero_only_if_it_was():
    np.testing.assert_array_equal(coded([1e30, 1e-30, 0], np.uint8)[0], [255, 1, 0])


@KINDS
def test_blocks_that_are_zero_huge_or_not_finite(dtype):
    blocks = [[0, 0], [3e38, 2.0**125], [np.nan, 1], [np.inf, 0], [2e-38, 0]]
    read = int8_codec.decode(*jax.jit(coded, static_argnums=1)(np.array(blocks), dtype))
    expected = [[0, 0], [2.0**126, 2.0**125], [np.nan] * 2, [np.nan] * 2, [2e-38, 0]]
    np.testing.assert_allclose(read, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("shape", "length"),
    [((128, 32), 32), ((4096,), 32), ((41, 100), 50), ((2, 50257), 1733), ((64, 67), 67)]
    + [(shape, None) for shape in ((), (4095,), (1000, 31), (0, 64))],
)
def test_the_length_of_a_block(shape, length):
    assert int8_codec.block_length(shape) == length
