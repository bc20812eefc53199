"""Clips of video: their files, made-up ones, and rows of them."""
