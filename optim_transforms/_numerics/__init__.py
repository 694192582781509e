"""Arrays in, arrays out: no states, settings or trees of parameters."""
