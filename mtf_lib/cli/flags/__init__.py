"""The flags of each command. Nothing here imports anything slow, so `--help` answers at once."""
