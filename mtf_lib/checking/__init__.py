"""`mtf check`: verifying and measuring devices. Only `cases` and `storage` need TensorFlow."""
