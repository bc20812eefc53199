"""The kinds of attention, and their positions."""
