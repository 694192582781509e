"""What a block says about itself. The engine runs it, and the tools read it."""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from optim_transforms._core import checks
from optim_transforms._core.settings import FINITE, NON_NEGATIVE, Setting, number
from optim_transforms._core.states import StepState
from optim_transforms._core.types import DType, PyTree, Scalar
from optim_transforms._routing.find_matrices import Routing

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


class SharedScalar(NamedTuple):
    """A scalar in the state that all leaves share. It starts at 0.

    Attributes:
        advance: `advance(old value, time)` gives its value after that step.
        is_cumulative: Whether `advance` reads the old value.
        reads: The scalars before it whose new values `advance` also takes.
    """

    advance: Callable[..., Scalar]
    is_cumulative: bool = False
    reads: tuple[str, ...] = ()


class Unit(enum.Enum):
    """What a rule is given to work on."""

    LEAF = "a leaf, as it is stored"
    MATRIX = "one matrix, as (inputs, outputs)"
    STACK = "a device's share of all matrices of one shape, as (matrices, inputs, outputs)"


@dataclasses.dataclass(frozen=True, eq=False)
class Declaration:
    """A block.

    Attributes:
        rule: Takes the update and, by keyword, those of these that it names: the buffers, the
            settings' and the derived values, `param`, `step`, `key` and `store`. With a
            `routing` it may also name `matrix`, the leaf's axes. A rule for stacks gets only the
            settings' values, and must be hashable. If it stores every buffer, it may return the
            output alone.
        state_class: A named tuple with the fields `step` and one for each buffer and scalar.
        buffers: The arrays to keep for each leaf. One's `initial` may be a `Setting`. Under a
            `routing` of whole leaves, its `shape` also gets the leaf's `Matrix`.
        settings: The hyperparameters.
        scalars: The shared scalars. The rule may name an old value as `previous_` and its name.
        derive: Turns their new values, once a step, into the values that the rule may name.
        statistics: The buffers that are misread if they start afresh in mid-run, besides squares.
        unit: What the rule works on.
        routing: Finds the matrices in a tree. Other leaves pass through.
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
    scalars: Mapping[str, SharedScalar] = dataclasses.field(default_factory=dict)
    derive: Callable[..., dict[str, Scalar]] = dict
    statistics: tuple[str, ...] = ()
    unit: Unit = Unit.LEAF
    routing: Callable[[PyTree], Routing] | None = None
    mask: Any = None
    writes_first: bool = False
    decays: bool = False
    seed: Any = 0
    user_defined: bool = False
    title: str = "The block"
