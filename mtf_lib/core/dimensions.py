"""Finding a tensor's dimensions as users name them, and putting them in order."""

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.system.errors import UserError


def find_dimension(x: mtf.Tensor, dim: mtf.Dimension | str, subject: str) -> mtf.Dimension:
    """The dimension of `x` that a user gave, either itself or by its name.

    Args:
        subject: What an error message calls `x`, such as "The segment of scan".
    """
    name = dim if isinstance(dim, str) else dim.name
    if name not in x.shape.dimension_names:
        raise UserError(f"{subject} is {x.shape}, which has no dimension '{name}'.")
    actual = x.shape.get_dim_by_name(name)
    if not isinstance(dim, str) and actual != dim:
        raise UserError(
            f"{subject} is {x.shape}, in which '{name}' should have the size {dim.size}."
        )
    return actual


def in_order(x: mtf.Tensor, shape: mtf.Shape) -> mtf.Tensor:
    """`x` with its dimensions in the order of `shape`. It adds no operation if they already are."""
    return x if x.shape == shape else mtf.transpose(x, shape)
