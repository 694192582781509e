"""Recipes: chains of blocks, with no array arithmetic."""
