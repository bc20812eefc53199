"""Meshes, layouts, step graphs, random numbers and the operations that upstream lacks."""
