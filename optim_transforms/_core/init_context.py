"""A side channel between a tool and the `init` functions that it runs.

A transformation is two closures, and its state holds no settings. So `explain` and the tools that
move a state learn what they need, and ask for a later starting step, while `init` is traced.
"""

import collections
import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp

Topic = Literal["routing", "rounding", "pytorch"]
Facts = collections.defaultdict[Topic, dict[str, Any]]

_facts: contextvars.ContextVar[Facts | None] = contextvars.ContextVar("facts", default=None)
_start: contextvars.ContextVar[int] = contextvars.ContextVar("start", default=0)


def announce(topic: Topic, by_leaf: Mapping[str, Any]) -> None:
    """Tells the listener, if there is one, a fact about each of some parameters."""
    facts = _facts.get()
    if facts is not None:
        facts[topic].update(by_leaf)


@contextlib.contextmanager
def listening() -> Iterator[Facts]:
    """Collects what is announced, by topic and parameter."""
    facts: Facts = collections.defaultdict(dict)
    token = _facts.set(facts)
    try:
        yield facts
    finally:
        _facts.reset(token)


@contextlib.contextmanager
def starting_at(step: int) -> Iterator[None]:
    """Makes `init` give each scalar the value that it has after `step` steps."""
    token = _start.set(step)
    try:
        yield
    finally:
        _start.reset(token)


def start() -> int:
    """The number of steps that a new state has behind it."""
    return _start.get()


def first_step() -> jax.Array:
    """A new step counter."""
    return jnp.array(start(), jnp.int32)
