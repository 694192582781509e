"""What the words in a parameter's path, and the leaves around it, say about it."""

import collections
import functools
import itertools
import re
from collections.abc import Iterable, Sequence

from optim_transforms._core.matrix import Matrix

Parts = tuple[str, ...]

_VECTOR = {"bias", "biases", "scale", "offset", "gain", "gamma", "beta"}
_NORM = {"norm", "ln", "bn", "gn", "layernorm", "rmsnorm", "batchnorm", "groupnorm"}
_EMBEDDING = {"embedding", "embeddings", "embed", "embeds", "embedder", "emb", "wte", "wpe"}
_POSITION = {"pos", "position", "positions", "positional", "posemb", "posembed"}
_TOKEN = {"cls", "token", "tokens"}
_HEAD = {"logits", "classifier", "unembed", "unembedding", "readout", "lmhead"}
_ATTENTION = {"attention", "attn", "sa"}
_PROJECTION = {"query", "key", "value"}
_DENSE = {"dense", "linear", "proj", "mlp", "fc"}
_STACK = {"scan", "scanned", "vmap", "stack", "stacked", "layers", "blocks"}
# Leaf names that leave it to their module to say what they are.
_PLAIN = {"weight", "weights", "w", "g", "table"}


def split(name: str) -> Parts:
    """The parts of a path, which may also be a dotted checkpoint name."""
    return tuple(re.split(r"[/.]", name))


def common_length(sequences: Iterable[Sequence[object]]) -> int:
    """How many leading items all of `sequences` share."""
    columns = zip(*sequences, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda column: len(set(column)) == 1, columns))


def _words(part: str) -> list[str]:
    """The words of "MultiHeadAttention_0" or "lm_head", in lower case."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", part)]


def is_bias_or_gain(parts: Parts) -> bool:
    """Whether this is a bias or a norm's gain, whatever its rank."""
    owner = _owner(parts)
    if re.fullmatch(r"b_?\d*", parts[-1]) or _VECTOR.intersection(owner[-1:]):
        return True
    return bool(_NORM.intersection(owner)) and not _DENSE.intersection(owner)


def is_table(parts: Parts, rank: int) -> bool:
    """Whether this is an embedding, a table of positions or a learned token."""
    owner = _owner(parts)
    is_patch_convolution = parts[-1] == "w" and rank > 3
    if is_patch_convolution or _DENSE.intersection(owner):
        return False
    return bool((_EMBEDDING | _POSITION).intersection(owner) or _TOKEN.intersection(owner[-1:]))


def is_head(parts: Parts, shared: int) -> bool:
    """Whether this lies in an output head.

    The first `shared` parts are on every path. They name the model, as in "classifier/linear_0/w".
    """
    own = [_words(part) for part in parts[min(shared, max(len(parts) - 2, 0)) :]]
    for index, part in enumerate(own):
        named_head = "head" in part and (part[0] == "head" or part[-1] == "head")
        in_attention = (
            part == ["multi", "head"]
            or any(_ATTENTION.intersection(other) for other in own[max(index - 1, 0) :])
            or any(_PROJECTION.intersection(other) for other in own[index + 1 :])
        )
        if _HEAD.intersection(part) or (named_head and not in_attention):
            return True
    return False


def is_weight(parts: Parts) -> bool:
    """Whether the leaf's own name is one that layers give their weights."""
    return not {"weight", "kernel", "proj", "w"}.isdisjoint(_leaf(parts))


def is_in_layer(parts: Parts) -> bool:
    """Whether this is the weight of a module, as a framework names it."""
    return len(parts) > 1 and parts[-1] in ("kernel", "w", "weight")


def may_be_no_layer(parts: Parts) -> bool:
    """Whether a leaf of PyTorch's is no `weight`, or is that of a shared table or of many heads."""
    module = _leaf(parts[:-1])
    return not is_weight(parts) or module == ["shared"] or module[-1:] == ["heads"]


def is_convolution(parts: Parts) -> bool:
    """Whether the leaf's module calls itself a convolution."""
    module = _words(parts[-2]) if len(parts) > 1 else []
    return any(word.endswith(("conv", "convolution")) for word in module)


def is_transposed(parts: Parts) -> bool:
    """Whether the leaf's module calls itself a transposed convolution."""
    return is_convolution(parts) and "transpose" in _words(parts[-2])


