"""What every layer shares: paths, dtypes, settings, checks and the state classes."""
