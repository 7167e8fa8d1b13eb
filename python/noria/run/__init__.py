"""A training run from its start to its saved result."""
