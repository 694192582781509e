"""Carries a learning rate from a small model to a large one."""
