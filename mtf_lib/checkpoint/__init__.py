"""Sliced checkpoints, and the folder that holds a run."""
