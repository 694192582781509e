"""Solves a system in the curvature of a whole model."""