def is_dense(parts: Parts) -> bool:
    """Whether the leaf's module has a framework's automatic name for a dense layer."""
    module = _words(parts[-2]) if len(parts) > 1 else []
    return module[-1:] in (["dense"], ["linear"])


def is_projection(parts: Parts) -> bool:
    """Whether the leaf's module has any name for a dense layer, or lies among experts."""
    return bool(_DENSE.intersection(_owner(parts))) or is_expert(parts)


def is_expert(parts: Parts) -> bool:
    """Whether the path speaks of a mixture of experts."""
    return any({"expert", "experts", "moe"}.intersection(_words(part)) for part in parts)


def is_einsum(parts: Parts) -> bool:
    """Whether the leaf's module calls itself an einsum, whose axes no shape can tell."""
    return len(parts) > 1 and "einsum" in _words(parts[-2])


def is_stack(part: str) -> bool:
    """Whether a module's name suggests many layers in one: "blocks", but not "blocks_3"."""
    found = _words(part)
    numbered = part[-1:].isdigit() and not {"scan", "vmap"}.intersection(found)
    return bool(_STACK.intersection(found)) and not numbered


def _leaf(parts: Parts) -> list[str]:
    """The words of the last part that has any."""
    for part in reversed(parts):
        words = _words(part)
        if words:
            return words
    return []


def _owner(parts: Parts) -> list[str]:
    leaf = _leaf(parts)
    return _leaf(parts[:-1]) if len(leaf) == 1 and leaf[0] in _PLAIN else leaf


Shape = tuple[int, ...]

_FLAX_ATTENTION = ("query", "key", "value", "out")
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
        if parts[-1] == "w" and is_convolution(parts):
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
        outputs = rank - 2 if is_transposed(parts) else rank - 1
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
        shape = self._shapes[parts]
        stacked = len(bias) - 1
        rank = len(shape)
        split = len(shape) - len(bias)
        fits_stack = split > 0 and bias == (*shape[:stacked], shape[-1])
        fits_general = split > 0 and stacked > 0 and bias == shape[split:]
        if fits_stack and fits_general:
            outer = [parts[:depth] for depth in range(len(parts) - 1)]
            wider = any(len(self._scopes[s]) > 2 and self._stack_depth(s) for s in outer)
            named = is_dense(parts) or any(map(is_stack, parts))
            return _after_stack(stacked, rank) if wider or named else None
        if fits_general:
            return Matrix(tuple(range(split)), tuple(range(split, rank)))
        return _after_stack(stacked, rank) if fits_stack else None

    def in_attention(self, parts: Parts) -> bool:
        """Whether this is one of the four kernels of Flax's attention, with an axis of heads."""
        if len(parts) < 2 or parts[-2] not in _FLAX_ATTENTION:
            return False
        four = [self._shapes.get((*parts[:-2], name, "kernel"), ()) for name in _FLAX_ATTENTION]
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
        if is_dense(parts):
            return len(shape) - 2
        stacked = max(self._stack_depth(parts[:depth]) for depth in range(len(parts)))
        rest = shape[stacked:]
        is_window = len(rest) == 4 and max(rest[:2]) <= WIDEST_WINDOW
        is_window = is_window and (rest[0] == rest[1] or 1 in rest[:2])
        return stacked if len(rest) == 2 or is_window or is_convolution(parts) else None

    def _common_stack(self, scope: Parts) -> int:
        """How many leading axes all leaves under `scope` share as a stack."""
        members = self._scopes[scope]
        shapes = [self._shapes[parts] for parts in members]
        common = common_length(shapes)
        gains = [len(self._shapes[parts]) - 1 for parts in members if is_bias_or_gain(parts)]
        if gains:
            return max(min(common, *gains), 0)
        # With no bias or gain to count axes by, there is only the name. The kernels of a list of
        # convolutions also share their leading axes, but their paths hold an index.
        listed = any(parts[len(scope)].isdigit() for parts in members)
        named = bool(scope) and is_stack(scope[-1]) and not listed
        windows = any(len(shape) == 4 and shape[0] == shape[1] for shape in shapes)
        return int(named and common > 0 and min(map(len, shapes)) > 2 and not windows)


def _after_stack(stacked: int, rank: int) -> Matrix:
    return Matrix(inputs=tuple(range(stacked, rank - 1)), outputs=(rank - 1,))
