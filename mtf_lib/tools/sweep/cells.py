"""Tensor2Tensor's space of cells, as settings of `models/nas_seq2_seq.gin`."""

from collections.abc import Iterable, Iterator

from mtf_lib.layers.cells import ACTIVATIONS, COMBINERS, LAYERS

# Among the entries of `--vary`, this stands for all those of the space.
NAME = "cells"
_BLOCKS = {"encoder": 6, "decoder": 8}
_WIDTHS = (0.25, 0.5, 1.0, 2.0, 4.0)
# It keeps its cross-attention. Half of all random decoders would otherwise never read the input.
_READS_THE_INPUT = "decoder_2_left/CellBranch"


def _any_of(name: str, values: Iterable[object]) -> str:
    return f"{name}={'|'.join(map(repr, values))}"


def cell_entries() -> Iterator[str]:
    """An entry of `--vary` for each choice of both cells."""
    for side, blocks in _BLOCKS.items():
        layers = [x for x in LAYERS if side == "decoder" or x != "cross_attention"]
        yield _any_of(f"{side}/Cell.combiner", COMBINERS)
        for number in range(1, blocks + 1):
            yield _any_of(f"{side}_{number}/CellBlock.combiner", COMBINERS)
            for hand in "left", "right":
                branch = f"{side}_{number}_{hand}/CellBranch"
                if number > 1:
                    yield _any_of(f"{branch}.state", range(number))
                if branch != _READS_THE_INPUT:
                    yield _any_of(f"{branch}.layer", layers)
                yield _any_of(f"{branch}.normalized", (True, False))
                yield _any_of(f"{branch}.width", _WIDTHS)
                yield _any_of(f"{branch}.activation", ACTIVATIONS)
