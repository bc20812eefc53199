"""`--init_from`: those of another run's weights that this model has a place for."""

from collections.abc import Collection, Mapping

import numpy as np

from mtf_lib.checkpoint.merging import merged
from mtf_lib.checkpoint.reading import Checkpoint
from mtf_lib.checkpoint.slices import Index
from mtf_lib.core.variable import Variable
from mtf_lib.jobs.restoring import StoredVariables, weights_only
from mtf_lib.moe import experts
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log, summarize_names

_IN_EXPERTS = f"/{experts.SCOPE}/"


def _upcycled(checkpoint: Checkpoint, variables: Mapping[str, Variable]) -> StoredVariables:
    """The checkpoint's weights, with dense feed-forward layers expanded into mixtures of experts.

    Where the new model's `variables` have experts and the checkpoint has a dense layer, each expert
    starts as a copy of that layer.
    """
    shapes = dict(weights_only(checkpoint, variables).shapes)
    missing = {name: name.replace(_IN_EXPERTS, "/") for name in variables if name not in shapes}
    copied_from = {name: dense for name, dense in missing.items() if dense in shapes}
    for name, dense in copied_from.items():
        shape = variables[name].shape.to_integer_list
        dense_shape = shapes.pop(dense)
        if tuple(shape[-2:]) != dense_shape:
            raise UserError(
                f"'{dense}' in {checkpoint.folder} is {list(dense_shape)}, so it cannot fill "
                f"experts of {shape[-2:]}. Set d_model and expert_hidden_size to its sizes."
            )
        shapes[name] = tuple(shape)
    layers = tuple({name.partition(_IN_EXPERTS)[0] + _IN_EXPERTS for name in copied_from})
    for name in variables:
        if name.startswith(layers) and name not in shapes:
            raise UserError(
                f"{checkpoint.folder} has no feed-forward weight to fill '{name}' with."
            )
    if layers:
        log.info("Filling the experts of %d layer(s) from the feed-forward weights", len(layers))

    def read(name: str, index: Index) -> np.ndarray:
        """A slice of a stored variable, or for experts the dense layer's, repeated for each."""
        if name not in copied_from:
            return checkpoint.read(name, index)
        sizes = [len(range(size)[part]) for size, part in zip(shapes[name], index, strict=True)]
        matrix = checkpoint.read(copied_from[name], index[-2:])
        return np.ascontiguousarray(np.broadcast_to(matrix, sizes))

    return StoredVariables(shapes, read)


def _with_fewer_positions(
    source: StoredVariables, variables: Mapping[str, Variable]
) -> StoredVariables:
    """The checkpoint values `source`, with position embeddings cut to the model's fewer rows."""
    shapes = dict(source.shapes)
    for name in sorted(shapes.keys() & variables.keys()):
        if variables[name].use != "position_table":
            continue
        rows = variables[name].shape[0].size
        stored_rows, *other_sizes = shapes[name]
        if rows < stored_rows:
            log.info("Keeping the first %d of the %d rows of %s", rows, stored_rows, name)
            shapes[name] = (rows, *other_sizes)

    def read(name: str, index: Index) -> np.ndarray:
        """A slice of a stored variable. In a table that is cut, it stays within the kept rows."""
        if shapes[name] != source.shapes[name]:
            row_slice, *other_slices = index
            start, stop, _ = row_slice.indices(shapes[name][0])
            index = (slice(start, stop), *other_slices)
        return source.read(name, index)

    return StoredVariables(shapes, read)


def warm_start(
    checkpoint: Checkpoint, variables: Mapping[str, Variable], reinitialized: Collection[str] = ()
) -> StoredVariables:
    """What a new run takes from a checkpoint. It logs what starts afresh, and what is not used.

    `variables` are the new model's. Those named in `reinitialized` are not loaded. The result has
    the shapes and a reader of the values to load, and the names left to initialize.
    """
    wanted = {name: x for name, x in variables.items() if name not in reinitialized}
    checkpoint = merged(checkpoint, keep=wanted)
    if checkpoint.merged:
        log.info("Merging %d adapter(s) into the weights that they adapt", len(checkpoint.merged))
    offered = _with_fewer_positions(_upcycled(checkpoint, wanted), wanted)
    shapes = {k: x for k, x in offered.shapes.items() if k in wanted}
    fresh = [name for name in variables if name not in shapes]
    if not shapes:
        raise UserError(f"{checkpoint.folder} has none of this model's variables.")
    loaded = sum(variables[name].shape.size for name in shapes)
    total = sum(x.shape.size for x in variables.values())
    log.info(
        f"Loading {len(shapes)} of the model's {len(variables)} variables ({loaded:,} of "
        f"{total:,} values). The optimizer starts afresh"
    )
    unexpected = [name for name in fresh if not variables[name].adapter]
    if unexpected:
        listed = summarize_names(unexpected)
        log.warning("%d variable(s) start afresh: %s.", len(unexpected), listed)
    unused = [name for name in offered.shapes if name not in shapes]
    if unused:
        log.warning(
            "%d of the checkpoint's are not used: %s.", len(unused), summarize_names(unused)
        )
    advice = "To start those afresh, name them in Training.reinitialize."
    saved_shapes = checkpoint.shapes
    same = [k for k, x in shapes.items() if saved_shapes.get(k) == x and k not in checkpoint.merged]
    return StoredVariables(shapes, offered.read, fresh, advice, {name: name for name in same})
