"""`compare`: tunes each optimizer, and races them on fresh seeds."""

import contextlib
import functools
import importlib.util
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from optim_transforms._compare.comparison import Comparison, Row
from optim_transforms._compare.search import LEARNING_RATE, Score, Search, Settings
from optim_transforms._compare.task import (
    OptimizerFunction,
    Task,
    first_values,
    trainer_for,
    with_matrices,
)
from optim_transforms._compare.trainer import Point, Trainer
from optim_transforms._core import checks, nesting, paths
from optim_transforms._core.settings import FINITE, POSITIVE, number
from optim_transforms._core.types import Batch, PyTree, Scalar, Schedule
from optim_transforms._schedules import warmup_stable_decay

Rates: TypeAlias = Sequence[float] | None
Values: TypeAlias = Mapping[str, Sequence[float]]
# Takes a run's description, and returns the function to tell of the steps that it has taken.
Progress: TypeAlias = Callable[[str], Callable[[int], object]]


def compare(
    optimizers: Mapping[str, OptimizerFunction],
    loss: Callable[[PyTree, Batch], jax.Array],
    init: Callable[[jax.Array], PyTree],
    batches: Callable[[int], Iterable[Batch]],
    steps: int,
    *,
    evaluate: Callable[[PyTree], Scalar] | None = None,
    learning_rates: Rates | Mapping[str, Rates] = None,
    seeds: int = 3,
    schedule: Callable[[float, int], Schedule] | None = None,
    progress: bool = True,
    hyperparameters: Values | Mapping[str, Values] | None = None,
) -> Comparison:
    """Tunes each optimizer on your model, and compares them at their best settings.

    The search runs on seed 0. It finds the best learning rate among the powers of 2 times 1e-3, in
    at most 12 runs. Then it moves one hyperparameter at a time, the learning rate among them, until
    none has a better neighbour. The best settings are run on seeds 1 to `seeds`, and only those
    runs are reported. For one seed, every optimizer gets the same first parameters and batches. A
    run whose loss is not finite stops, and scores worst.

    Args:
        optimizers: Names, each with a function from a learning-rate schedule to a transformation,
            ours or Optax's. If it has a `matrices` argument with no value yet, it gets the table of
            `trace_matrices`. Its `update` gets `batch=`, `value=`, `grad=` and `value_fn=`.
        loss: `loss(params, batch)`, a scalar. A key for dropout travels in the batch. Mutable
            state, such as that of a batch norm, is not supported.
        init: `init(key)` gives the first parameters, whose floating-point arrays are trained,
            except for Flax's batch statistics. They are copied, so your own stay usable.
        batches: `batches(seed)` gives a new iterable of at least `steps` batches, for an integer.
        steps: The length of each run.
        evaluate: `evaluate(params)` gives the score, lower being better, at ten points of a run.
            It gets `averaged_params` or `actual_params` if the optimizer has them. The default
            score is the mean training loss since the last point, which also breaks any tie.
        learning_rates: The peak rates to try in place of the powers of 2, or a dict of those by
            name.
        seeds: The number of runs at the best settings.
        schedule: `schedule(peak, steps)` gives the schedule. By default it warms up over a tenth
            of the run, and then falls to 0 in a straight line.
        progress: Whether to show a progress bar.
        hyperparameters: Maps keywords of the optimizers' functions to lists of numbers in
            ascending order, or maps names in `optimizers` to such dicts. The numbers are traced,
            so each optimizer compiles once. A search starts next to the keyword's default.

    Examples:
        >>> def loss(w, x):
        ...     return jnp.mean((x @ (w - 1)) ** 2)
        >>> def batches(seed):
        ...     return np.random.default_rng(seed).normal(size=(100, 8, 2)) * [1, 30]
        >>> both = {"SGD": ot.sgd, "Adam": ot.adam}
        >>> ot.compare(both, loss, lambda key: jnp.zeros(2), batches, 100, progress=False).best
        'Adam'
    """
    _check_optimizers(optimizers)
    checks.step("steps", steps, least=1)
    checks.integer("seeds", seeds, least=1)
    checks.flags(progress=progress)
    rates = _rates_by_name(learning_rates, optimizers)
    values = _values_by_name(hyperparameters, optimizers)
    task = Task(
        loss=loss,
        init=init,
        batches=batches,
        steps=int(steps),
        evaluate=evaluate,
        schedule=schedule or _default_schedule,
    )

    doubts = []
    if not task.is_repeatable():
        doubts.append(
            "batches(seed) gives other batches each time, so the runs of a seed differ by chance. "
            "Seed your loader's shuffling with its argument."
        )
    trace = functools.cache(task.matrices)
    entrants = [
        _prepare(task, name, with_matrices(function, trace), values[name], doubts)
        for name, function in optimizers.items()
    ]
    ignores_seed = task.ignores_seed(seeds)

    rows = {}
    searches = {}
    curves = {}
    for entrant in entrants:
        name = entrant.name
        with _progress(name, steps, is_on=progress) as display:
            train = functools.partial(_train, task, entrant.trainer, display)
            searches[name] = _search(train, entrant, values[name], rates[name])
            curves[name] = [train(searches[name].best, seed)[0] for seed in range(1, seeds + 1)]
        rows[name] = _row(entrant, searches[name], curves[name])
    return Comparison(
        rows=rows,
        _searches=searches,
        _curves=curves,
        _doubts=tuple(doubts),
        _ignores_seed=ignores_seed,
    )


