"""Graphs that generate text."""
