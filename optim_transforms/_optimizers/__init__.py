"""A file or a folder for each method, with its recipe and its own blocks."""
