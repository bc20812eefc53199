"""What the trainer knows of models, objectives and decoders. It imports no particular one."""
