"""The text and the models of `noria serve`."""
