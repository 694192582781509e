"""Blocks from a user's own rule."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax

from optim_transforms._core import checks
from optim_transforms._core.settings import FINITE, setting
from optim_transforms._core.states import BlockState
from optim_transforms._core.types import PyTree, ScalarOrSchedule, Transformation
from optim_transforms._engine.block import GIVEN, build
from optim_transforms._engine.declaration import Buffer, Declaration
from optim_transforms._engine.rule import keywords
from optim_transforms._routing.find_matrices import finder
from optim_transforms._routing.tables import Routing


def leafwise(
    rule: Callable[..., Any],
    buffers: Mapping[str, Buffer] | None = None,
    settings: Mapping[str, ScalarOrSchedule] | None = None,
    *,
    seed: int | jax.Array = 0,
) -> Transformation:
    """Makes a block from a rule for one array.

    The rule gets a leaf's update, in at least float32. By keyword it also gets those of its
    buffers and settings that it names, and any of these:

    | Name | Value |
    |---|---|
    | `param` | The parameter, in the update's dtype |
    | `step` | The number of steps taken, an int32 scalar that is 0 at first |
    | `key` | A random key, which depends on `seed`, the leaf's path and `step` |
    | `store` | `store(name, value)` writes a buffer now, and returns it as it will be read back |

    With buffers it returns `(output, {name: new value})`, leaving out those that it has stored.
    Without, it returns the output. It is not called for a leaf that does not train.

    Args:
        rule: The function described above.
        buffers: A `Buffer` for each array to keep, by name.
        settings: A finite number, a traced scalar or a schedule for each name.
        seed: An integer or a random key, which picks the `key`.

    Examples:
        Lion:

        >>> def signed(g, mu, b1, b2):
        ...     return jnp.sign(b1 * mu + (1 - b1) * g), {"mu": b2 * mu + (1 - b2) * g}
        >>> block = ot.leafwise(signed, {"mu": ot.Buffer()}, {"b1": 0.9, "b2": 0.75})
        >>> tx = ot.make_optimizer(0.5, block)
        >>> updates, state = tx.update(jnp.array([4.0]), tx.init(jnp.zeros(1)))
        >>> print(updates, optax.tree.get(state, "mu"))
        [-0.5] [1.]
    """
    return _declare(rule, buffers, settings, seed=seed)


def matrixwise(
    rule: Callable[..., Any],
    buffers: Mapping[str, Buffer] | None = None,
    settings: Mapping[str, ScalarOrSchedule] | None = None,
    *,
    matrices: Routing | None = None,
    seed: int | jax.Array = 0,
    layout: str | None = None,
) -> Transformation:
    """Makes a block from a rule for one matrix. Leaves that are not matrices pass through.

    The rule is that of `leafwise`, but its arrays always have the axes (inputs, outputs), however
    the leaf is stored or stacked. Each matrix has its own `key`. `step` is one scalar for all of
    them, so a `lax.cond` on it stays a branch.

    A buffer with no `shape` is stored like its leaf. Otherwise `shape` and `initial` speak of one
    matrix, and the buffer is stored as (the leaf's batch axes.., blocks, *shape). With unequal
    `blocks` it is a tuple, with one such array for each block.

    Args:
        rule: As for `leafwise`.
        buffers: As for `leafwise`.
        settings: As for `leafwise`.
        matrices: A table from `trace_matrices`, or overrides for `find_matrices`. Inside `route`,
            pass what it found.
        seed: An integer or a random key, which picks the `key`.
        layout: As for `find_matrices`.

    Examples:
        Scale the weights of each output neuron to a sum of 1:

        >>> tx = ot.matrixwise(lambda u: u / jnp.sum(u, 0, keepdims=True))
        >>> grads = jnp.array([[1.0, 2.0], [3.0, 2.0]])
        >>> print(tx.update(grads, tx.init(grads))[0])
        [[0.25 0.5 ]
         [0.75 0.5 ]]
    """
    routing = finder(matrices, layout)
    return _declare(rule, buffers, settings, seed=seed, per_matrix=True, routing=routing)


def _declare(rule: Any, buffers: PyTree, settings: Any, **more: Any) -> Transformation:
    checks.function("rule", rule, "of the update")
    more["seed"] = checks.seed(more["seed"])
    buffers = _named("buffers", buffers)
    settings = _named("settings", settings)
    for name, buffer in buffers.items():
        if not isinstance(buffer, Buffer):
            raise ValueError(
                f"buffers[{name!r}] must be a Buffer, such as Buffer(), got {buffer!r}"
            )
        if name in settings:
            raise ValueError(f"{name!r} names both a buffer and a setting. Rename one.")
    title = f"The rule {getattr(rule, '__name__', 'of the block')}"
    _check_signature(title, rule, [*buffers, *settings])
    named = keywords(rule)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in named.values())
    unread = settings.keys() - named.keys()
    if unread and not takes_any:
        raise ValueError(
            f"{title} takes no {min(unread)!r}. Add it there, or remove it from settings."
        )
    checked = {name: setting(name, value, FINITE) for name, value in settings.items()}
    return build(
        Declaration(rule, BlockState, buffers, checked, user_defined=True, title=title, **more)
    )


def _named(argument: str, table: Any) -> dict[str, Any]:
    if table is None:
        return {}
    if not isinstance(table, Mapping) or not all(isinstance(name, str) for name in table):
        raise ValueError(f"{argument} must be a dict with names for keys, got {table!r}")
    reserved = table.keys() & {*GIVEN, "count"}
    if reserved:
        raise ValueError(f"The name {min(reserved)!r} in {argument} is reserved. Choose another.")
    return dict(table)


def _check_signature(title: str, rule: Callable[..., Any], own: list[str]) -> None:
    first = next(iter(inspect.signature(rule).parameters.values()), None)
    if first is None or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD) or first.name in own:
        raise ValueError(f"{title} must take the update as its first argument.")
    for name, parameter in keywords(rule).items():
        is_gathering = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.default is parameter.empty and not is_gathering and name not in (*own, *GIVEN):
            raise ValueError(
                f"{title} takes {name!r}, which is none of {', '.join([*own, *GIVEN])}. Add it "
                "to buffers or to settings."
            )