class _Entrant(NamedTuple):
    """An optimizer whose step has compiled."""

    name: str
    trainer: Trainer
    start: Settings
    state_bytes: int


def _prepare(
    task: Task, name: str, function: OptimizerFunction, values: Values, doubts: list[str]
) -> _Entrant:
    """Raises what errors it can before any training."""
    start = first_values(name, function, values)
    trainer = trainer_for(function, task)
    try:
        # A traced number escapes the optimizer's own checks, so it sees each value here.
        for keyword, choices in values.items():
            for value in choices:
                function(lambda _: 1e-3, **{**start, keyword: value})
        run = task.start(trainer, {LEARNING_RATE: 1e-3, **start}, 0)
        trainer.compile(run, task.first_batch())
    except Exception as error:
        traced = ", ".join(["the learning rate", *values])
        error.add_note(f"compare was compiling the step of optimizers[{name!r}], tracing {traced}.")
        raise
    task.check_score(run)
    if paths.find(nesting.accumulates, run.state):
        doubts.append(
            f"{name} accumulates gradients, so its schedule only advances at real steps. For it to "
            "end with the run, use lambda step: schedule(every * step)."
        )
    state_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(run.state))
    return _Entrant(name=name, trainer=trainer, start=start, state_bytes=state_bytes)


def _train(
    task: Task, trainer: Trainer, display: Progress, settings: Settings, seed: int
) -> tuple[list[Point], Score]:
    parts = [f"{name} {value:.3g}" for name, value in settings.items()]
    on_steps = display(", ".join([*parts, f"seed {seed}"]).replace(LEARNING_RATE, "learning rate"))
    run = task.start(trainer, settings, seed)
    curve = task.train(run, on_steps)
    return curve, Score(final=curve[-1].loss, training_loss=run.training_loss)


def _search(
    train: Callable[[Settings, int], tuple[list[Point], Score]],
    entrant: _Entrant,
    values: Values,
    rates: Rates,
) -> Search:
    search = Search(lambda settings: train(settings, 0)[1], entrant.start, values, rates)
    best = min(score for _, score in search.runs)
    if best.final == math.inf and best.training_loss < math.inf:
        raise ValueError(
            f"evaluate(params) gave no finite score in any run of {entrant.name}, although the "
            f"training loss reached {best.training_loss:.3g}. Look for a NaN or an infinity in "
            "evaluate, or in its data."
        )
    return search


def _row(entrant: _Entrant, search: Search, curves: Sequence[Sequence[Point]]) -> Row:
    ends = [curve[-1] for curve in curves]
    losses = tuple(end.loss for end in ends)
    return Row(
        learning_rate=search.best[LEARNING_RATE],
        loss=sum(losses) / len(losses),
        losses=losses,
        step_seconds=sum(end.seconds for end in ends) / sum(end.step for end in ends),
        compile_seconds=entrant.trainer.compile_seconds,
        state_bytes=entrant.state_bytes,
        trials=search.along(LEARNING_RATE),
        curve=tuple(map(_mean_point, zip(*curves, strict=False))),
        hyperparameters={name: search.best[name] for name in search.values},
    )


