"""Decoding with continuous batching: texts join and leave between steps."""
