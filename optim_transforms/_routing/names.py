"""What the words in a parameter's path say about it."""

import itertools
import re
from collections.abc import Iterable, Sequence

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
    return next((found for part in reversed(parts) if (found := _words(part))), [])


def _owner(parts: Parts) -> list[str]:
    leaf = _leaf(parts)
    return _leaf(parts[:-1]) if len(leaf) == 1 and leaf[0] in _PLAIN else leaf
