"""What a model gives for its inputs: text, images or arrays."""
