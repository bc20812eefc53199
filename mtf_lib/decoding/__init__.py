"""Graphs that generate text and images."""
