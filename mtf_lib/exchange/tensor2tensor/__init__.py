"""Importing the Transformers that Tensor2Tensor has trained."""
