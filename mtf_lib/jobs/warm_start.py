"""`--init_from`: another run's weights, with a dense model's copied into every expert."""

from collections.abc import Mapping

import numpy as np

from mtf_lib.checkpoint.reading import Checkpoint
from mtf_lib.checkpoint.slices import Index
from mtf_lib.core.errors import UserError
from mtf_lib.core.progress import log
from mtf_lib.core.step import Variable
from mtf_lib.jobs.restoring import Source, weights_only
from mtf_lib.moe import experts

_IN_EXPERTS = f"/{experts.SCOPE}/"


def upcycled(checkpoint: Checkpoint, variables: Mapping[str, Variable]) -> Source:
    """Where the model has experts and the checkpoint a feed-forward layer, that fills them all.

    The rest of such a layer, its router above all, starts afresh.
    """
    shapes = dict(weights_only(checkpoint, variables).shapes)
    dense = {name: name.replace(_IN_EXPERTS, "/") for name in variables if name not in shapes}
    dense = {name: source for name, source in dense.items() if source in shapes}
    for name, source in dense.items():
        shape, matrix = variables[name].shape, shapes.pop(source)
        if tuple(shape.to_integer_list[-2:]) != matrix:
            raise UserError(
                f"'{source}' in {checkpoint.folder} is {list(matrix)}, so it cannot fill experts "
                f"of {shape.to_integer_list[-2:]}. Set d_model and expert_hidden_size to its sizes."
            )
        shapes[name] = tuple(shape.to_integer_list)
    layers = tuple({name.partition(_IN_EXPERTS)[0] + "/" for name in dense})
    fresh = {
        name
        for name in variables
        if name.startswith(layers) and name not in shapes and _IN_EXPERTS not in name
    }
    if layers:
        log.info("Filling the experts of %d layer(s) from the feed-forward weights", len(layers))

    def read(name: str, index: Index) -> np.ndarray:
        if name not in dense:
            return checkpoint.read(name, index)
        copies = [len(range(size)[part]) for size, part in zip(shapes[name], index, strict=True)]
        return np.ascontiguousarray(
            np.broadcast_to(checkpoint.read(dense[name], index[-2:]), copies)
        )

    return Source(shapes, read, fresh)
