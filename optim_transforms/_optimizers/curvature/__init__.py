"""The methods that solve a linear system in the curvature of the whole model."""
