"""Arrays in, arrays out: no states, trees or meshes."""
