"""What can be done with a trained run: averaging, pruning, BLEU and looking inside."""
