"""Calls a block's rule on one leaf: its arguments, `store`, and the checks of what it returns."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_transforms import _xla
from optim_transforms._core import checks, dtypes, settings
from optim_transforms._core.matrix import Matrix
from optim_transforms._core.types import DType, PyTree, Scalar
from optim_transforms._engine import int8_storage, sharding, storage
from optim_transforms._engine.declaration import Declaration
from optim_transforms._numerics import elementwise, int8_codec
from optim_transforms._routing import axes

Arrays = dict[str, Any]

_STORE_ONCE = "Call store once, outside any cond or loop, and leave that buffer out of the dict"


class Fault(ValueError):
    """A rule broke its contract. The caller knows the leaf, and puts it in the message."""


class Inputs(NamedTuple):
    """One leaf's share of a step. `seeds` seeds the rounding of each buffer, and the `key`.

    `already_stored` has what `store` must return for the buffers that have been written already.
    """

    update: jax.Array
    buffers: Arrays
    param: Any
    seeds: Arrays
    already_stored: Arrays


def keywords(rule: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The parameters of a rule that follow the update."""
    return dict(list(inspect.signature(rule).parameters.items())[1:])


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """A declared rule, with the names that it takes and the values of its settings at one step.

    Where `taken` is false, each buffer stays as it is. The rule goes on from what was stored, so
    that XLA can write a buffer over the old one.
    """

    block: Declaration
    wanted: set[str]
    step: jax.Array
    values: Mapping[str, Scalar]
    seed: int | jax.Array
    taken: jax.Array | None

    def on_leaf(self, inputs: Inputs, matrix: Matrix | None) -> tuple[jax.Array, Arrays]:
        """The leaf's output, and its new buffers as they are stored."""
        block = self.block
        if not block.user_defined and "key" not in self.wanted and not block.per_matrix:
            return self._in_passes(inputs, matrix)
        # Noise is drawn where it is needed: resharding it afterwards can cost collectives.
        names = [name for name, buffer in inputs.buffers.items() if buffer is not None]
        traced = {name: x for name, x in self.values.items() if isinstance(x, jax.Array)}

        # An array that is closed over would keep its Explicit axes, so each is an argument.
        def flat(
            inputs: Inputs,
            step: jax.Array,
            traced: Arrays,
            seed: int | jax.Array,
            taken: jax.Array | None,
        ) -> list[jax.Array]:
            rule = Rule(block, self.wanted, step, {**self.values, **traced}, seed, taken)
            output, new = rule._in_passes(inputs, matrix)
            kept = [output]
            for name in names:
                shared = storage.shared_axes(block, name, output.shape, matrix)
                kept += [sharding.only_along(x, shared) for x in jax.tree.leaves(new[name])]
            return kept

        references, structure = jax.tree.flatten([inputs.update, *map(inputs.buffers.get, names)])
        free = sharding.with_free_layout(flat, references)
        results = free(inputs, self.step, traced, self.seed, self.taken)
        output, *buffers = jax.tree.unflatten(structure, results)
        return output, dict(zip(names, buffers, strict=True))

    def _in_passes(self, inputs: Inputs, matrix: Matrix | None) -> tuple[jax.Array, Arrays]:
        """Runs the rule. With int8 buffers, a first pass writes them and a second does the rest.

        Blocks of codes run across a leaf's matrices, so the rule itself gets and gives plain
        arrays. XLA drops whatever each pass does not need.
        """

        def run(inputs: Inputs) -> tuple[jax.Array, Arrays]:
            if matrix and self.block.per_matrix:
                return self._each_piece(inputs, matrix)
            return self._call(inputs, matrix)

        coded = {n: x for n, x in inputs.buffers.items() if storage.is_coded(x)}
        if not coded:
            return run(inputs)

        # These squares may divide a coded buffer.
        exact = [
            name
            for name, x in inputs.buffers.items()
            if self.block.buffers[name].squares
            and getattr(x, "shape", None) == inputs.update.shape
            and any(not self.block.buffers[other].squares for other in coded)
        ]

        def read(buffers: Arrays) -> Arrays:
            floored = {name: int8_storage.floored(buffers[name]) for name in exact}
            return storage.values({name: buffers[name] for name in coded}) | floored

        def plain(stored: Arrays) -> Inputs:
            buffers = inputs.buffers | read(inputs.buffers)
            return inputs._replace(buffers=buffers, already_stored=stored)

        def write(name: str, old: PyTree, value: jax.Array) -> PyTree:
            return storage.write(value, old, inputs.seeds[name], self.step)

        _, new = run(plain({}))
        written = {
            n: storage.map_arrays(functools.partial(write, n), x, new[n]) for n, x in coded.items()
        }
        written = _xla.fusion_barrier(self._unless_skipped(written, coded), self.step)
        output, new = run(plain(read(new | written)))
        # The rule took these for the old values with their floor.
        unfloored = {name: self._unless_skipped(new[name], inputs.buffers[name]) for name in exact}
        return output, new | unfloored | written

    def _unless_skipped(self, new: PyTree, old: PyTree) -> PyTree:
        if self.taken is None:
            return new
        return jax.tree.map(functools.partial(jnp.where, self.taken), new, old)

    def _each_piece(self, inputs: Inputs, matrix: Matrix) -> tuple[jax.Array, Arrays]:
        if not axes.is_uneven(matrix):
            return self._each_matrix(inputs, matrix)
        shape = inputs.update.shape
        cut = functools.partial(axes.cut, matrix=matrix)
        apart = {name for name in inputs.buffers if storage.is_in_pieces(self.block, name, matrix)}

        def in_pieces(arrays: Arrays) -> Arrays:
            return {name: x if name in apart else cut(x) for name, x in arrays.items()}

        buffers = in_pieces(inputs.buffers)
        already_stored = in_pieces(inputs.already_stored)
        updates = cut(inputs.update)
        params = None if inputs.param is None else cut(inputs.param)
        outputs = []
        news = []
        for at, (own, _) in enumerate(axes.pieces(matrix, shape)):
            piece = Inputs(
                update=updates[at],
                buffers={name: parts[at] for name, parts in buffers.items()},
                param=None if params is None else params[at],
                seeds={name: seed + np.uint32(at) for name, seed in inputs.seeds.items()},
                already_stored={name: parts[at] for name, parts in already_stored.items()},
            )
            output, new = self._each_matrix(piece, own)
            outputs.append(output)
            news.append(new)
        parts: Arrays = {name: tuple(new.get(name) for new in news) for name in buffers}
        joined = {n: x if n in apart else axes.join(x, matrix, shape) for n, x in parts.items()}
        return axes.join(outputs, matrix, shape), joined

    def _each_matrix(self, inputs: Inputs, matrix: Matrix) -> tuple[jax.Array, Arrays]:
        shape = inputs.update.shape
        batch = axes.batch_shape(matrix, shape)

        def convert(function: Callable[..., jax.Array], buffers: Arrays) -> Arrays:
            declared = self.block.buffers
            return {n: x if declared[n].shape else function(x) for n, x in buffers.items()}

        def one(
            index: jax.Array, update: jax.Array, buffers: Arrays, param: Any, kept: Arrays
        ) -> Any:
            return self._call(Inputs(update, buffers, param, inputs.seeds, kept), None, index)

        # The batch axes stay apart, since joining two sharded axes would move their data.
        mapped = one
        for _ in batch:
            mapped = jax.vmap(mapped)
        cut = functools.partial(axes.to_matrices, matrix=matrix)
        join = functools.partial(axes.from_matrices, matrix=matrix, shape=shape)
        output, new = mapped(
            jnp.arange(math.prod(batch), dtype=jnp.uint32).reshape(batch),
            cut(inputs.update),
            convert(cut, inputs.buffers),
            jax.tree.map(cut, inputs.param),
            convert(cut, inputs.already_stored),
        )
        return join(output), convert(join, new)

    def _call(
        self, inputs: Inputs, matrix: Matrix | None, *index: jax.Array
    ) -> tuple[jax.Array, Arrays]:
        block = self.block
        old = inputs.buffers
        working = dtypes.working_dtype(inputs.update, *old.values())
        update = dtypes.as_array(inputs.update, working)
        if block.user_defined and any(buffer.squares for buffer in block.buffers.values()):
            narrowest = min((x.dtype for x in jax.tree.leaves((old, update))), key=_range)
            update = elementwise.keep_non_finite(elementwise.saturate(update, narrowest), update)
        new: Arrays = {}

        def store(name: str, value: Any) -> jax.Array | None:
            if name not in old:
                raise Fault(f"gave a value for {name!r}, but its buffers are {list(old)}")
            if name in new:
                raise Fault(f"gave {name!r} twice. {_STORE_ONCE}")
            if old[name] is None and value is None:
                return None
            value = _checked(f"the buffer {name!r}", value, old[name])
            written = storage.write(value, old[name], inputs.seeds.get(name), self.step, *index)
            new[name] = self._unless_skipped(written, old[name])
            if block.writes_first and not storage.is_int8(block.buffers[name].dtype):
                fixed = _xla.fusion_barrier(jax.lax.stop_gradient(new[name]), self.step)
                new[name] = int8_codec.straight_through(fixed, new[name])
            kept = new[name]
            if name in inputs.already_stored:
                kept = int8_codec.straight_through(inputs.already_stored[name], kept)
            return storage.read(kept, block.buffers[name], working)

        def argument(name: str) -> Any:
            if name in self.values:
                return settings.cast(self.values[name], working)
            if name in old:
                return jax.tree.map(
                    lambda x: storage.read(x, block.buffers[name], working), old[name]
                )
            if name == "param":
                return dtypes.as_array(inputs.param, working)
            if name == "key":
                key = self.seed
                if not checks.is_key(key):
                    key = jax.random.key(key, impl="threefry2x32")
                counters = (self.step, inputs.seeds["key"], *index)
                return functools.reduce(jax.random.fold_in, counters, key)
            return {"step": self.step, "store": store, "matrix": matrix}[name]

        # Strict promotion can neither scale a complex array by a real one, nor raise to the `step`.
        with jax.numpy_dtype_promotion("standard"):
            # A set's order differs between processes, which must all trace the same program.
            arguments = {name: argument(name) for name in sorted(self.wanted)}
            result = block.rule(update, **arguments)
        if block.user_defined:
            _refuse_leaks(new)
        output, returned = _split(result, has_buffers=bool(old))
        for name, value in returned.items():
            store(name, value)
        missing = [name for name in old if name not in new and old[name] is not None]
        if missing:
            raise Fault(
                f"gave no new value for the buffer {missing[0]!r}. Return (output, "
                f"{{{missing[0]!r}: value}}), or pass the value to store"
            )
        output = _checked("its output", output, update)
        real = dtypes.real(working)
        return dtypes.as_array(output, working if dtypes.is_complex(output) else real), new


