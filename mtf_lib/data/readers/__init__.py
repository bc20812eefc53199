"""From what `--data` names to examples."""
