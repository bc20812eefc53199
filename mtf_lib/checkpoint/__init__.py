"""Checkpoints in slices, which any mesh can read."""
