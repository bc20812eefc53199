"""Making a frame by moving the pixels of the last one (Finn et al., 2016)."""

from mtf_lib.compat.tensorflow import mtf


def filtered_copies(frame: mtf.Tensor, kernels: mtf.Tensor) -> mtf.Tensor:
    """Correlates each clip's frame with kernels of its own, with zeros beyond the edges.

    `frame` is [batch, rows, columns, colors], and `kernels` [batch, copies, down, across], of an
    odd size. The result is [batch, rows, columns, colors, copies].
    """
    _, rows, columns, _ = frame.shape
    _, copies, down, across = kernels.shape
    windows = frame
    for dim, taps in (rows, down), (columns, across):
        offsets = range(taps.size // 2, -(taps.size // 2) - 1, -1)
        shifted = [mtf.shift(windows, n, dim, wrap=False) if n else windows for n in offsets]
        windows = mtf.stack(shifted, taps.name, windows.shape.ndims)
    return mtf.einsum([windows, kernels], [*frame.shape, copies])
