"""The ways to hold a weight in fewer bits than float32, and converting arrays to and from them.

    bfloat16   values   the weight's shape
    int8       values   the weight's shape, from -127 to 127
               scales   one for each output: the shape with 1 for every input dimension
    int4       values   the last input dimension cut into [tiles, tile / 2], two values in a byte
               scales   one for each tile: [tiles, 1] in that place

A scale belongs to whole dimensions or to a fixed tile, so no layout changes a weight's value.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

FLOAT32 = "float32"
FORMATS = (FLOAT32, "bfloat16", "int8", "int4")
VALUES = "values"
SCALES = "scales"

# An int4 is stored with this added, so that it is from 0 to 15.
INT4_OFFSET = 8
# The sizes that a tile may have, the best first. With fewer, the scales would outweigh the gain.
_TILE_SIZES = range(32, 7, -2)
# A tile's extreme value is divided by each of these, and the best result is its scale. With 7 and
# 8 among them, a weight that has been int4 before is found again exactly.
_INT4_DIVISORS = (-8.0, -7.0, -7.5, -8.5, -9.0)

Index = tuple[slice, ...]


def _divide(x: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """`x` over `scales` in float32. A scale of 0 belongs to zeros, which stay so."""
    return x / np.where(scales == 0, 1, scales.astype(np.float32))


def _rounded_int4(tiles: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """The whole multiples of `scales`, from -8 to 7, that come nearest to the values of `tiles`."""
    return np.clip(np.rint(_divide(tiles, scales)), -INT4_OFFSET, INT4_OFFSET - 1)


def _best_int4_scales(tiles: np.ndarray, axis: int) -> np.ndarray:
    """For each tile along `axis`, the bfloat16 scale with which rounding loses the least."""
    highest = tiles.max(axis, keepdims=True)
    lowest = tiles.min(axis, keepdims=True)
    # A scale has a sign, so the extreme value can have the longer, negative end of the range.
    extreme = np.where(highest > -lowest, highest, lowest)
    best = np.zeros(extreme.shape, ml_dtypes.bfloat16)
    least_error = np.full(extreme.shape, np.inf, np.float32)
    for divisor in _INT4_DIVISORS:
        scales = (extreme / divisor).astype(ml_dtypes.bfloat16)
        rounded = _rounded_int4(tiles, scales) * scales.astype(np.float32)
        error = np.square(rounded - tiles).sum(axis, keepdims=True)
        best = np.where(error < least_error, scales, best)
        least_error = np.minimum(error, least_error)
    return best


@dataclass(frozen=True)
class NarrowForm:
    """How one weight is held in a narrow format, as an array of values and perhaps one of scales.

    Attributes:
        dims: The name and the size of each of the weight's dimensions.
        inputs: The names of the neighbouring dimensions that its product sums over.
    """

    format: str
    dims: tuple[tuple[str, int], ...]
    inputs: tuple[str, ...]

    @classmethod
    def choose(
        cls, format: str, dims: tuple[tuple[str, int], ...], inputs: tuple[str, ...], is_table: bool
    ) -> "NarrowForm":
        """The form of a weight under `format`. Where int4 does not suit it, that is int8.

        It does not suit a dimension with no tile, nor an embedding table, whose errors cost most.
        """
        form = cls(format, dims, inputs)
        if format == "int4" and (is_table or not form.tile_size):
            return cls("int8", dims, inputs)
        return form

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "NarrowForm":
        """The form whose fields have come back from JSON, with lists in the place of tuples."""
        dims = tuple((name, size) for name, size in record["dims"])
        return cls(record["format"], dims, tuple(record["inputs"]))

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes of the weight that it stands for."""
        return tuple(size for _, size in self.dims)

    @property
    def input_axes(self) -> tuple[int, ...]:
        """The places, among the weight's dimensions, of those that its product sums over."""
        return tuple(axis for axis, (name, _) in enumerate(self.dims) if name in self.inputs)

    @property
    def tile_axis(self) -> int:
        """The place of the dimension that int4 cuts into tiles: the last that is summed over."""
        return self.input_axes[-1]

    @property
    def tile_size(self) -> int:
        """How many int4 values share a scale: up to 32, dividing their dimension. 0 if none can."""
        return next((size for size in _TILE_SIZES if self.shape[self.tile_axis] % size == 0), 0)

    def array_names(self, weight: str) -> dict[str, str]:
        """The names of the variables that hold the weight of that name, by VALUES and SCALES."""
        names = {VALUES: f"{weight}/{self.format}"}
        if self.format != "bfloat16":
            names[SCALES] = f"{weight}/{self.format}_scales"
        return names

    def array_shape(self, part: str) -> tuple[int, ...]:
        """The sizes of the array that holds the weight's VALUES, or its SCALES."""
        sizes = list(self.shape)
        if self.format == "int4":
            tiles = sizes[self.tile_axis] // self.tile_size
            within_tile = self.tile_size // 2 if part == VALUES else 1
            sizes[self.tile_axis : self.tile_axis + 1] = tiles, within_tile
        elif part == SCALES:
            sizes = [1 if axis in self.input_axes else size for axis, size in enumerate(sizes)]
        return tuple(sizes)

    def array_dtype(self, part: str) -> str:
        """The name of the type of the array that holds the weight's VALUES, or its SCALES."""
        if part == SCALES:
            return FLOAT32 if self.format == "int8" else "bfloat16"
        return "uint8" if self.format == "int4" else self.format

    @property
    def size(self) -> int:
        """The number of values in the weight that it stands for."""
        return math.prod(self.shape)

    # A block is a part of the weight that is whole along its inputs, and so has its own scales.

    def block_around(self, index: Index) -> tuple[Index, Index]:
        """The least block with the part `index` of the weight, and the part's place there."""
        is_input = [axis in self.input_axes for axis in range(len(index))]
        pairs = list(zip(index, is_input, strict=True))
        block = tuple(slice(None) if whole else part for part, whole in pairs)
        within = tuple(part if whole else slice(None) for part, whole in pairs)
        return block, within

    def array_index(self, block: Index) -> Index:
        """Where a block of the weight is in each of the arrays that hold it."""
        if self.format != "int4":
            return block
        return (*block[: self.tile_axis], slice(None), *block[self.tile_axis :])

    def block_around_array(self, index: Index) -> tuple[Index, Index]:
        """The least block of the weight whose arrays hold `index`, and its place in those."""
        if self.format != "int4":
            return self.block_around(index)
        after_tiles = self.tile_axis + 1
        block, within = self.block_around(index[:after_tiles] + index[after_tiles + 1 :])
        return block, (*within[:after_tiles], index[after_tiles], *within[after_tiles:])

    def encode(self, block: np.ndarray) -> dict[str, np.ndarray]:
        """Rounds a float32 block of the weight to its arrays, keyed by VALUES and SCALES."""
        if self.format == "bfloat16":
            return {VALUES: block.astype(ml_dtypes.bfloat16)}
        if self.format == "int8":
            scales = np.abs(block).max(self.input_axes, keepdims=True) / np.float32(127)
            return {VALUES: np.rint(_divide(block, scales)).astype(np.int8), SCALES: scales}
        axis = self.tile_axis
        tiles = block.reshape(*block.shape[:axis], -1, self.tile_size, *block.shape[axis + 1 :])
        scales = _best_int4_scales(tiles, axis + 1)
        codes = (_rounded_int4(tiles, scales) + INT4_OFFSET).astype(np.uint8)
        # A tile's first half is in the low four bits of its bytes, and its second in the high.
        low, high = np.split(codes, 2, axis + 1)
        return {VALUES: low | high << 4, SCALES: scales}

    def decode(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        """The float32 block of a weight that its arrays, keyed by VALUES and SCALES, stand for."""
        values = arrays[VALUES]
        if self.format == "bfloat16":
            return values.astype(np.float32)
        if self.format == "int8":
            return values * arrays[SCALES]
        axis = self.tile_axis
        codes = np.concatenate([values & 15, values >> 4], axis + 1).astype(np.float32)
        tiles = (codes - INT4_OFFSET) * arrays[SCALES].astype(np.float32)
        return tiles.reshape(*tiles.shape[:axis], -1, *tiles.shape[axis + 2 :])
