"""The gin edge: files and bindings in, ordinary objects out."""
