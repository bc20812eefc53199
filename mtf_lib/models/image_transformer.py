"""The Image Transformer (Parmar et al., 2018): each value of an image from those before it."""

import math
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.microbatches import Batch
from mtf_lib.core.variables import scope
from mtf_lib.layers.attention.image import TileAttention
from mtf_lib.layers.context import Context, Report, Tokens, as_memory
from mtf_lib.layers.embedding import Embedding
from mtf_lib.layers.feed_forward import FeedForward
from mtf_lib.layers.linear import linear
from mtf_lib.layers.losses import cross_entropy
from mtf_lib.layers.stack import Cache, Stack, StackOutput
from mtf_lib.models.form import IMAGE, LABEL
from mtf_lib.models.image_model import ImageModel
from mtf_lib.system.checks import check_count, check_part

LEVELS = mtf.Dimension("vocab", 256)
# Stands before the first value. Its embedding is zeros.
START = -1


@dataclass(frozen=True, kw_only=True)
class ImageTransformer(ImageModel):
    """Values come row by row, and within a pixel colour by colour.

    Attributes:
        conditional: Every value is also given the image's class.
    """

    d_model: int
    decoder: Stack
    conditional: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("ImageTransformer.d_model", self.d_model)
        check_part("ImageTransformer.decoder", self.decoder, Stack)

    @property
    def reads_labels(self) -> bool:
        return self.conditional

    @property
    def grid(self) -> tuple[mtf.Dimension, mtf.Dimension]:
        rows, columns = self.size
        return mtf.Dimension("rows", rows), mtf.Dimension("columns", columns * self.colors)

    def _embedded(self, name: str, rows: mtf.Dimension, ids: mtf.Tensor) -> mtf.Tensor:
        return Embedding(name, rows, mtf.Dimension("d_model", self.d_model), 1.0).look_up(ids)

    def logits(
        self, before: mtf.Tensor, label: mtf.Tensor | None, context: Context, cache: Cache = ()
    ) -> StackOutput:
        """Those of the values at `context.tokens`, from the value that is just `before` each."""
        x, width = self._embedded("embedding", LEVELS, before), self.grid[1].size
        if label is not None:
            x += self._embedded("labels", mtf.Dimension("labels", len(self.class_names)), label)
        with scope("decoder"):
            for dim, place in zip(self.grid, (mtf.floordiv, mtf.mod), strict=True):
                table = mtf.Dimension("max_length", dim.size)
                x += self._embedded(dim.name, table, place(context.tokens.index, width))
            found = self.decoder(mtf.cast(x, tf.as_dtype(self.activation_dtype)), context, cache)
        logits = linear(found.value, "output", [x.shape[-1]], [LEVELS], use_bias=True)
        return StackOutput(logits, found.cache, found.report)

    def context(self, index: mtf.Tensor, training: bool, cache_size: int | None = None) -> Context:
        tokens = memory = Tokens(mtf.ones_like(index), index, index)
        if "length" in index.shape.dimension_names:
            memory = tokens.mapped(as_memory, as_memory(index))
        random = index.graph.random if training else None
        return Context(tokens, memory, random, cache_size, grid=self.grid)

    def _places(self) -> list[mtf.Dimension]:
        """Tiles alone need no `length`, so that the whole stack is split by rows and columns."""
        if all(isinstance(x, TileAttention | FeedForward) for x in self.decoder.sublayers):
            return list(self.grid)
        return [mtf.Dimension("length", mtf.Shape(self.grid).size)]

    def read(self, batch: Batch, training: bool) -> tuple[StackOutput, mtf.Tensor]:
        """The logits of every value, and the values."""
        image, (rows, columns), places = batch[IMAGE], self.grid, self._places()
        values = mtf.reshape(image, [image.shape[0], rows, columns])
        row, column = (ops.indices(image.mesh, dim) for dim in self.grid)
        left = mtf.shift(values, 1, columns, wrap=True)
        end_of_last_row = ops.select(mtf.greater(row, 0), mtf.shift(left, 1, rows, False), START)
        before = ops.select(mtf.greater(column, 0), left, end_of_last_row)
        index = mtf.reshape(mtf.add(row * columns.size, column, self.grid), places)
        before, values = (mtf.reshape(x, [image.shape[0], *places]) for x in (before, values))
        label = batch[LABEL] if self.conditional else None
        return self.logits(before, label, self.context(index, training)), values

    def loss_and_report(self, batch: Batch, training: bool) -> tuple[Batch, Report]:
        found, values = self.read(batch, training)
        nats = cross_entropy(found.value, values, LEVELS.size).objective
        return {"loss": nats, "bits_per_dim": nats / math.log(2)}, found.report

    def loss(self, batch: Batch, training: bool) -> Batch:
        return self.loss_and_report(batch, training)[0]
