"""Tools that show, read and move the state of any transformation."""
