"""Attention to the neighbouring blocks or tiles of an image (Parmar et al., 2018)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.halos import with_halo
from mtf_lib.layers.attention.key_values import KeyValues, without_repeats
from mtf_lib.layers.attention.local import NearbyAttention
from mtf_lib.layers.attention.mask import Window
from mtf_lib.layers.context import Context
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Constraint, Count


def _image_grid(layer: NearbyAttention, context: Context) -> tuple[mtf.Dimension, mtf.Dimension]:
    """The rows and the columns of the image. Refuses a `layer` that is in a model of text."""
    if context.grid is None:
        raise UserError(
            f"{type(layer).__name__} belongs in an ImageTransformer. For text, use LocalAttention."
        )
    return context.grid


@dataclass(frozen=True, kw_only=True)
class BlockAttention(NearbyAttention):
    """An image's values stand in blocks of `size`. Each sees its own block and the one before.

    Attributes:
        size: The tokens of a block.
    """

    size: Count = 128

    def _window(self, context: Context) -> Window:
        """The rule that a query sees no key from before the block that precedes its own."""
        _image_grid(self, context)

        def is_near(query: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
            return key // self.size >= query // self.size - 1

        return is_near

    def _reach(self, context: Context) -> int:
        """How many of the latest tokens the decoding cache must hold: two blocks."""
        return 2 * self.size

    def _uses_blocks(self, context: Context) -> bool:
        """Whether to attend block by block: if the length is three or more whole blocks."""
        (length,) = context.tokens.index.shape
        return length.size % self.size == 0 and length.size > 2 * self.size

    def _attend_in_blocks(
        self, query: mtf.Tensor, key_values: KeyValues, context: Context
    ) -> mtf.Tensor:
        """Lets each block of queries attend to its own keys, and to those of the block before."""
        return self._attend_with_halos(
            query, key_values, context, block_size=self.size, before=self.size, after=0
        )


class _RowsAndColumns(Constraint):
    """Two whole numbers."""

    def check(self, setting: str, value: Any) -> None:
        if not isinstance(value, list | tuple) or len(value) != 2:
            raise UserError(f"{setting} takes rows and columns, not {value!r}.")
        for size in value:
            check_count(f"Each of {setting}", size)


@dataclass(frozen=True, kw_only=True)
class TileAttention(NearbyAttention):
    """Each value sees what comes before it in its own tile and in those that touch it.

    Attributes:
        size: The rows and columns of a tile. Each colour of a pixel has a column of its own.
    """

    size: Annotated[Sequence[int], _RowsAndColumns()] = (16, 16)

    def _window(self, context: Context) -> Window:
        """The rule that a query sees no key more than one tile above it, or one tile to a side."""
        _, columns = _image_grid(self, context)
        tile_height, tile_width = self.size

        def tile_row(index: tf.Tensor) -> tf.Tensor:
            return index // columns.size // tile_height

        def tile_column(index: tf.Tensor) -> tf.Tensor:
            return index % columns.size // tile_width

        def is_near(query: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
            tiles_down = tile_row(query) - tile_row(key)
            tiles_across = tile_column(query) - tile_column(key)
            return (tiles_down <= 1) & (tf.abs(tiles_across) <= 1)

        return is_near

    def _reach(self, context: Context) -> int:
        """How many of the latest tokens the decoding cache must hold: two rows of image tiles."""
        _, columns = _image_grid(self, context)
        tile_height, _ = self.size
        return 2 * tile_height * columns.size

    def _uses_blocks(self, context: Context) -> bool:
        """Whether to attend tile by tile, which needs the whole image, not a prompt's part."""
        rows, columns = _image_grid(self, context)
        return context.tokens.index.shape.size >= rows.size * columns.size

    def _count_tiles(self, context: Context) -> tuple[int, int]:
        """How many tiles the image has down and across. Refuses a size that does not divide it."""
        rows, columns = _image_grid(self, context)
        tile_height, tile_width = self.size
        if rows.size % tile_height or columns.size % tile_width:
            raise UserError(
                f"TileAttention.size, {list(self.size)}, must divide the image's {rows.size} "
                f"rows and its {columns.size} columns, counting each colour as one."
            )
        return rows.size // tile_height, columns.size // tile_width

    def _attend_in_blocks(
        self, query: mtf.Tensor, key_values: KeyValues, context: Context
    ) -> mtf.Tensor:
        """Computes 2-D local attention over an image, tile by tile, with no distant logits.

        A tile's queries attend to six tiles: their own, the one above, and those to the left and
        right of these two. The result is shaped like `query`, with the values' last dimension.
        """
        # These two count tiles, under the names by which a layout splits an image.
        rows, columns = map(mtf.Dimension, ("rows", "columns"), self._count_tiles(context))
        height, width = map(mtf.Dimension, ("_tile_rows", "_tile_columns"), self.size)
        window = mtf.Dimension("memory_length", 2 * height.size * 3 * width.size)
        image_dims = context.tokens.index.shape.dims  # Either `length`, or rows and columns.

        def in_tiles(x: mtf.Tensor) -> mtf.Tensor:
            return mtf.replace_dimensions(x, image_dims, [rows, height, columns, width])

        def tiles_first(x: mtf.Tensor) -> mtf.Tensor:
            x = in_tiles(x)
            return mtf.transpose(x, without_repeats([x.shape[0], rows, columns, *x.shape]))

        def in_windows(x: mtf.Tensor, leading: Sequence[mtf.Dimension] = ()) -> mtf.Tensor:
            """For each tile, the values of the six tiles that it sees, along one dimension."""
            trailing = x.shape - image_dims - list(leading)
            x = mtf.transpose(in_tiles(x), [*leading, rows, columns, height, width, *trailing])
            # The tiles below come later, so they are left out.
            x = with_halo(x, rows, height, height.size, 0)
            x = with_halo(x, columns, width, width.size, width.size)
            return mtf.reshape(x, [*leading, rows, columns, window, *trailing])

        queries = context.tokens.mapped(tiles_first, tiles_first(context.tokens.index))
        keys = context.tokens.mapped(in_windows, in_windows(context.tokens.index))
        mask = self._mask(queries, keys, context)
        batch, *_, d_kv = query.shape
        windows = key_values.mapped(lambda x: in_windows(x, [batch, *self.kv_heads]))
        attended = self._attend(tiles_first(query), windows, mask, context)
        d_value = attended.shape[-1]
        attended = mtf.transpose(attended, in_tiles(query).shape - d_kv + d_value)
        return mtf.reshape(attended, query.shape - d_kv + d_value)
