"""Training: `setup` makes a run, and `loop` repeats its `step`."""
