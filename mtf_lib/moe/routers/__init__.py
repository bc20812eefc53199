"""Each router decides which experts serve a token, and with what weight."""
