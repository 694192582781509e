"""Runs a declared block over a tree, or over its matrices on a mesh."""
