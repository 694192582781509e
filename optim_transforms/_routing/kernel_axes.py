"""The axes of a Flax `kernel` or a Haiku `w` of rank 3 or more, from the leaves around it."""

import collections
import functools

from optim_transforms._core.matrix import Matrix
from optim_transforms._routing import names
from optim_transforms._routing.names import Parts

Shape = tuple[int, ...]

_ATTENTION = ("query", "key", "value", "out")
WIDEST_WINDOW = 32  # a vision transformer's largest usual patch


class Kernels:
    """Reads kernels in a tree with the given shapes."""

    def __init__(self, shapes: dict[Parts, Shape]) -> None:
        self._shapes = shapes
        self._scopes: dict[Parts, list[Parts]] = collections.defaultdict(list)
        # Every kernel asks about the scopes above it, and each answer reads the whole scope.
        self._stack_depth = functools.cache(self._common_stack)
        for parts in shapes:
            for depth in range(len(parts)):
                self._scopes[parts[:depth]].append(parts)

    def layout(self, parts: Parts) -> Matrix | None:
        """The kernel's axes, or `None` if nothing settles them."""
        rank = len(self._shapes[parts])
        if self.in_attention(parts):
            split = rank - 1 if parts[-2] == "out" else rank - 2
            return Matrix(tuple(range(rank - 3, split)), tuple(range(split, rank)))
        bias = self.bias(parts)
        if parts[-1] == "w" and names.is_convolution(parts):
            return self._haiku_convolution(parts, bias)
        if bias:
            return self._by_bias(parts, bias)
        stacked = self._stacked_axes(parts)
        return None if stacked is None else _after_stack(stacked, rank)

    def bias(self, parts: Parts) -> Shape | None:
        """The shape of the kernel's bias."""
        return self._shapes.get((*parts[:-1], "bias" if parts[-1] == "kernel" else "b"))

    def _haiku_convolution(self, parts: Parts, bias: Shape | None) -> Matrix | None:
        """(window.., in, out), or (window.., out, in) if it is transposed."""
        shape = self._shapes[parts]
        rank = len(shape)
        outputs = rank - 2 if names.is_transposed(parts) else rank - 1
        if not bias:
            stacked = self._stacked_axes(parts)
        else:
            # With the channels first, a 1 follows them in the bias for each axis of the window.
            fits = (
                depth
                for depth in range(rank - 1)
                for ones in (0, rank - depth - 2)
                if bias == (*shape[:depth], shape[outputs], *[1] * ones)
            )
            stacked = next(fits, None)
        if stacked is None:
            return None
        return Matrix(tuple(a for a in range(stacked, rank) if a != outputs), (outputs,))

    def _by_bias(self, parts: Parts, bias: Shape) -> Matrix | None:
        """A bias has the stack's axes and then the outputs', which may be several."""
        shape, stacked = self._shapes[parts], len(bias) - 1
        rank, split = len(shape), len(shape) - len(bias)
        is_stack = split > 0 and bias == (*shape[:stacked], shape[-1])
        is_general = split > 0 and stacked > 0 and bias == shape[split:]
        if is_stack and is_general:
            outer = [parts[:depth] for depth in range(len(parts) - 1)]
            wider = any(len(self._scopes[s]) > 2 and self._stack_depth(s) for s in outer)
            named = names.is_dense(parts) or any(map(names.is_stack, parts))
            return _after_stack(stacked, rank) if wider or named else None
        if is_general:
            return Matrix(tuple(range(split)), tuple(range(split, rank)))
        return _after_stack(stacked, rank) if is_stack else None

    def in_attention(self, parts: Parts) -> bool:
        """Whether this is one of the four kernels of Flax's attention, with an axis of heads."""
        if len(parts) < 2 or parts[-2] not in _ATTENTION:
            return False
        four = [self._shapes.get((*parts[:-2], name, "kernel"), ()) for name in _ATTENTION]
        if min(map(len, four)) < 3:
            return False
        query, _, value, out = four
        # Four dense layers with these names, stacked, have the same ranks.
        out_bias = self._shapes.get((*parts[:-2], "out", "bias"))
        has_heads = out[-3:-1] == (query[-2], value[-1])
        return has_heads and (out_bias is None or len(out_bias) == len(out) - 2)

    def _stacked_axes(self, parts: Parts) -> int | None:
        """How many leading axes of a kernel with no bias are a stack."""
        shape = self._shapes[parts]
        if names.is_dense(parts):
            return len(shape) - 2
        stacked = max(self._stack_depth(parts[:depth]) for depth in range(len(parts)))
        rest = shape[stacked:]
        is_window = len(rest) == 4 and max(rest[:2]) <= WIDEST_WINDOW
        is_window = is_window and (rest[0] == rest[1] or 1 in rest[:2])
        return stacked if len(rest) == 2 or is_window or names.is_convolution(parts) else None

    def _common_stack(self, scope: Parts) -> int:
        """How many leading axes all leaves under `scope` share as a stack."""
        members = self._scopes[scope]
        shapes = [self._shapes[parts] for parts in members]
        common = names.common_length(shapes)
        gains = [len(self._shapes[parts]) - 1 for parts in members if names.is_bias_or_gain(parts)]
        if gains:
            return max(min(common, *gains), 0)
        # With no bias or gain to count axes by, there is only the name. The kernels of a list of
        # convolutions also share their leading axes, but their paths hold an index.
        listed = any(parts[len(scope)].isdigit() for parts in members)
        named = bool(scope) and names.is_stack(scope[-1]) and not listed
        windows = any(len(shape) == 4 and shape[0] == shape[1] for shape in shapes)
        return int(named and common > 0 and min(map(len, shapes)) > 2 and not windows)


def _after_stack(stacked: int, rank: int) -> Matrix:
    return Matrix(inputs=tuple(range(stacked, rank - 1)), outputs=(rank - 1,))
