"""Runs a declared block over a tree."""
