"""Putting the features of several tensors side by side."""

from collections.abc import Sequence

from mtf_lib.compat.tensorflow import mtf


def join(tensors: Sequence[mtf.Tensor], name: str) -> mtf.Tensor:
    """Concatenates the last dimensions, whatever their names and splits, as the dimension `name`.

    The other dimensions must be the first tensor's, or some of those.
    """
    leading = tensors[0].shape.dims[:-1]
    pieces = []
    for x in tensors:
        whole = mtf.rename_dimension(x, x.shape[-1].name, "_joined")
        pieces.append(mtf.broadcast(whole, [*leading, whole.shape[-1]]))
    return mtf.rename_dimension(mtf.concat(pieces, "_joined"), "_joined", name)
