"""Models of text that are stacks of attention blocks."""
