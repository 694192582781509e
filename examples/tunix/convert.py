"""Converts a Tunix checkpoint of `optax.adamw`, so that the run goes on with our optimizer."""

import tempfile

import optax
from flax import nnx
from jax.sharding import Mesh
from train import HALF, STEPS, Recipe, compare, lora_model, mesh_of, print_share, train
from tunix.sft.checkpoint_manager import CheckpointManager
from tunix.sft.peft_trainer import PeftTrainer

import optim_transforms as ot

SCHEDULE = optax.cosine_decay_schedule(0.01, STEPS)


def theirs(model: nnx.Module) -> optax.GradientTransformation:
    return optax.adamw(SCHEDULE)


def ours(model: nnx.Module) -> optax.GradientTransformation:
    return ot.guarded(ot.adamw(SCHEDULE))


def convert(old: Recipe, new: Recipe, mesh: Mesh, source: str, target: str) -> None:
    """Writes the last checkpoint in `source` to `target`. A device holds only its share."""
    with mesh:
        model = lora_model(mesh)
        adapters = nnx.state(model, nnx.LoRAParam)
        old_tx = ot.placed(old(model), adapters, shard_over="fsdp")
        new_tx = ot.placed(new(model), adapters, shard_over="fsdp")

        before = nnx.Optimizer(model, old_tx, wrt=nnx.LoRAParam)
        reader = CheckpointManager(source)
        step, metadata = reader.maybe_restore(model, before, restore_only_lora_params=True)
        reader.close()
        if not step:
            raise FileNotFoundError(f"{source} has no checkpoint.")

        after = nnx.Optimizer(model, new_tx, wrt=nnx.LoRAParam)
        state = ot.transfer_state(before.opt_state, new_tx, nnx.state(model, nnx.LoRAParam))
        nnx.update(after.opt_state, nnx.state(state))
        after.step[...] = before.step[...]
        print_share(before)
        print_share(after)

        writer = CheckpointManager(target)
        writer.save(
            step, model, after, save_only_lora_params=True, force=True, custom_metadata=metadata
        )
        writer.close()


def main() -> None:
    mesh = mesh_of(4, 1)
    with tempfile.TemporaryDirectory() as folder:
        uninterrupted = train(theirs, mesh, f"{folder}/whole", range(STEPS), PeftTrainer)
        halfway = train(theirs, mesh, f"{folder}/optax", range(HALF), PeftTrainer)
        convert(theirs, ours, mesh, f"{folder}/optax", f"{folder}/ours")
        resumed = train(ours, mesh, f"{folder}/ours", range(HALF, STEPS))
    compare(resumed, uninterrupted, halfway)


if __name__ == "__main__":
    main()
