"""Models of text that read a token at a time, and carry a state."""
