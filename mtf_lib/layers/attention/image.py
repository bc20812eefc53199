"""Attention to the neighbouring blocks or tiles of an image (Parmar et al., 2018)."""

from collections.abc import Sequence
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.halos import with_halo
from mtf_lib.layers.attention.local import NearbyAttention
from mtf_lib.layers.context import Context, State
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import UserError


def _grid(layer: NearbyAttention, context: Context) -> list[mtf.Dimension]:
    if context.grid is None:
        raise UserError(
            f"{type(layer).__name__} belongs in an ImageTransformer. For text, use LocalAttention."
        )
    return list(context.grid)


@dataclass(frozen=True, kw_only=True)
class BlockAttention(NearbyAttention):
    """An image's values stand in blocks of `size`. Each sees its own block and the one before."""

    size: int = 128

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("BlockAttention.size", self.size)

    def _is_near(self, query: tf.Tensor, key: tf.Tensor, context: Context) -> tf.Tensor:
        _grid(self, context)
        return key // self.size >= query // self.size - 1

    def _reach(self, context: Context) -> int:
        return 2 * self.size

    def _rows(self, query: mtf.Tensor, kv: State, context: Context) -> mtf.Tensor:
        (length,) = context.tokens.index.shape
        if length.size % self.size or length.size <= 2 * self.size:
            return super()._rows(query, kv, context)
        return self._in_blocks(query, kv, context, self.size, self.size, 0)


@dataclass(frozen=True, kw_only=True)
class TileAttention(NearbyAttention):
    """Each value sees what comes before it in its own tile and in those that touch it.

    Attributes:
        size: The rows and columns of a tile. Each colour of a pixel has a column of its own.
    """

    size: Sequence[int] = (16, 16)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.size, list | tuple) or len(self.size) != 2:
            raise UserError(f"TileAttention.size takes rows and columns, not {self.size!r}.")
        for size in self.size:
            check_count("Each of TileAttention.size", size)

    def _is_near(self, query: tf.Tensor, key: tf.Tensor, context: Context) -> tf.Tensor:
        width, (high, wide) = _grid(self, context)[1].size, self.size
        down = query // width // high - key // width // high
        across = query % width // wide - key % width // wide
        return (down <= 1) & (tf.abs(across) <= 1)

    def _reach(self, context: Context) -> int:
        return 2 * self.size[0] * _grid(self, context)[1].size

    def _rows(self, query: mtf.Tensor, kv: State, context: Context) -> mtf.Tensor:
        grid, places = _grid(self, context), context.tokens.index.shape
        if places.size < mtf.Shape(grid).size:  # The start of decoding.
            return super()._rows(query, kv, context)
        if any(dim.size % size for dim, size in zip(grid, self.size, strict=True)):
            raise UserError(
                f"TileAttention.size, {list(self.size)}, must divide the image's {grid[0].size} "
                f"rows and its {grid[1].size} columns, counting each colour as one."
            )
        high, wide = map(mtf.Dimension, ("_tile_rows", "_tile_columns"), self.size)
        rows = mtf.Dimension("rows", grid[0].size // high.size)
        columns = mtf.Dimension("columns", grid[1].size // wide.size)
        near = mtf.Dimension("memory_length", 2 * high.size * 3 * wide.size)

        def in_tiles(x: mtf.Tensor) -> mtf.Tensor:
            return mtf.replace_dimensions(x, places.dims, [rows, high, columns, wide])

        def around(x: mtf.Tensor, leading: Sequence[mtf.Dimension] = ()) -> mtf.Tensor:
            """The tiles below come later, so they are left out."""
            trailing = x.shape - places - list(leading)
            x = mtf.transpose(in_tiles(x), [*leading, rows, columns, high, wide, *trailing])
            x = with_halo(x, rows, high, high.size, 0)
            x = with_halo(x, columns, wide, wide.size, wide.size)
            return mtf.reshape(x, [*leading, rows, columns, near, *trailing])

        def by_tile(x: mtf.Tensor) -> mtf.Tensor:
            x = in_tiles(x)
            return mtf.transpose(x, list(dict.fromkeys([x.shape[0], rows, columns, *x.shape])))

        tokens = context.tokens.mapped(by_tile, by_tile(context.tokens.index))
        memory = context.tokens.mapped(around, around(context.tokens.index))
        kv = tuple(around(x, [query.shape[0], *self.kv_heads]) for x in kv)
        attended = self._read(by_tile(query), kv, context, tokens, memory)
        return mtf.reshape(mtf.transpose(attended, in_tiles(query).shape), query.shape)
