"""What a block says about itself. The engine runs it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax

from optim_transforms._core import checks
from optim_transforms._core.settings import FINITE, NON_NEGATIVE, Setting, number
from optim_transforms._core.states import StepState
from optim_transforms._core.types import DType, Mask, Scalar
from optim_transforms._routing.tables import Finder

Shape = tuple[int, ...]
Store = Callable[[str, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    """Describes an array that a block keeps for each parameter, for `leafwise` and `matrixwise`.

    Args:
        initial: The first value: a number, or a function from the buffer's shape to an array.
        squares: Whether the buffer is real, never negative, and will be divided by. The rule of
            such a block sees gradients clipped to ±2⁶⁰ in float32, so that they can be squared.
        shape: A function from the shape of the array that the rule gets to the buffer's shape. It
            may return `()`, or `None` if that leaf has no such buffer. By default they are equal.
        dtype: int8 or bfloat16, which are rounded stochastically, or float32 or float64. By default
            it is the parameter's, and at least float32. The rule always gets at least float32.

    Examples:
        One mean square for each row:

        >>> rows = ot.Buffer(squares=True, shape=lambda shape: (*shape[:-1], 1))
        >>> def rule(g, nu):
        ...     return g, {"nu": jnp.mean(g**2, -1, keepdims=True)}
        >>> ot.leafwise(rule, {"nu": rows}).init(jnp.ones((5, 3))).buffers["nu"].shape
        (5, 1)
    """

    initial: Any = 0.0
    _: dataclasses.KW_ONLY
    squares: bool = False
    shape: Callable[..., Shape | None] | None = None
    dtype: DType | None = None

    def __post_init__(self) -> None:
        checks.flags(squares=self.squares)
        if not callable(self.initial):
            domain = NON_NEGATIVE if self.squares else FINITE
            object.__setattr__(self, "initial", number("initial", self.initial, domain))
        if self.shape is not None:
            checks.function("shape", self.shape, "from the array's shape to the buffer's")
        checks.buffer_dtype("dtype", self.dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Declaration:
    """A block.

    Attributes:
        rule: Takes the update and, by keyword, those of these that it names: the buffers, the
            settings' values, the results of `advance`, `param`, `step`, `key` and `store`. With
            a `routing` it may also name `matrix`, the leaf's axes. If it stores every buffer, it
            may return the output alone.
        state_class: A named tuple with the fields `step` and one for each buffer and scalar.
        buffers: The arrays to keep for each leaf. One's `initial` may be a `Setting`. Under a
            `routing` of whole leaves, its `shape` also gets the leaf's `Matrix`.
        settings: The hyperparameters.
        scalars: The names of the numbers in the state that all leaves share. Each starts at 0.
        advance: Runs once a step, on the `Time` and the old scalars by keyword. It returns a dict
            of the new scalars, and of any other values that the rule may name.
        statistics: The buffers that are misread if they start afresh in mid-run, besides squares.
        per_matrix: Whether the rule gets one matrix, as (inputs, outputs), and not a whole leaf.
        routing: Finds the matrices in a tree. Other leaves pass through.
        scaling: If the block scales orthogonalized matrices: the spectral norm that it gives one,
            from its numbers of inputs and outputs.
        mask: Picks the leaves to work on, as for `add_decayed_weights`. Others pass through.
        writes_first: Whether the output must be computed from the buffers as they lie in memory.
            That saves a copy where computing them is dear.
        decays: Whether the block is a weight decay, for `explain`.
        seed: Picks the `key`.
        user_defined: Whether a user wrote the rule, which then gets the engine's extra guards.
        title: How an error refers to the block.
    """

    rule: Callable[..., Any]
    state_class: Any = StepState
    buffers: Mapping[str, Buffer] = dataclasses.field(default_factory=dict)
    settings: Mapping[str, Setting] = dataclasses.field(default_factory=dict)
    _: dataclasses.KW_ONLY
    scalars: tuple[str, ...] = ()
    advance: Callable[..., dict[str, Scalar]] = lambda time: {}
    statistics: tuple[str, ...] = ()
    per_matrix: bool = False
    routing: Finder | None = None
    scaling: Callable[[int, int], Scalar] | None = None
    mask: Mask = None
    writes_first: bool = False
    decays: bool = False
    seed: int | jax.Array = 0
    user_defined: bool = False
    title: str = "The block"
