"""Models of sequences that mix neighbouring places, with little or no attention."""
