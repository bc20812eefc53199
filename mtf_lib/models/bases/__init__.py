"""What models are built on, ours and users', and the decoders that they share."""
