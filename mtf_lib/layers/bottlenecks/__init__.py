"""The narrow middle of an autoencoder: continuous, of bits, or of a codebook."""
