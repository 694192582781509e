"""Reads and shows the state of any transformation."""
