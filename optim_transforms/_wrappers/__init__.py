"""Wrappers for any transformation, Optax's own included."""
