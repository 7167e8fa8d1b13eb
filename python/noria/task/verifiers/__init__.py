"""Environments of the `verifiers` package, which runs in a Python environment of its own."""
