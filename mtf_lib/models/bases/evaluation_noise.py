"""Random numbers for the models that corrupt their input in evaluation too."""

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.microbatches import Batch
from mtf_lib.core.random import RandomStream


def random_by_text(batch: Batch) -> RandomStream:
    """Random numbers that are seeded by each row's text, so that an evaluation repeats exactly."""
    _, length = batch["targets"].shape
    terms = mtf.mod(batch["targets"], 1021) * (mtf.mod(batch["position"], 61) + 1)
    return RandomStream(mtf.reduce_sum(terms, reduced_dim=length))
