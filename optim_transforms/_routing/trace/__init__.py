"""Reads the matrices from the forward pass: its data flow, the views of each leaf, their uses."""
