"""Named tuples that carry facts through Optax, which keeps nothing of a node but its class."""

from typing import Any


class _Lookalike(type):
    """A class that equals its original, so that `jax.tree.map` takes the two together."""

    original: type

    def __eq__(cls, other: object) -> bool:
        return cls.original is getattr(other, "original", other)

    def __hash__(cls) -> int:
        return hash(cls.original)


def lookalike(kind: type, **facts: Any) -> type:
    """A subclass of the named tuple `kind` that has `facts` as attributes, and passes for it."""
    original = kind.original if isinstance(kind, _Lookalike) else kind
    return _Lookalike(original.__name__, (original,), {"original": original, **facts})
