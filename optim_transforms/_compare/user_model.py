"""Splits a user's model into the arrays that train and the rest, and loads its batches."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_transforms._core import dtypes, paths
from optim_transforms._core.types import PyTree
from optim_transforms._engine import sharding


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Constants:
    """The leaves that do not train: arrays such as integers, and the functions of a module."""

    arrays: dict[str, Any]
    objects: tuple[tuple[str, Any], ...] = dataclasses.field(metadata={"static": True})

    def joined(self, trained: PyTree) -> PyTree:
        """The whole model."""
        return paths.replace_leaves(trained, self.arrays | dict(self.objects))


def split(params: PyTree) -> tuple[PyTree, Constants]:
    """`params` with `None` for each leaf that does not train, and those leaves."""

    def as_array(path: Any, leaf: Any) -> Any:
        # A Python float in a module's attribute is a constant, such as a dropout's rate.
        is_attribute = bool(path) and isinstance(path[-1], jax.tree_util.GetAttrKey)
        if isinstance(leaf, float) and is_attribute:
            return leaf
        is_value = dtypes.is_floating(leaf) or isinstance(leaf, np.ndarray | np.generic)
        return dtypes.as_array(leaf, dtypes.dtype_of(leaf)) if is_value else leaf

    params = jax.tree.map_with_path(as_array, params)
    named = paths.named_leaves(params := sharding.place(params, params))
    trainable = paths.named_leaves(paths.without_statistics(params))
    objects = {name: x for name, x in named.items() if not isinstance(x, jax.Array)}
    fixed = [n for n, x in named.items() if n not in trainable or not dtypes.is_floating(x)]
    arrays = {name: named[name] for name in fixed if name not in objects}
    if len(objects) + len(arrays) == len(named):
        raise ValueError(f"init(key) must return floating-point arrays, got {params!r}")
    trained = paths.replace_leaves(params, dict.fromkeys(arrays | objects))
    return trained, Constants(arrays, tuple(objects.items()))


def checked_loss(loss: Callable[..., Any], model: PyTree, batch: Any) -> jax.Array:
    """`loss(model, batch)`, which must be a scalar and leave the model as it was."""
    before, value = paths.named_leaves(model), loss(model, batch)
    if changed := [n for n, x in paths.named_leaves(model).items() if x is not before.get(n)]:
        raise ValueError(
            f"loss(params, batch) changes {paths.some(changed)}, but mutable state is not "
            "supported. Pass dropout a key from the batch, and put a batch norm in eval mode."
        )
    if not dtypes.is_floating(value) or jnp.ndim(value):
        raise ValueError(f"loss(params, batch) must return one scalar, got {value!r}")
    return jnp.asarray(value)


def loaded(batch: Any) -> Any:
    """`batch` on a device. It is copied, since a loader may fill one buffer again and again."""

    def load(path: Any, leaf: Any) -> jax.Array:
        try:
            return leaf if isinstance(leaf, jax.Array) else jax.device_put(np.asarray(leaf).copy())
        except TypeError as error:
            where = f"batch{jax.tree_util.keystr(path)}"
            raise ValueError(
                f"{where} must be a numeric array that NumPy can read: {error}"
            ) from None

    return jax.tree.map_with_path(load, batch)
