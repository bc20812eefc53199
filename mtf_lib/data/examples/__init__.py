"""What an example is, for each kind of model: its arrays, and how data becomes them."""
