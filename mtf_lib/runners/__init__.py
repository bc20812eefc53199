"""Runners turn a step's graph into steps on devices, and do nothing else."""
