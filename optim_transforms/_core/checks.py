"""Checks of the arguments that fix a transformation's structure."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_transforms._core.types import AnyTransformation


def static_args_hint(name: str) -> str:
    """The remedy for a structural argument that `optax.inject_hyperparams` has evaluated."""
    return f"Under optax.inject_hyperparams, pass static_args=({name!r},)."


def static(name: str, value: object, expected: str) -> None:
    """Refuses an array in place of a structural argument."""
    if isinstance(value, jax.Array):
        raise ValueError(f"{name} must be {expected}, got an array. {static_args_hint(name)}")


def choice(name: str, value: object, choices: Collection[str | None]) -> None:
    """Refuses anything but one of `choices`."""
    expected = "one of " + ", ".join(map(repr, choices))
    static(name, value, expected)
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be {expected}, got {value!r}")


def flags(**values: Any) -> None:
    """Refuses switches that are not booleans, such as the string "False" or a misplaced number."""
    for name, value in values.items():
        static(name, value, "True or False")
        if not isinstance(value, int | np.bool_) or value not in (0, 1):
            raise ValueError(f"{name} must be True or False, got {value!r}")


def integer(name: str, value: Any, *, least: int, traceable: bool = False) -> None:
    """Refuses anything but an integer from `least` up, which if `traceable` may be an array."""
    expected = f"an integer of at least {least}"
    if not traceable:
        static(name, value, expected)
    whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if isinstance(value, jax.Array):
        whole = value.ndim == 0 and jnp.issubdtype(value.dtype, jnp.integer)
    if not whole or (not isinstance(value, jax.core.Tracer) and int(value) < least):
        raise ValueError(f"{name} must be {expected}, got {value!r}")


def step(name: str, value: Any, *, least: int, traceable: bool = False) -> None:
    """`integer`, for a number that is compared with a step counter."""
    integer(name, value, least=least, traceable=traceable)
    if not isinstance(value, jax.core.Tracer) and int(value) > np.iinfo(np.int32).max:
        raise ValueError(f"{name} must be below 2**31, where the step counters stop, got {value}")


def seed(value: Any) -> Any:
    """Checks a seed. A random key of either style becomes a typed one."""
    if isinstance(value, jax.Array) and value.dtype == jnp.uint32 and value.shape == (2,):
        value = jax.random.wrap_key_data(value)
    if not is_key(value) or value.ndim:
        integer("seed", value, least=0, traceable=True)
    return value


def is_key(value: object) -> bool:
    """Whether `value` is an array of typed random keys."""
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def function(name: str, value: object, signature: str) -> None:
    """Refuses what cannot be called."""
    if not callable(value):
        raise ValueError(
            f"{name} must be a function {signature}, got {value!r}. {static_args_hint(name)}"
        )


def transformation(name: str, value: AnyTransformation) -> None:
    """Refuses what has no `init` and `update`, such as an optimizer's uncalled constructor."""
    if not (hasattr(value, "init") and hasattr(value, "update")):
        raise ValueError(
            f"{name} must be a GradientTransformation, such as adam(1e-3), got {value!r}"
        )


def buffer_dtype(name: str, value: Any, *, takes_int8: bool = True) -> np.dtype | None:
    """The dtype that `value` names, if a buffer may have it."""
    if value is None:
        return None
    narrow = "int8, bfloat16" if takes_int8 else "bfloat16"
    expected = f"None, {narrow}, float32 or float64"
    dtype = _dtype(name, value, expected)
    if dtype == jnp.float16:
        raise ValueError(f"{name} cannot be float16, whose range is too narrow. Use bfloat16.")
    floating = ("bfloat16", "float32", "float64", "complex64", "complex128")
    if dtype.name not in floating and not (takes_int8 and dtype == jnp.int8):
        raise ValueError(f"{name} must be {expected}, got {dtype.name}")
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def matmul_dtype(value: Any) -> np.dtype | None:
    """The dtype that `value` names, if Muon's products may have it."""
    if value is None:
        return None
    expected = "None, float32, float16 or bfloat16"
    dtype = _dtype("matmul_dtype", value, expected)
    if dtype.name not in ("float32", "float16", "bfloat16"):
        raise ValueError(f"matmul_dtype must be {expected}, got {dtype.name}")
    return dtype


def _dtype(name: str, value: Any, expected: str) -> np.dtype:
    static(name, value, expected)
    try:
        return jnp.dtype(value)
    except TypeError:
        raise ValueError(f"{name} must be {expected}, got {value!r}") from None


def nesterov(value: object, *, has_momentum: bool) -> None:
    """Refuses Nesterov's look-ahead where there is no momentum to look along."""
    flags(nesterov=value)
    if value and not has_momentum:
        raise ValueError("nesterov=True needs momentum: pass one, such as momentum=0.9.")


def state(value: object, expected: type) -> None:
    """Refuses the state of another transformation."""
    if not isinstance(value, expected):
        raise ValueError(
            f"The state holds a {type(value).__name__} where init puts a {expected.__name__}. To "
            "continue from another optimizer's state, use transfer_state. To restore a "
            "checkpoint, give the loader tx.init(params) as its target."
        )
