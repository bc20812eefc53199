"""`--init_from`: those of another run's weights that this model has a place for."""

from collections.abc import Collection, Mapping

import numpy as np

from mtf_lib.checkpoint.reading import Checkpoint
from mtf_lib.checkpoint.slices import Index
from mtf_lib.core.variable import Variable
from mtf_lib.jobs.restoring import StoredVariables, weights_only
from mtf_lib.moe import experts
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log, summary

_IN_EXPERTS = f"/{experts.SCOPE}/"


def _upcycled(checkpoint: Checkpoint, variables: Mapping[str, Variable]) -> StoredVariables:
    """Where the model has experts and the checkpoint a feed-forward layer, that fills them all."""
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
    layers = tuple({name.partition(_IN_EXPERTS)[0] + _IN_EXPERTS for name in dense})
    for name in variables:
        if name.startswith(layers) and name not in shapes:
            raise UserError(
                f"{checkpoint.folder} has no feed-forward weight to fill '{name}' with."
            )
    if layers:
        log.info("Filling the experts of %d layer(s) from the feed-forward weights", len(layers))

    def read(name: str, index: Index) -> np.ndarray:
        if name not in dense:
            return checkpoint.read(name, index)
        copies = [len(range(size)[part]) for size, part in zip(shapes[name], index, strict=True)]
        return np.ascontiguousarray(
            np.broadcast_to(checkpoint.read(dense[name], index[-2:]), copies)
        )

    return StoredVariables(shapes, read)


def _with_fewer_positions(
    source: StoredVariables, variables: Mapping[str, Variable]
) -> StoredVariables:
    """A model for shorter rows takes the first of the learned positions."""
    shapes = dict(source.shapes)
    for name in sorted(shapes.keys() & variables.keys()):
        if (
            variables[name].use == "position_table"
            and (rows := variables[name].shape[0].size) < shapes[name][0]
        ):
            log.info("Keeping the first %d of the %d rows of %s", rows, shapes[name][0], name)
            shapes[name] = (rows, *shapes[name][1:])

    def read(name: str, index: Index) -> np.ndarray:
        if shapes[name] != source.shapes[name]:
            index = (slice(*index[0].indices(shapes[name][0])[:2]), *index[1:])
        return source.read(name, index)

    return StoredVariables(shapes, read)


def warm_start(
    checkpoint: Checkpoint, variables: Mapping[str, Variable], reinitialized: Collection[str] = ()
) -> StoredVariables:
    """Says what is loaded, what starts afresh, and what of the checkpoint is not used."""
    wanted = {name: x for name, x in variables.items() if name not in reinitialized}
    offered = _with_fewer_positions(_upcycled(checkpoint, wanted), wanted)
    shapes = {k: x for k, x in offered.shapes.items() if k in wanted}
    fresh = [name for name in variables if name not in shapes]
    if not shapes:
        raise UserError(f"{checkpoint.folder} has none of this model's variables.")
    loaded, total = (sum(variables[name].shape.size for name in x) for x in (shapes, variables))
    log.info(
        "Loading %d of the model's %d variables (%s of %s values). The optimizer starts afresh",
        *(len(shapes), len(variables), f"{loaded:,}", f"{total:,}"),
    )
    if fresh:
        log.warning("%d variable(s) start afresh: %s.", len(fresh), summary(fresh))
    if unused := [name for name in offered.shapes if name not in shapes]:
        log.warning("%d of the checkpoint's are not used: %s.", len(unused), summary(unused))
    advice = "To start those afresh, name them in Training.reinitialize."
    return StoredVariables(shapes, offered.read, fresh, advice)
