"""A run's settings: their schema, their file, and what the core gets of them."""
