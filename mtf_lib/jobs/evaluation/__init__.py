"""Metrics of a data set, and scores of its examples."""
