"""Searching for gin bindings, by training a run with each of many choices."""
