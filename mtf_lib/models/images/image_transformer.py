"""The Image Transformer (Parmar et al., 2018): each value of an image from those before it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.microbatches import Batch
from mtf_lib.core.variables import scope
from mtf_lib.data.features import IMAGE, LABEL, SOURCE
from mtf_lib.interfaces.decoder import Decoder, Prompts
from mtf_lib.layers.attention.image import TileAttention
from mtf_lib.layers.context import Context, EncoderOutput, Report, State, Tokens, as_memory
from mtf_lib.layers.embedding import Embedding
from mtf_lib.layers.feed_forward import FeedForward
from mtf_lib.layers.linear import linear
from mtf_lib.layers.losses import cross_entropy
from mtf_lib.layers.pixels import LEVELS, LogisticMixture
from mtf_lib.layers.stack import Cache, StackOutput
from mtf_lib.models.bases.cached_decoder import changing_tensors, with_tensors
from mtf_lib.models.bases.forward_pass import Pass
from mtf_lib.models.bases.image_model import ImageModel
from mtf_lib.models.transformers.transformer import CheckedStack
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Count, InstanceOf

# Stands before the first value. Its embedding is zeros.
START = -1


def _tokens_at(index: mtf.Tensor) -> Tokens:
    """The segment and position that attention needs, for the pixel values at `index` of an image.

    An image is one example with no padding, so the segment is 1 and the position is the index.
    """
    return Tokens(mtf.ones_like(index), index, index)


@dataclass(frozen=True, kw_only=True)
class ImageTransformer(ImageModel):
    """A generative model of images. Values come row by row, and within a pixel colour by colour.

    Attributes:
        conditional: Every value is also given the image's class.
        encoder: If set, it reads a source image of `source_size`, to which the decoder's
            `CrossAttention` attends.
        source_size: The size of a source image: one number, or rows and columns.
        mixture: Gives each value's distribution, in the place of a softmax over its levels.
    """

    d_model: Count
    decoder: CheckedStack
    conditional: bool = False
    encoder: CheckedStack | None = None
    source_size: int | Sequence[int] | None = None
    mixture: Annotated[LogisticMixture, InstanceOf(LogisticMixture)] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.encoder is None) != (self.source_size is None):
            raise UserError(
                "ImageTransformer.encoder and ImageTransformer.source_size go together."
            )

    @property
    def reads_labels(self) -> bool:
        """Whether its examples need labels, which only a model conditioned on the class does."""
        return self.conditional

    @property
    def grid(self) -> tuple[mtf.Dimension, mtf.Dimension]:
        """The rows and columns in which the values stand. Each colour has a column of its own."""
        rows, columns = self.size
        return mtf.Dimension("rows", rows), mtf.Dimension("columns", columns * self.colors)

    def _embed(self, table: str, rows: mtf.Dimension, ids: mtf.Tensor) -> mtf.Tensor:
        """The vectors of `ids`, from the table of that name.

        `rows` is the table's dimension that `ids` index.
        """
        return Embedding(table, rows, mtf.Dimension("d_model", self.d_model)).look_up(ids)

    def encode(self, source: mtf.Tensor, training: bool) -> tuple[EncoderOutput, Report]:
        """What the decoder attends to, for the values of some sources, and the layers' report."""
        assert self.encoder
        batch, *dims = source.shape
        length = mtf.Dimension("length", mtf.Shape(dims).size)
        ids = mtf.reshape(source, [batch, length])
        forward = Pass.over(mtf.ones_like(ids), ids.graph.random if training else None)
        places = mtf.Dimension("max_length", length.size)
        x = self._embed("embedding", LEVELS, ids)
        x += self._embed("encoder/positions", places, ops.indices(ids.mesh, length))
        hidden = forward.apply("encoder", self.encoder, mtf.cast(x, self.dtype))
        return EncoderOutput(hidden, forward.context.memory.segment), forward.report

    def _hidden_states(
        self, previous: mtf.Tensor, label: mtf.Tensor | None, context: Context, cache: Cache = ()
    ) -> StackOutput:
        """The decoder's result at `context.tokens`, from the `previous` value of each."""
        rows, columns = self.grid
        x = self._embed("embedding", LEVELS, previous)
        if label is not None:
            x += self._embed("labels", mtf.Dimension("labels", len(self.class_names)), label)
        with scope("decoder"):
            row = mtf.floordiv(context.tokens.index, columns.size)
            column = mtf.mod(context.tokens.index, columns.size)
            x += self._embed("rows", mtf.Dimension("max_length", rows.size), row)
            x += self._embed("columns", mtf.Dimension("max_length", columns.size), column)
            return self.decoder(mtf.cast(x, self.dtype), context, cache)

    def _output_layer(self, hidden: mtf.Tensor) -> mtf.Tensor:
        """The logits of all the levels."""
        if self.mixture:
            return self.mixture.log_probabilities(hidden, ops.indices(hidden.mesh, LEVELS))
        with hidden.graph.declaring(gives_logits=True):
            return linear(hidden, "output", [hidden.shape[-1]], [LEVELS], use_bias=True)

    def logits(
        self, previous: mtf.Tensor, label: mtf.Tensor | None, context: Context, cache: Cache = ()
    ) -> StackOutput:
        """The logits of the pixel values at `context.tokens`, from the `previous` value of each.

        A value is one colour of one pixel, from 0 to 255. `label` is the class to condition on, if
        any, and `cache` the layers' decoding state. The logits are the result's `value`.
        """
        hidden = self._hidden_states(previous, label, context, cache)
        return replace(hidden, value=self._output_layer(hidden.value))

    def context(self, index: mtf.Tensor, training: bool, cache_size: int | None = None) -> Context:
        """What the layers need for a pass over the pixel values at `index`: positions and dropout.

        `index` counts an image's values in raster order. With `cache_size`, the layers return
        caches for decoding that many values.
        """
        tokens = memory = _tokens_at(index)
        if "length" in index.shape.dimension_names:
            memory = tokens.mapped(as_memory, as_memory(index))
        random = index.graph.random if training else None
        return Context(tokens, memory, random, cache_size, grid=self.grid)

    def _value_dimensions(self) -> list[mtf.Dimension]:
        """The dimensions that index an image's pixel values inside the stack of layers.

        If all attention is within local tiles, they are rows and columns, which a layout can split.
        Otherwise the image is flattened to one `length`.
        """
        if all(isinstance(x, TileAttention | FeedForward) for x in self.decoder.sublayers):
            return list(self.grid)
        return [mtf.Dimension("length", mtf.Shape(self.grid).size)]

    def _read(
        self, batch: Batch, training: bool, through: Callable[..., StackOutput]
    ) -> tuple[StackOutput, mtf.Tensor]:
        """For each value of the images, its `logits` or `_hidden_states`. And those values."""
        image = batch[IMAGE]
        rows, columns = self.grid
        values = mtf.reshape(image, [image.shape[0], rows, columns])
        row = ops.indices(image.mesh, rows)
        column = ops.indices(image.mesh, columns)
        left = mtf.shift(values, 1, columns, wrap=True)
        end_of_last_row = ops.select(mtf.greater(row, 0), mtf.shift(left, 1, rows, False), START)
        previous = ops.select(mtf.greater(column, 0), left, end_of_last_row)

        places = self._value_dimensions()
        index = mtf.reshape(mtf.add(row * columns.size, column, self.grid), places)
        previous = mtf.reshape(previous, [image.shape[0], *places])
        values = mtf.reshape(values, [image.shape[0], *places])
        label = batch[LABEL] if self.conditional else None
        encoded, report = self.encode(batch[SOURCE], training) if self.encoder else (None, Report())
        context = replace(self.context(index, training), encoded=encoded)
        output = through(previous, label, context)
        return replace(output, report=report | output.report), values

    def logits_and_values(self, batch: Batch, training: bool) -> tuple[StackOutput, mtf.Tensor]:
        """The logits of every value of a batch's images, and those values.

        A value is one colour of one pixel, predicted from those before it in raster order. The
        values are the targets for the logits.
        """
        return self._read(batch, training, self.logits)

    def loss_and_report(self, batch: Batch, training: bool) -> tuple[Batch, Report]:
        """The cross-entropy of the images' values, in nats and in bits, and the layers' report."""
        if self.mixture:  # It needs no logits of the other levels.
            output, values = self._read(batch, training, self._hidden_states)
            nats = -self.mixture.log_probabilities(output.value, values)
        else:
            output, values = self.logits_and_values(batch, training)
            nats = cross_entropy(output.value, values, LEVELS.size).objective
        return {"loss": nats, "bits_per_dim": nats / math.log(2)}, output.report

    def loss(self, batch: Batch, training: bool) -> Batch:
        """The cross-entropy of each pixel value: 'loss' in nats, and 'bits_per_dim' in bits."""
        figures, _ = self.loss_and_report(batch, training)
        return figures

    def make_decoder(self) -> Decoder:
        """A decoder that generates an image one value at a time."""
        return _ImageDecoder(self)


