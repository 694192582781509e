"""Trains with Muon in MaxText under ZeRO-1, and resumes the run on another mesh."""

import os

# MaxText and Google's client libraries read these when they are imported.
os.environ.update(DECOUPLE_GCLOUD="TRUE", NO_GCE_CHECK="true", JAX_PLATFORMS="cpu")
os.environ.update(JAX_NUM_CPU_DEVICES="4")

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import maxtext
import numpy as np
import optax
from flax import nnx
from flax.core.spmd import logical_axis_rules
from maxtext.configs.pyconfig import HyperParameters
from maxtext.optimizers import optimizers
from maxtext.trainers.pre_train import train as trainer
from maxtext.utils import maxtext_utils

import optim_transforms as ot

STEPS = 12
HALF = STEPS // 2
OFFLINE = "skip_jax_distributed_system=True hardware=cpu dataset_type=synthetic"
TINY = (
    "base_emb_dim=32 base_mlp_dim=64 base_num_query_heads=4 base_num_kv_heads=2 head_dim=8 "
    "base_num_decoder_layers=2 vocab_size=32 max_target_length=16 per_device_batch_size=2 "
    f"dtype=float32 learning_rate=0.03 learning_rate_schedule_steps={STEPS} enable_dropout=False"
)
ZERO_1 = "shard_optimizer_over_data=True shard_mode=explicit ici_fsdp_parallelism=1"
SHOWN = ("optimizer/step", "learning/loss", "optimizer/learning_rate", "optimizer/update_norm")

Recipe = Callable[..., optax.GradientTransformation]
train_step = trainer.train_step


def arguments(folder: str, steps: int, data: int, tensor: int) -> list[str]:
    """MaxText's command line. The guard clips, so MaxText does not."""
    base = Path(maxtext.__file__).parent / "configs" / "decoupled_base_test.yml"
    mesh = f"ici_data_parallelism={data} ici_tensor_parallelism={tensor} sharding_tolerance=1"
    run = f"steps={steps} enable_checkpointing=True gradient_clipping_threshold=0"
    settings = " ".join([OFFLINE, TINY, ZERO_1, mesh, run]).split()
    outputs = [f"base_output_directory={folder}", f"metrics_file={folder}-{steps}.json"]
    return ["train", str(base), *settings, *outputs]


def muon(
    config: HyperParameters, schedule: optax.Schedule, model: nnx.Module, mesh: jax.sharding.Mesh
) -> optax.GradientTransformation:
    """Takes the place of `get_optimizer`. The model's parameters are only shapes."""
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def loss(params: nnx.State, rest: nnx.State, batch: dict[str, jax.Array]) -> jax.Array:
        model = nnx.merge(graph, params, rest, copy=True)
        return trainer.loss_fn(model, config, batch, None, None)[0]

    with jax.set_mesh(mesh), logical_axis_rules(config.logical_axis_rules):
        matrices = ot.trace_matrices(loss, params, rest, maxtext_utils.get_shaped_batch(config))
    return ot.guarded(ot.monitored(ot.muon(schedule, matrices=matrices)), max_norm=1.0, spikes=6)


def logged_step(graph: nnx.GraphDef, *others: Any) -> tuple[nnx.State, dict[str, Any]]:
    """MaxText's step, with our figures among those that it writes to TensorBoard."""
    state, metrics = train_step(graph, *others)
    figures = ot.metrics(nnx.merge(graph, state).optimizer.opt_state)
    metrics["scalar"] |= {f"optimizer/{name}": value for name, value in figures.items()}
    return state, metrics


def as_vector(model: nnx.Module) -> np.ndarray:
    params = jax.tree.leaves(nnx.state(model, nnx.Param))
    return np.concatenate([np.asarray(param).ravel() for param in params])


def train(recipe: Recipe, argv: list[str], start: int = 0) -> np.ndarray:
    """Goes on from the run's checkpoint at `start`. Returns the parameters as one vector."""
    config, recorder = trainer.initialize(argv)
    # MaxText has no setting for another library's optimizer or metrics.
    with (
        mock.patch.object(optimizers, "get_optimizer", recipe),
        mock.patch.object(trainer, "train_step", logged_step),
    ):
        state = trainer.train_loop(config, recorder)
    log = [json.loads(line) for line in Path(config.metrics_file).read_text().splitlines()]
    for figures in log:
        print(*(f"{name} {figures[name]:.3g}" for name in SHOWN if name in figures), sep=", ")
    # A run that began again would also end where an uninterrupted one does.
    assert log[0]["step"] == start
    print_share(state.optimizer)
    return as_vector(state.model)


def compare(resumed: np.ndarray, uninterrupted: np.ndarray, halfway: np.ndarray) -> None:
    error = np.linalg.norm(resumed - uninterrupted) / np.linalg.norm(uninterrupted - halfway)
    print(f"The two runs end apart by {error:.1e} of the distance moved since the checkpoint.")
    assert error < 1e-4


def print_share(optimizer: nnx.Optimizer) -> None:
    arrays = jax.tree.leaves(nnx.state(optimizer))
    held = sum(array.addressable_data(0).nbytes for array in arrays)
    whole = sum(array.nbytes for array in arrays)
    print(f"A device holds {held / whole:.0%} of the optimizer's state.")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        uninterrupted = train(muon, arguments(f"{folder}/whole", STEPS, data=4, tensor=1))
        halfway = train(muon, arguments(f"{folder}/parts", HALF, data=4, tensor=1))
        resumed = train(muon, arguments(f"{folder}/parts", STEPS, data=2, tensor=2), HALF)
    compare(resumed, uninterrupted, halfway)


if __name__ == "__main__":
    main()
