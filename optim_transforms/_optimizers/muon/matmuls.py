"""Products of matrices: symmetric ones from their lower tiles, and ones with 16-bit operands."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp

from optim_transforms._core.types import DType
from optim_transforms._numerics.products import adjoint, full

Bands = list[jax.Array]

# A symmetric product is cut into at most this many tiles a side, each at least this large.
_MOST_BANDS = 4
_LEAST_BAND = 128


def to_bands(x: jax.Array) -> Bands:
    """Cuts matrices into bands of rows. Small ones stay in one."""
    size = x.shape[-2]
    count = max(min(_MOST_BANDS, size // _LEAST_BAND), 1)
    edges = [size * index // count for index in range(count + 1)]
    return [x[..., start:end, :] for start, end in itertools.pairwise(edges)]


def from_bands(bands: Bands) -> jax.Array:
    """Undoes `to_bands`."""
    return jnp.concatenate(bands, -2)


def symmetric(left: Bands, right: Bands) -> Bands:
    """left @ rightᵀ where that is symmetric, from the tiles on and below the diagonal.

    XLA copies a slice before it multiplies it, so a chain of these products stays in bands.
    """
    lower = [
        [full(band, adjoint(other)) for other in right[: i + 1]] for i, band in enumerate(left)
    ]
    return [
        jnp.concatenate([*tiles, *(adjoint(below[i]) for below in lower[i + 1 :])], -1)
        for i, tiles in enumerate(lower)
    ]


def gram(x: jax.Array) -> Bands:
    """XXᵀ."""
    bands = to_bands(x)
    return symmetric(bands, bands)


# A symmetric product skips its upper right quarter from this many rows. With fewer, the extra
# kernels would cost an accelerator more than they save.
LEAST_MIRRORED_ROWS = 4096
# Float16 operands are multiplied by this, which keeps small entries off its subnormals.
FLOAT16_SHIFT = 2.0**8


@dataclasses.dataclass(frozen=True)
class Half:
    """A way to multiply.

    Attributes:
        dtype: float16 or bfloat16.
        is_split: Whether an operand is the sum of two 16-bit parts. That takes three passes.
        is_emulated: Whether the rounded operands stay float32, for a TPU, which has no float16
            product. `Precision.HIGH` is then three passes in bfloat16, which carry their 11 bits.
    """

    dtype: DType
    is_split: bool = False
    is_emulated: bool = False

    def split(self) -> "Half":
        """The same format, in three passes."""
        return dataclasses.replace(self, is_split=True)

    def round(self, x: jax.Array) -> jax.Array:
        """`x` as one pass sees it, in float32. XLA may drop a cast down and up, but not this."""
        return jax.lax.reduce_precision(x, 8, jnp.finfo(self.dtype).nmant)

    def product(self, left: jax.Array, right: jax.Array) -> jax.Array:
        """left @ right."""
        result = _one_pass(self, left, right)
        if not self.is_split:
            return result
        left_low = left - self.round(left)
        right_low = right - self.round(right)
        return result + (_one_pass(self, left_low, right) + _one_pass(self, left, right_low))

    def symmetric(self, left: jax.Array, right: jax.Array) -> jax.Array:
        """left @ right, where that is symmetric."""
        if left.shape[-2] < LEAST_MIRRORED_ROWS:
            return self.product(left, right)
        half = left.shape[-2] // 2
        corner = self.product(left[..., :half, :], right[..., :half])
        below = self.product(left[..., half:, :], right)
        return jnp.block([[corner, below[..., :half].mT], [below]])

    def gram(self, x: jax.Array) -> jax.Array:
        """The smaller of XXᵀ and XᵀX. It is exact for the rounded X, so it is never indefinite."""
        x = x.mT if _is_tall(x) else x
        if not self.is_split:
            return self.symmetric(x, x.mT)
        whole = dataclasses.replace(self, is_split=False)
        low = x - self.round(x)
        cross = whole.product(low, x.mT)
        return whole.gram(x) + (cross + cross.mT + whole.gram(low))

    def on_short_side(self, square: jax.Array, x: jax.Array) -> jax.Array:
        """square @ X, or the same on the columns of a tall X.

        If X itself were transposed, a GPU's compiler would transpose the momentum and the weights.
        """
        return self.product(x, square.mT) if _is_tall(x) else self.product(square, x)


def scale_short_side(diagonal: jax.Array, x: jax.Array) -> jax.Array:
    """`on_short_side` for a diagonal matrix, which is given as a column."""
    return (diagonal.mT if _is_tall(x) else diagonal) * x


def diagonal_and_rest(square: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The diagonal, as a column, and the matrix without it."""
    on_diagonal = jnp.broadcast_to(jnp.eye(square.shape[-1], dtype=bool), square.shape)
    diagonal = jnp.sum(jnp.where(on_diagonal, square, 0), -1, keepdims=True)
    return diagonal, jnp.where(on_diagonal, 0, square)


def _is_tall(x: jax.Array) -> bool:
    return x.shape[-2] > x.shape[-1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _one_pass(half: Half, left: jax.Array, right: jax.Array) -> jax.Array:
    if half.is_emulated:
        return jnp.matmul(half.round(left), half.round(right), precision=jax.lax.Precision.HIGH)
    shift = FLOAT16_SHIFT if half.dtype == jnp.float16 else 1
    operands = ((shift * half.round(x)).astype(half.dtype) for x in (left, right))
    shifted = jnp.matmul(
        *operands, precision=jax.lax.Precision.DEFAULT, preferred_element_type=jnp.float32
    )
    return shifted / shift**2


@_one_pass.defjvp
def _in_full_precision(
    half: Half, primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # The operands are known to lie in float16's range, and their derivatives are not.
    left, right = map(half.round, primals)
    return _one_pass(half, *primals), full(tangents[0], right) + full(left, tangents[1])
