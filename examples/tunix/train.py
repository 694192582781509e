"""Trains LoRA adapters with Muon in Tunix, and resumes the run on another mesh."""

import tempfile
from collections.abc import Callable

import jax
import numpy as np
import optax
import qwix
from flax import nnx
from jax.sharding import AxisType, Mesh
from tunix.models.qwen3.model import ModelConfig, Qwen3
from tunix.sft.peft_trainer import PeftTrainer, TrainingConfig

import optim_transforms as ot

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)

STEPS = 12
HALF = STEPS // 2
SHOWN = ("step", "learning_rate", "gradient_norm", "update_norm", "skipped_steps")
TINY = ModelConfig(
    num_layers=2,
    vocab_size=32,
    embed_dim=32,
    hidden_dim=64,
    num_heads=4,
    head_dim=8,
    num_kv_heads=2,
    rope_theta=10_000,
    norm_eps=1e-6,
)

Batch = dict[str, np.ndarray]
Recipe = Callable[[nnx.Module], optax.GradientTransformation]


def batch_at(step: int) -> Batch:
    """Eight sequences that count in threes."""
    tokens = (np.random.default_rng(step).integers(32, size=(8, 1)) + 3 * np.arange(16)) % 32
    return {
        "input_tokens": tokens,
        "input_mask": np.ones((8, 16), bool),
        "positions": np.tile(np.arange(16), (8, 1)),
        "attention_mask": np.tile(np.tri(16, dtype=bool), (8, 1, 1)),
    }


def mesh_of(fsdp: int, tp: int) -> Mesh:
    return jax.make_mesh((fsdp, tp), ("fsdp", "tp"), (AxisType.Auto,) * 2)


def lora_model(mesh: Mesh) -> nnx.Module:
    """A random Qwen 3 with adapters. A real run loads its weights here."""
    base = Qwen3(TINY, rngs=nnx.Rngs(0))
    lora = qwix.LoraProvider(module_path=".*_proj", rank=8, alpha=8)
    model = qwix.apply_lora_to_model(base, lora, rngs=nnx.Rngs(1), **base.get_model_input())
    state = nnx.state(model)
    nnx.update(model, jax.device_put(state, nnx.get_named_sharding(state, mesh)))
    return model


def muon(model: nnx.Module) -> optax.GradientTransformation:
    graph, state = nnx.split(model)

    def logits(state: nnx.State, batch: Batch) -> jax.Array:
        inputs = batch["input_tokens"], batch["positions"], None, batch["attention_mask"]
        return nnx.merge(graph, state)(*inputs)[0]

    # The table of the whole model also serves an optimizer that gets only the adapters.
    matrices = ot.trace_matrices(logits, state, batch_at(0))
    tx = ot.muon(ot.warmup_stable_decay(0.03, STEPS, 2, 4), matrices=matrices)
    tx = ot.guarded(ot.monitored(tx), max_norm=1.0, spikes=6)
    return ot.for_nnx(ot.placed(tx, nnx.state(model, nnx.LoRAParam), shard_over="fsdp"))


class Trainer(PeftTrainer):
    """Also logs the figures that our optimizers keep in their state."""

    def _post_process_train_step(self, aux: object) -> None:
        figures = jax.device_get(ot.metrics(self.optimizer.opt_state))
        for name, value in figures.items():
            self.metrics_logger.log("optimizer", name, value, "train", self.train_steps + 1)
        print(*(f"{name} {figures[name]:.3g}" for name in SHOWN if name in figures), sep=", ")


def train(
    recipe: Recipe, mesh: Mesh, folder: str, steps: range, kind: type[PeftTrainer] = Trainer
) -> np.ndarray:
    """Takes `steps`, from any checkpoint in `folder`. Returns the adapters as one vector."""
    config = TrainingConfig(eval_every_n_steps=steps.stop, checkpoint_root_directory=folder)
    with mesh:  # Tunix does not see `jax.set_mesh`.
        model = lora_model(mesh)
        trainer = kind(model, recipe(model), config)
        # A run that began again would also end where an uninterrupted one does.
        assert trainer.train_steps == steps.start
        trainer.train(map(batch_at, range(steps.stop)))  # It skips the batches that it has seen.
    print_share(trainer.optimizer)
    adapters = jax.tree.leaves(nnx.state(model, nnx.LoRAParam))
    return np.concatenate([np.ravel(adapter) for adapter in adapters])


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
        uninterrupted = train(muon, mesh_of(4, 1), f"{folder}/whole", range(STEPS))
        halfway = train(muon, mesh_of(4, 1), f"{folder}/parts", range(HALF))
        resumed = train(muon, mesh_of(2, 2), f"{folder}/parts", range(HALF, STEPS))
    compare(resumed, uninterrupted, halfway)


if __name__ == "__main__":
    main()
