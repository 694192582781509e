"""Converts a MaxText checkpoint of `optax.adamw`, so that the run goes on with our optimizer."""

# This import comes first, since it keeps MaxText from looking for a cloud.
from train import HALF, STEPS, arguments, as_vector, compare, print_share, train  # isort: skip

import tempfile

import jax
import numpy as np
import optax
from flax import nnx
from maxtext.common import checkpointing
from maxtext.configs.pyconfig import HyperParameters
from maxtext.trainers.pre_train import train as trainer
from maxtext.utils import train_utils

import optim_transforms as ot


def ours(
    config: HyperParameters, schedule: optax.Schedule, model: nnx.Module, mesh: jax.sharding.Mesh
) -> optax.GradientTransformation:
    """MaxText's AdamW, with a guard. Its decays must be those of the run so far."""
    settings = {"b1": config.adam_b1, "b2": config.adam_b2, "eps": config.adam_eps}
    return ot.guarded(ot.adamw(schedule, weight_decay=config.adam_weight_decay, **settings))


def convert(source: list[str], target: list[str]) -> None:
    """Writes the last checkpoint of one run as the first of another. A device holds its share."""
    config, recorder = trainer.initialize(source)
    restored = train_utils.setup_train_loop(config, recorder)
    _, reader, _, model, mesh, schedule, data, *_, run = restored
    if checkpointing.latest_step(reader) is None:
        raise FileNotFoundError(f"{config.checkpoint_dir} has no checkpoint.")

    with jax.set_mesh(mesh):
        params = nnx.state(model, nnx.Param)
        tx = ot.placed(ours(config, schedule, model, mesh), params, shard_over="data")
        before = run.optimizer
        run.optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        state = ot.transfer_state(before.opt_state, tx, params)
        nnx.update(run.optimizer.opt_state, nnx.state(state))
        run.optimizer.step[...] = before.step[...]
    print_share(before)
    print_share(run.optimizer)

    config, _ = trainer.initialize(target)
    writer = train_utils.create_checkpoint_manager(config, mesh, None)
    checkpointing.maybe_save_checkpoint(writer, run, config, data)
    checkpointing.wait_until_finished(writer)


def train_with_optax(argv: list[str]) -> np.ndarray:
    return as_vector(trainer.train_loop(*trainer.initialize(argv)).model)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        uninterrupted = train_with_optax(arguments(f"{folder}/whole", STEPS, data=4, tensor=1))
        halfway = train_with_optax(arguments(f"{folder}/optax", HALF, data=4, tensor=1))
        source = arguments(f"{folder}/optax", STEPS, data=4, tensor=1)
        target = arguments(f"{folder}/ours", STEPS, data=4, tensor=1)
        convert(source, target)
        resumed = train(ours, target, HALF)
    compare(resumed, uninterrupted, halfway)


if __name__ == "__main__":
    main()
