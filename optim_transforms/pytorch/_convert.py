"""Runs the user's conversion of weights on buffers, which frozen parameters do not have."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_transforms._core import dtypes, paths
from optim_transforms._core.types import PyTree

Convert = Callable[[dict[str, np.ndarray]], PyTree]

# Even bfloat16 holds every digit exactly, should the conversion cast to it.
_BASE = 128


class _Absent(np.ndarray):
    """A NaN that stands for an array of unknown shape: any rearrangement of it gives itself."""

    def _itself(self, *args: Any, **kwargs: Any) -> Any:
        return self

    transpose = reshape = swapaxes = squeeze = __getitem__ = _itself

    def __iter__(self) -> Any:
        raise TypeError("a parameter with no state has no shape to iterate over")

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in (np.split, np.array_split) and len(args) > 1:
            return [self] * (args[1] if isinstance(args[1], int) else len(args[1]) + 1)
        return self


_ABSENT = np.array(np.nan, np.float32).view(_Absent)


# JAX would take a subclass of dict for a leaf.
@jax.tree_util.register_pytree_with_keys_class
class _Arrays(dict[str, np.ndarray]):
    def __missing__(self, name: str) -> np.ndarray:
        return _ABSENT

    def tree_flatten_with_keys(self) -> tuple[list[Any], tuple[str, ...]]:
        return [(jax.tree_util.DictKey(name), array) for name, array in self.items()], tuple(self)

    @classmethod
    def tree_unflatten(cls, names: Sequence[str], arrays: Sequence[Any]) -> "_Arrays":
        return cls(zip(names, arrays, strict=True))


def run(convert: Convert, arrays: Mapping[str, np.ndarray], names: Sequence[str]) -> dict[str, Any]:
    """The converted leaves, by path. Those of `names` that are not in `arrays` give nonsense."""
    try:
        return paths.named_leaves(convert(_Arrays(dict.fromkeys(names, _ABSENT) | dict(arrays))))
    except Exception as error:
        raise ValueError(
            f"convert failed on the optimizer's buffers: {error!r}. Check names against the "
            "optimizer's order of parameters. A frozen parameter has no buffer, so convert should "
            "rearrange it with NumPy only, and not need its shape."
        ) from error


def run_backwards(
    convert: Callable[[PyTree], Mapping[str, Any]],
    params: PyTree,
    arrays: Mapping[str, np.ndarray],
    names: Collection[str],
) -> dict[str, Any]:
    """The PyTorch arrays called `names`. Floating leaves that are not in `arrays` give NaN."""
    absent = {
        name: np.full(np.shape(param), np.nan, "float32")
        for name, param in paths.floating_leaves(params).items()
        if name not in arrays
    }
    converted = convert(paths.replace_leaves(params, absent | dict(arrays)))
    missing = [n for n in names if not isinstance(converted, Mapping) or n not in converted]
    if missing:
        raise ValueError(
            f"convert gives no array for {missing[0]!r}. It must return a dict with each of names."
        )
    return {name: to_numpy(converted[name]) for name in names}


def to_numpy(value: Any) -> np.ndarray:
    """A copy of an array or a tensor, since `convert` may work in place."""
    if hasattr(value, "placements") or hasattr(value, "local_shards"):
        raise ValueError(
            f"The state holds a {type(value).__name__}, which is only one device's part. Get "
            "the state dict with options=StateDictOptions(full_state_dict=True)."
        )
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        # NumPy cannot take a bfloat16 tensor.
        value = (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()
    return np.array(value, order="C")


def origins(
    convert: Callable[[dict[str, np.ndarray]], Mapping[str, Any]],
    shapes: Mapping[str, tuple[int, ...]],
) -> dict[str, list[str]]:
    """The inputs behind each output of `convert`, found by converting arrays of their numbers.

    An output that takes anything from outside `shapes` is left out.
    """
    order = list(shapes)
    places = [1]
    while places[-1] * _BASE < len(order):
        places.append(places[-1] * _BASE)

    def probe(place: int) -> Mapping[str, Any]:
        """Converts arrays that hold one digit of their number, plus 1."""
        digits = {name: index // place % _BASE + 1 for index, name in enumerate(order)}
        return convert({name: np.full(shapes[name], digits[name], "float32") for name in order})

    probes = list(map(probe, places))
    found = {}
    for path in probes[0]:
        digits = [np.real(np.asarray(each[path])).astype(np.float32) - 1 for each in probes]
        numbers = np.unique(sum(place * d for place, d in zip(places, digits, strict=True)))
        numbers = numbers[numbers != -sum(places)]  # where `convert` has padded with zeros
        if np.isnan(numbers).any() or not numbers.size:
            continue
        if not np.isin(numbers, np.arange(len(order))).all():
            raise ValueError(
                f"convert changes the values of {paths.label(path)}, which would corrupt its "
                "buffers. It may only rename, transpose, reshape, split, join and pad with zeros."
            )
        _check_range(path, probes[0][path])
        found[path] = [order[int(number)] for number in numbers]
    return found


def _check_range(name: str, array: Any) -> None:
    if dtypes.is_floating(array) and jnp.finfo(array.dtype).maxexp < jnp.finfo("float32").maxexp:
        raise ValueError(
            f"convert casts {name!r} to {array.dtype}, which would turn its small buffers into "
            "zeros. Pass a function that leaves the dtypes alone."
        )
