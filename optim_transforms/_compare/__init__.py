"""Compares optimizers on one model: the training loop, the search for a rate, and the result."""
