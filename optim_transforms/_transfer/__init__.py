"""Moves a run's state into another optimizer: read it, match its buffers, and fill a new one."""
