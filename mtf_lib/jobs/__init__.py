"""Training, evaluation and sampling, written once for every runner."""
