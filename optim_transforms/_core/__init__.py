"""Plumbing that every transformation shares: trees, dtypes, settings, checks and sharding."""
