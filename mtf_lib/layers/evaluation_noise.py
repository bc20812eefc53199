"""Random numbers for the models that corrupt their input in evaluation too."""

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.core.microbatches import Batch
from mtf_lib.core.random import RandomStream

_PERIOD = 2039


def random_by_text(batch: Batch) -> RandomStream:
    """Random numbers that are seeded by each row's text, so that an evaluation repeats exactly."""
    _, length = batch["targets"].shape
    terms = mtf.mod(batch["targets"], 1021) * (mtf.mod(batch["position"], 61) + 1)
    return RandomStream(mtf.reduce_sum(terms, reduced_dim=length))


def random_by_image(image: mtf.Tensor) -> RandomStream:
    """Random numbers that are seeded by each image's values, wherever in a batch it stands."""
    batch, *dims = image.shape
    place = mtf.zeros(image.mesh, [], image.dtype)
    for dim in dims:
        place = mtf.mod(place * dim.size + ops.indices(image.mesh, dim), _PERIOD)
    # The sum may wrap around, which gives the same in any order.
    return RandomStream(mtf.reduce_sum(image * (mtf.square(place) + 1), output_shape=[batch]))
