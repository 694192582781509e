"""`compare`: tunes each optimizer's learning rate, and races them on fresh seeds."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_transforms._compare import rate_search
from optim_transforms._compare.comparison import Comparison, Row
from optim_transforms._compare.progress import shown
from optim_transforms._compare.task import Task
from optim_transforms._compare.trainer import Point, Trainer
from optim_transforms._core import checks
from optim_transforms._core.settings import POSITIVE, number
from optim_transforms._core.types import AnyTransformation, PyTree, Schedule
from optim_transforms._schedules import warmup_stable_decay

Rates = Sequence[float] | None


def compare(
    optimizers: Mapping[str, Callable[[Schedule], AnyTransformation]],
    loss: Callable[[PyTree, Any], jax.Array],
    init: Callable[[jax.Array], PyTree],
    batches: Callable[[int], Iterable[Any]],
    steps: int,
    *,
    evaluate: Callable[[PyTree], Any] | None = None,
    learning_rates: Rates | Mapping[str, Rates] = None,
    seeds: int = 3,
    schedule: Callable[[float, int], Schedule] | None = None,
    progress: bool = True,
) -> Comparison:
    """Finds each optimizer's best learning rate on your model, and compares them at those rates.

    The search runs on seed 0, over the powers of 2 times 1e-3, in at most 12 runs. The best rate is
    then run on seeds 1 to `seeds`, and only those runs are reported. For one seed, every optimizer
    gets the same first parameters and batches. A run whose loss is not finite stops, and scores
    worst.

    Args:
        optimizers: Names, each with a function from a learning-rate schedule to a transformation,
            ours or Optax's. Its `update` gets `batch=`, `value=`, `grad=` and `value_fn=`.
        loss: `loss(params, batch)`, a scalar. A key for dropout travels in the batch. Mutable
            state, such as that of a batch norm, is not supported.
        init: `init(key)` gives the first parameters, whose floating-point arrays are trained. They
            are copied, so your own stay usable.
        batches: `batches(seed)` gives a new iterable of at least `steps` batches, for an integer.
        steps: The length of each run.
        evaluate: `evaluate(params)` gives the score, lower being better, at ten points of a run.
            It gets `averaged_params` or `actual_params` if the optimizer has them. The default
            score is the mean training loss since the last point.
        learning_rates: The peak rates to try in place of the search, or a dict of those by name.
        seeds: The number of runs at the best rate.
        schedule: `schedule(peak, steps)` gives the schedule. By default it warms up over a tenth
            of the run, and then falls to 0 in a straight line.
        progress: Whether to show a progress bar.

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
    task = Task(loss, init, batches, int(steps), evaluate, schedule or _default_schedule)
    trainers = {name: Trainer(_by_table(build), loss) for name, build in optimizers.items()}
    state_bytes = task.check_and_compile(trainers)

    rows, curves = {}, {}
    for name, trainer in trainers.items():
        with shown(name, steps, is_on=progress) as begin:
            train = functools.partial(task.train, trainer, begin)
            trials = _trials(train, rates[name])
            best = min(trials, key=trials.__getitem__)
            runs = curves[name] = [train(best, seed) for seed in range(1, seeds + 1)]
        losses = tuple(curve[-1].loss for curve in runs)
        rows[name] = Row(
            learning_rate=best,
            loss=sum(losses) / seeds,
            losses=losses,
            step_seconds=sum(c[-1].seconds for c in runs) / sum(c[-1].step for c in runs),
            compile_seconds=trainer.compile_seconds,
            state_bytes=state_bytes[name],
            trials=trials,
            curve=tuple(map(_mean_point, zip(*runs, strict=False))),
        )
    return Comparison(rows, curves, tuple(task.doubts))


def _default_schedule(peak: float, steps: int) -> Schedule:
    return warmup_stable_decay(peak, steps, steps // 10)


def _by_table(build: Callable[[Schedule], AnyTransformation]) -> Callable[..., AnyTransformation]:
    return lambda rates: build(lambda step: rates.at[jnp.asarray(step, jnp.int32)].get(mode="clip"))


def _trials(train: Callable[[float, int], list[Point]], rates: Rates) -> dict[float, float]:
    def score(rate: float) -> float:
        return train(rate, 0)[-1].loss

    return rate_search.search(score) if rates is None else {rate: score(rate) for rate in rates}


def _mean_point(points: Sequence[Point]) -> Point:
    _, seconds, score = np.mean(points, 0).tolist()
    return Point(min(point.step for point in points), seconds, score)


def _check_optimizers(optimizers: Any) -> None:
    example = "such as {'AdamW': adamw, 'Muon': partial(muon, momentum=0.9)}"
    if not (isinstance(optimizers, Mapping) and optimizers):
        raise ValueError(f"optimizers must be a dict of one or more names and functions, {example}")
    for name, build in optimizers.items():
        if not (isinstance(name, str) and callable(build)):
            raise ValueError(
                f"optimizers[{name!r}] is a {type(build).__name__}. Give each name, a string, a "
                f"function that makes the optimizer from a learning-rate schedule, {example}."
            )


def _rates_by_name(given: Any, names: Iterable[str]) -> dict[str, Rates]:
    by_name = given if isinstance(given, Mapping) else dict.fromkeys(names, given)
    if unknown := [name for name in by_name if name not in names]:
        raise ValueError(f"learning_rates names {unknown[0]!r}, which is not in optimizers.")

    def checked(rates: Any) -> Rates:
        if rates is None:
            return None
        if np.ndim(rates) != 1 or not len(rates):
            raise ValueError(f"learning_rates must be a list of one or more rates, got {rates!r}")
        return sorted({float(number("Each of learning_rates", x, POSITIVE)) for x in rates})

    return {name: checked(by_name.get(name)) for name in names}