class _ImageDecoder(Decoder):
    """Generates an image's values. A prompt is the number of its class, and any source's values."""

    whole_dimensions = ("length", "rows", "columns")

    def __init__(self, model: ImageTransformer) -> None:
        self._model = model
        self._size = mtf.Shape(model.grid).size

    def prefill(self, prompts: Prompts) -> tuple[mtf.Tensor, State]:
        """The logits of the first value, and caches with room for the whole image.

        A value is one colour of one pixel. Only a conditional model reads the class.
        """
        mesh = prompts.ids.mesh
        first = mtf.slice(prompts.ids, 0, 1, "length")
        _, length = first.shape
        self._label = ops.last(first, length) if self._model.conditional else None
        self._encoded = None
        if self._model.encoder:
            source = mtf.slice(prompts.ids, 1, prompts.ids.shape[-1].size - 1, "length")
            self._encoded, _ = self._model.encode(source, training=False)
        self._memory = _tokens_at(ops.indices(mesh, mtf.Dimension("memory_length", self._size)))
        start = mtf.broadcast(mtf.constant(mesh, START, dtype=tf.int32), first.shape)
        context = self._model.context(ops.indices(mesh, length), False, self._size)
        context = replace(context, encoded=self._encoded)
        logits = self._model.logits(start, self._label, context)
        self._first_cache = logits.cache
        return ops.last(logits.value, length), changing_tensors(logits.cache)

    def step(
        self, token: mtf.Tensor, generated: mtf.Tensor, state: State
    ) -> tuple[mtf.Tensor, State]:
        """Reads the newest pixel value, `token`. Gives the next one's logits, and the new caches.

        `generated` counts the values so far, and `state` holds the layers' caches.
        """
        grid = self._model.grid
        context = Context(_tokens_at(generated), self._memory, cache_size=self._size, grid=grid)
        context = replace(context, encoded=self._encoded)
        cache = with_tensors(self._first_cache, state)
        logits = self._model.logits(token, self._label, context, cache)
        return logits.value, changing_tensors(logits.cache)
