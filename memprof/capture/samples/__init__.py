"""Which samples of a dataset were in a batch, and what its worst batch would need."""
