"""The blocks that several methods share, and those that a user defines."""
