"""One optimizer step, ready to be timed, for JAX and for PyTorch."""

import dataclasses
import re
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.workloads import Arrays

_COLLECTIVE = re.compile(
    r" (?:all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)


@dataclasses.dataclass
class Runner:
    """`step` returns when the step is done. `read` gives a parameter's present value."""

    step: Callable[[], None]
    read: Callable[[str], np.ndarray]
    state_bytes: int
    compile_seconds: float | None = None
    temporary_bytes: int | None = None
    collectives: int | None = None


def jax_runner(tx: Any, grads: Arrays, place: Callable[[Any], Any] = jnp.asarray) -> Runner:
    """A jitted `update` and `apply_updates` from zero parameters, with both donated."""
    params = {name: place(np.zeros_like(g)) for name, g in grads.items()}
    grads = {name: place(g) for name, g in grads.items()}
    held = [params, tx.init(params)]

    def pure_step(params: Any, state: Any, grads: Any) -> Any:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    start = time.perf_counter()
    compiled = jax.jit(pure_step, donate_argnums=(0, 1)).lower(*held, grads).compile()
    compile_seconds = time.perf_counter() - start

    def step() -> None:
        held[:] = jax.block_until_ready(compiled(*held, grads))

    return Runner(
        step,
        read=lambda name: np.array(held[0][name]),
        state_bytes=sum(leaf.nbytes for leaf in jax.tree.leaves(held[1])),
        compile_seconds=compile_seconds,
        temporary_bytes=compiled.memory_analysis().temp_size_in_bytes,
        collectives=count_collectives(compiled.as_text()),
    )


def count_collectives(text: str) -> int:
    """The number of collectives in a compiled program."""
    return len(_COLLECTIVE.findall(text))


def torch_runner(name: str, options: dict[str, Any], grads: Arrays) -> Runner:
    """A step of `torch.optim.<name>`, on the kind of device that JAX uses."""
    import torch

    on_gpu = jax.default_backend() == "gpu"
    if on_gpu and not torch.cuda.is_available():
        raise ImportError("torch is not installed with GPU support")
    params = {}
    for key, g in grads.items():
        params[key] = torch.zeros(g.shape, device="cuda" if on_gpu else "cpu")
        params[key].grad = torch.tensor(g, device=params[key].device)
    optimizer = getattr(torch.optim, name)(params.values(), **options)

    def step() -> None:
        optimizer.step()
        if on_gpu:
            torch.cuda.synchronize()

    buffers = {"AdamW": 2, "Muon": 1}[name]
    state_bytes = buffers * sum(g.nbytes for g in grads.values())
    return Runner(step, lambda key: params[key].cpu().numpy().copy(), state_bytes)


def alternate(steps: list[Callable[[], Any]], rounds: int, clock: Any = time.perf_counter) -> Any:
    """Seconds by (round, step). Taking turns spreads the machine's drift over all of them."""
    seconds = np.zeros((rounds + 1, len(steps)))
    for row in seconds:
        for column, step in enumerate(steps):
            start = clock()
            step()
            row[column] = clock() - start
    return seconds[1:]
