"""How large a step an optimizer gives each leaf: as Adam does, or as Muon does."""

import functools
from collections.abc import Callable, Collection
from typing import NamedTuple, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import optax

from optim_transforms._core import freezing, paths, states
from optim_transforms._core.matrix import Matrix
from optim_transforms._core.types import AnyTransformation, PyTree, Scalar
from optim_transforms._inspect.state_tree import Stage, trace_init
from optim_transforms._routing.trace import primitives
from optim_transforms._routing.trace.dataflow import Dataflow, downstream, upstream
from optim_transforms._wrappers.wrappers import Wrapped

# The stages that bring each entry of a step to a size of about 1.
_OUR_NORMALIZERS = (states.SecondMomentState, states.SumOfSquaresState, states.LionState)
_OPTAX_NORMALIZERS = {
    "ScaleByAdamState",
    "ScaleByAmsgradState",
    "ScaleByBeliefState",
    "ScaleByLionState",
    "ScaleByRmsState",
    "ScaleByRmsWithCountState",
    "ScaleByRssState",
    "ScaleByRStdDevState",
    "ScaleByRStdDevWithCountState",
}


class Entrywise(NamedTuple):
    """Each entry of the step has about the size of the learning rate."""


class Orthogonalized(NamedTuple):
    """The step's spectral norm is the learning rate times `scaling(inputs, outputs)`."""

    matrix: Matrix
    scaling: Callable[[int, int], Scalar]


StepRule: TypeAlias = Entrywise | Orthogonalized


def step_rules(tx: AnyTransformation, params: PyTree, title: str) -> dict[str, StepRule]:
    """The rule of each leaf that `tx` trains. An error calls the optimizer `title`."""
    names = list(paths.named_leaves(params))
    rules, examples = trace_init(tx, params, functools.partial(_read, names, title))
    if examples:
        _check_entrywise(tx, params, examples, title)
    return rules


def _read(names: list[str], title: str, root: Stage) -> tuple[dict[str, StepRule], set[str]]:
    """The rules, and one leaf of each stage that looks entrywise."""
    rules: dict[str, StepRule] = {}
    stages = list(root.walk())
    for stage in stages:
        info = stage.info
        for name, matrix in (info.routing or {}).items():
            if matrix and info.scaling:
                rules[name] = Orthogonalized(matrix=matrix, scaling=info.scaling)
    examples = set()
    for stage in filter(_normalizes, stages):
        buffers = [name for buffer in stage.buffers.values() for name in buffer]
        normalized = [name for name in buffers if name not in rules]
        rules |= dict.fromkeys(normalized, Entrywise())
        examples.update(normalized[:1])
    frozen = {name for stage in stages for name in stage.info.frozen}
    for name in names:
        if name not in rules and name not in frozen:
            _refuse(title, name, "is neither normalized entry by entry nor scaled as our Muon's is")
    return {name: rules[name] for name in names if name not in frozen}, examples


def _normalizes(stage: Stage) -> bool:
    return isinstance(stage.value, _OUR_NORMALIZERS) or stage.kind in _OPTAX_NORMALIZERS


def _check_entrywise(
    tx: AnyTransformation, params: PyTree, examples: Collection[str], title: str
) -> None:
    """Traces the step of a few leaves, since LAMB's trust ratio leaves no mark in the state."""
    while isinstance(tx, Wrapped) and tx.description:
        tx = tx.description.core
    shapes = paths.named_leaves(params)
    few = paths.replace_leaves(params, freezing.placeholders(shapes, examples))
    update = optax.with_extra_args_support(tx).update

    def step(model: PyTree, grads: PyTree) -> PyTree:
        return update(grads, tx.init(grads), model, value=jnp.ones(()))[0]

    flow = Dataflow(jax.make_jaxpr(step)(few, few))
    results = flow.operations[-1].inputs
    for name, param, result in zip(paths.named_leaves(few), flow.arguments, results, strict=False):
        causes = upstream([result])
        of_the_weight = downstream([param]) & causes
        for operation in flow.operations:
            outputs = set(operation.outputs)
            if operation.name in primitives.REDUCTIONS and outputs & of_the_weight:
                _refuse(title, name, "is scaled by the weight's norm")
            is_matrix = any(len(node.shape) > 1 for node in outputs & causes)
            if operation.name in primitives.PRODUCTS and is_matrix:
                _refuse(title, name, "is multiplied by a matrix")


def _refuse(title: str, name: str, fault: str) -> NoReturn:
    raise ValueError(
        f"transfer_rates knows no rule for {title}, whose step for {paths.label(name)} {fault}. "
        "It has rules for Adam and its kin, ours or Optax's, and for our Muon family."
    )
