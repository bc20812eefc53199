"""Hugging Face models and tokenizers, with a file for each family."""