def _mean_point(points: Sequence[Point]) -> Point:
    _, seconds, score = np.mean(points, 0).tolist()
    return Point(step=min(point.step for point in points), seconds=seconds, loss=score)


def _default_schedule(peak: float, steps: int) -> Schedule:
    return warmup_stable_decay(peak, steps, steps // 10)


@contextlib.contextmanager
def _progress(name: str, steps: int, *, is_on: bool) -> Iterator[Progress]:
    """Shows one optimizer's runs: with a bar if tqdm is installed, else with a line for each."""
    if not (is_on and importlib.util.find_spec("tqdm")):

        def announce(run: str) -> Callable[[int], object]:
            if is_on:
                print(f"{name}: {run}", file=sys.stderr, flush=True)
            return lambda _: None

        yield announce
        return

    from tqdm import tqdm

    with tqdm(total=steps, desc=name, unit="step") as bar:

        def restart(run: str) -> Callable[[int], object]:
            bar.set_postfix_str(run, refresh=False)
            bar.reset()
            return bar.update

        yield restart


def _check_optimizers(optimizers: object) -> None:
    example = "such as {'AdamW': adamw, 'Muon': partial(muon, momentum=0.9)}"
    if not (isinstance(optimizers, Mapping) and optimizers):
        raise ValueError(f"optimizers must be a dict of one or more names and functions, {example}")
    for name, build in optimizers.items():
        if not (isinstance(name, str) and callable(build)):
            raise ValueError(
                f"optimizers[{name!r}] is a {type(build).__name__}. Give each name, a string, a "
                f"function that makes the optimizer from a learning-rate schedule, {example}."
            )


def _rates_by_name(given: Any, optimizers: Mapping[str, object]) -> dict[str, Rates]:
    by_name = given if isinstance(given, Mapping) else dict.fromkeys(optimizers, given)
    _check_names("learning_rates", by_name, optimizers)

    def checked(rates: Any) -> Rates:
        if rates is None:
            return None
        if np.ndim(rates) != 1 or not len(rates):
            raise ValueError(f"learning_rates must be a list of one or more rates, got {rates!r}")
        return sorted({float(number("Each of learning_rates", x, POSITIVE)) for x in rates})

    return {name: checked(by_name.get(name)) for name in optimizers}


def _values_by_name(given: Any, optimizers: Mapping[str, object]) -> dict[str, Values]:
    given = {} if given is None else given
    if not isinstance(given, Mapping):
        raise ValueError(
            f"hyperparameters must be a dict, such as {{'momentum': [0.8, 0.9]}}, got {given!r}"
        )
    is_by_name = all(isinstance(entry, Mapping) for entry in given.values())
    by_name = given if is_by_name else dict.fromkeys(optimizers, given)
    _check_names("hyperparameters", by_name, optimizers)
    return {
        name: {keyword: _ascending(keyword, x) for keyword, x in by_name.get(name, {}).items()}
        for name in optimizers
    }


def _ascending(keyword: str, values: Any) -> list[float]:
    """The values as Python numbers of one type, so that they all trace alike."""
    if keyword == LEARNING_RATE:
        raise ValueError("The learning rate is always searched. Give its list as learning_rates=.")
    label = f"hyperparameters[{keyword!r}]"
    expected = f"{label} must be a list of numbers in ascending order, got {values!r}"
    if not isinstance(values, Sequence | np.ndarray | jax.Array) or np.ndim(values) != 1:
        raise ValueError(expected)
    numbers = [number(f"Each of {label}", value, FINITE) for value in values]
    if not numbers or any(low >= high for low, high in itertools.pairwise(numbers)):
        raise ValueError(expected)
    return np.asarray(values).tolist()


def _check_names(argument: str, names: Iterable[str], optimizers: Mapping[str, object]) -> None:
    for name in names:
        if name not in optimizers:
            raise ValueError(f"{argument} names {name!r}, which is not in optimizers.")