def _refuse_leaks(stored: Arrays) -> None:
    """Outside `jit`, a tracer from a finished `cond` or loop would reach the state unnoticed."""
    for name, value in stored.items():
        try:
            if isinstance(value, jax.core.Tracer):
                jax.lax.neg(value)
        except jax.errors.UnexpectedTracerError:
            raise Fault(f"stored {name!r} inside a cond or a loop. {_STORE_ONCE}") from None


def _range(dtype: DType) -> int:
    return jnp.finfo(dtype).maxexp


def _split(result: Any, *, has_buffers: bool) -> tuple[Any, Mapping[str, Any]]:
    if not isinstance(result, tuple):
        return result, {}
    if len(result) != 2 or not isinstance(result[1], Mapping):
        expected = "(output, {name: new value})" if has_buffers else "one array"
        kinds = ", ".join(type(part).__name__ for part in result)
        raise Fault(f"must return {expected}, got ({kinds})")
    return result


def _checked(what: str, value: Any, like: Any) -> jax.Array:
    if like is None:
        raise Fault(f"gave a value for {what}, which this leaf does not have. Give None")
    if not isinstance(value, int) and dtypes.dtype_of(value) is None:
        raise Fault(f"must give an array for {what}, got {type(value).__name__}")
    if jnp.shape(value) != like.shape:
        raise Fault(f"gave shape {jnp.shape(value)} for {what}, which must have shape {like.shape}")
    if dtypes.is_complex(value) and not dtypes.is_complex(like):
        raise Fault(f"gave complex values for {what}, which is real. Square with jnp.abs(x) ** 2")
    return value if isinstance(value, jax.Array) else jnp.asarray(value)
