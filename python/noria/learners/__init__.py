"""The arithmetic of a run, and the choice between its two implementations."""
