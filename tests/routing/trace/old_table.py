"""The changelog's program that gets a run's table back from its checkpoint."""

import itertools

import jax

import optim_transforms as ot


def by_path(tree):
    entries = jax.tree.leaves_with_path(tree)
    keys = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in entries]
    return {key.removesuffix("/value"): x for key, (_, x) in zip(keys, entries, strict=True)}


def matrix_side(state):
    mark = "inner_states/matrices/"
    return {(key.split(mark)[1], x.shape) for key, x in by_path(state).items() if mark in key}


def readings(traced, rank):
    if traced:
        yield ot.Matrix(traced.inputs, sorted(traced.outputs))
    for sides in itertools.product("ios", repeat=rank):
        inputs, outputs = ([at for at in range(rank) if sides[at] == side] for side in "io")
        if inputs and outputs:
            yield ot.Matrix(inputs, outputs)


def old_table(optimizer, params, saved, traced):
    """For each leaf, the first reading with which `optimizer` makes the buffers in `saved`."""
    held = matrix_side(saved)
    table = dict.fromkeys(traced)
    for path, leaf in by_path(params).items():
        if not any(key.endswith(f"/{path}") for key, _ in held):
            continue
        for matrix in readings(traced[path], leaf.ndim):
            if matrix_side(jax.eval_shape(optimizer({path: matrix}).init, {path: leaf})) <= held:
                table[path] = matrix
                break
    return table
