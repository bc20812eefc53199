"""From users' files to batches of packed tokens."""
