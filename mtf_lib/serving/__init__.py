"""`mtf serve`: OpenAI's API over the engine, and a page to look inside the model."""
