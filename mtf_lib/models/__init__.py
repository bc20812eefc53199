"""One file for each model family, and those that families share."""
