"""The links of the layers that most Hugging Face families have: norms and linear maps."""

from mtf_lib.exchange.links import VECTOR, Link, Links, Part


def norm_links(ours: str, theirs: str, offset: float = 0.0) -> Links:
    """Maps a norm's scale, and its bias if it has one, to the Hugging Face tensors that hold them.

    `ours` and `theirs` are the norm's names here and there. Our scale is theirs plus `offset`.
    """
    return {
        f"{ours}/scale": Link(f"{theirs}.weight", VECTOR, offset=offset),
        f"{ours}/bias": Link(f"{theirs}.bias", VECTOR),
    }


def linear_links(
    ours: str, theirs: str, inputs: int = 1, part: Part = Part(), transposed: bool = True
) -> Links:
    """Maps our matrix `ours`, and its bias if it has one, to the Hugging Face layer `theirs`.

    `inputs` is how many of our leading dimensions a product sums over. `part` is the matrix's place
    where their layer joins several of ours. PyTorch's own layers are `transposed`: [outputs,
    inputs].
    """
    return {
        ours: Link(f"{theirs}.weight", inputs, transposed, part),
        f"{ours}_bias": Link(f"{theirs}.bias", VECTOR, part=part),
    }
