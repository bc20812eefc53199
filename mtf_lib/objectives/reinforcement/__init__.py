"""Objectives that learn by playing in an environment."""
