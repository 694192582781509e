"""Transformations of one idea each, which work alone and in `optax.chain`."""
