"""The mtf command. Nothing here imports TensorFlow until a command needs it."""
