"""What attention layers share in a step that reads the tokens of many texts side by side.

Its tensors are [batch, _tokens, ...]. Each entry of `batch` is a lane: the devices that work on
the same texts. A layer keeps no state of its own there. Its keys and values are in pages, which
stay on the devices from step to step.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.paged_attention import (
    BLOCK,
    PAGE,
    SPARE_PAGE,
    Lookup,
    PagedRule,
    attend_to_pages,
    written,
)
from mtf_lib.core.step import StepGraph
from mtf_lib.layers.attention.key_values import KeyValues, head_dims
from mtf_lib.layers.attention.mask import Mask
from mtf_lib.layers.tokens import Tokens

_PAGES = "_pages"
# Fewer tokens of one text than this are not worth a wide tile.
FEWEST_IN_A_WIDE_TILE = 4


class Tiling(NamedTuple):
    """The sizes in which tokens attend: in `rounds` of some `tiles`, of `queries` tokens each."""

    rounds: int
    tiles: int
    queries: int


@dataclass(frozen=True)
class CacheShape:
    """The sizes of each lane's cache.

    Attributes:
        texts: The most texts in one step.
        length: The most tokens of one text.
        pages: How many it has, with the spare one.
    """

    texts: int
    length: int
    pages: int

    @property
    def table_width(self) -> int:
        """The pages of the longest text, in whole blocks."""
        return -(-self.length // BLOCK) * (BLOCK // PAGE)


def tilings(tokens: int) -> list[Tiling]:
    """How a step of that many tokens attends: lone ones, and in a large step also runs of them."""
    narrow = Tiling(-(-tokens // 4), min(tokens, 4), 1)
    if tokens <= FEWEST_IN_A_WIDE_TILE:
        return [narrow]
    return [narrow, Tiling(tokens // FEWEST_IN_A_WIDE_TILE, 1, 16)]


def is_paged(key: mtf.Tensor) -> bool:
    """Whether these keys are a layer's pages."""
    return _PAGES in key.shape.dimension_names


def _lane(part: tf.Tensor, heads: int, *rest: int) -> tf.Tensor:
    """A device's [1, n, *heads, ...] as [n, heads, *rest], with a single dimension of heads."""
    return tf.reshape(part, [part.shape[1], heads, *rest])


class PagedCache:
    """The pages of a model's layers within one step, and the inputs that say whose they are.

    Inputs, with `batch` first: each token's `position`, and its `text`, which is -1 for padding;
    each text's `pages`; and `tiling_N`, as `attend_to_pages` takes them. For cross-attention there
    are also each text's `source_pages` and `source_length`.

    Attributes:
        tokens: Those of the step, along `_tokens`.
        memory: Every position of a text, along `memory_length`.
        new_pages: The layers' pages after the step, by the names of the inputs that they replace.
        new_source_pages: The same for cross-attention, in a step that encodes.
    """

    def __init__(self, graph: StepGraph, shape: CacheShape, size: int) -> None:
        """Declares the inputs for `size` tokens in each lane."""
        self._graph = graph
        self._shape = shape
        self._batch = mtf.Dimension("batch", graph.placement.ways("batch"))
        self._table_dims = self._dims(_texts=shape.texts, _table=shape.table_width)
        position = graph.input("position", self._dims(_tokens=size))
        self._text = graph.input("text", position.shape.dims)
        self._table = graph.input("pages", self._table_dims)
        self._tilings = [
            graph.input(f"tiling_{n}", self._dims(_rounds=rounds, _tiles=tiles, _queries=queries))
            for n, (rounds, tiles, queries) in enumerate(tilings(size))
        ]
        self.tokens = Tokens(mtf.to_int32(mtf.greater_equal(self._text, 0)), position, position)
        everywhere = mtf.Dimension("memory_length", shape.table_width * PAGE)
        index = ops.indices(graph.mesh, everywhere)
        self.memory = Tokens(index * 0 + 1, index, index)
        self._last_index = mtf.constant(graph.mesh, everywhere.size - 1, dtype=tf.int32)
        self._places = self._places_in(self._table, self._text, position)
        self.new_pages: dict[str, mtf.Tensor] = {}
        self.new_source_pages: dict[str, mtf.Tensor] = {}
        self._source_places: mtf.Tensor | None = None
        self._arrays = 0
        # Layers of the same shapes share these traced functions, which saves most of the lowering.
        self._attend = tf.function(attend_to_pages, autograph=False)
        self._written = tf.function(written, autograph=False)

    def _dims(self, **sizes: int) -> list[mtf.Dimension]:
        """`batch`, and then dimensions of these names and sizes."""
        return [self._batch, *(mtf.Dimension(*dim) for dim in sizes.items())]

    @staticmethod
    def _places_in(table: mtf.Tensor, text: mtf.Tensor, position: mtf.Tensor) -> mtf.Tensor:
        """Each token's place in the cache: its page times PAGE, plus its place in that page."""

        def places(table: tf.Tensor, text: tf.Tensor, position: tf.Tensor) -> tf.Tensor:
            page = tf.gather_nd(table[0], tf.stack([tf.maximum(text, 0), position // PAGE], -1))
            return tf.where(text >= 0, page, SPARE_PAGE) * PAGE + position % PAGE

        return ops.on_slices(places, [table, text, position], text.shape, tf.int32, name="places")

    @functools.cached_property
    def _source_table(self) -> mtf.Tensor:
        return self._graph.input("source_pages", self._table_dims)

    @functools.cached_property
    def _last_of_source(self) -> mtf.Tensor:
        """For each token, the position of the last one of its text's source."""
        lengths = self._graph.input("source_length", self._table_dims[:2])
        return ops.on_slices(
            lambda lengths, text: tf.gather(lengths[0], tf.maximum(text, 0)) - 1,
            [lengths, self._text],
            self._text.shape,
            tf.int32,
            name="source_length",
        )

    def encodes(self, source: Tokens) -> None:
        """Makes this the step that encodes `source`, [batch, length], one for each lane."""
        self._source_places = self._places_in(
            self._source_table, source.segment - 1, source.position
        )

    def _next_array(self, entries: mtf.Tensor) -> tuple[str, mtf.Tensor]:
        """The name and the input of the next array of pages, which holds such `entries`."""
        name = f"pages_{self._arrays}"
        self._arrays += 1
        batch, pages, page = self._dims(**{_PAGES: self._shape.pages}, _page=PAGE)
        dims = [batch, pages, *head_dims(entries), page, entries.shape[-1]]
        return name, self._graph.input(name, dims, entries.dtype)

    def _write(
        self, entries: mtf.Tensor, places: mtf.Tensor, updates: dict[str, mtf.Tensor]
    ) -> mtf.Tensor:
        """The next array of pages with `entries` at their `places`. It is noted in `updates`."""
        name, pages = self._next_array(entries)

        def write(pages: tf.Tensor, new: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
            size = new.shape[-1]
            by_head = _lane(pages, -1, PAGE, size), _lane(new, -1, size)
            return tf.reshape(self._written(*by_head, places[0]), pages.shape)

        inputs = [pages, entries, places]
        updates[name] = ops.on_slices(write, inputs, pages.shape, pages.dtype, name="write")
        return updates[name]

    def add(self, new: KeyValues) -> KeyValues:
        """A self-attention layer's pages, with the step's `new` keys and values written in."""
        return new.mapped(lambda x: self._write(x, self._places, self.new_pages))

    def of_source(self, new: KeyValues) -> KeyValues:
        """A cross-attention layer's pages. Only a step that `encodes` writes `new` into them."""
        places = self._source_places
        if places is None:
            return new.mapped(lambda x: self._next_array(x)[1])
        return new.mapped(lambda x: self._write(x, places, self.new_source_pages))

    def attend(
        self,
        query: mtf.Tensor,
        pages: KeyValues,
        mask: Mask,
        logit_cap: float | None,
        bias: Callable[[mtf.Tensor, mtf.Tensor], mtf.Tensor] | None,
        extra_logit: bool,
    ) -> mtf.Tensor:
        """Attention from [batch, _tokens, *heads, d_kv] to a layer's `pages`, as `attend` has it.

        A causal `mask` shows each token its own text up to itself, and any other its source.
        """
        rule = PagedRule(mask.window, mask.causal_window, logit_cap, extra_logit)
        if mask.causal:
            lookup = [self._text, self.tokens.position, self._table]
        else:
            lookup = [self._text, self._last_of_source, self._source_table]
        # The last position's keys are at every distance.
        biases = [bias(self._last_index, self.memory.index)] if bias else []
        groups: Sequence[Sequence[mtf.Tensor]] = lookup, self._tilings, pages.tensors, biases

        def local(query: tf.Tensor, *parts: tf.Tensor) -> tf.Tensor:
            """One device's results. `parts` are its slices of the tensors in `groups`."""
            lookup, tilings, pages, biases = tf.nest.pack_sequence_as(groups, parts)
            pages = [_lane(x, -1, PAGE, x.shape[-1]) for x in pages]
            heads = pages[0].shape[1]
            by_distance: Any = None
            if biases:
                by_key = tf.reshape(biases[0], [heads, -1, biases[0].shape[-1]])
                by_distance = tf.reverse(tf.cast(by_key, tf.float32), [-1])
            attended = self._attend(
                _lane(query, heads, -1, query.shape[-1]),
                pages,
                by_distance,
                Lookup(*(x[0] for x in lookup)),
                [x[0] for x in tilings],
                rule,
            )
            return tf.reshape(attended, [*query.shape[:-1], -1])

        d_kv = query.shape[-1]
        shape = query.shape - d_kv + pages.value.shape[-1]
        inputs = [query, *tf.nest.flatten(groups)]
        whole = [d_kv, shape[-1]]
        return ops.on_slices(local, inputs, shape, query.dtype, name="paged_product", whole=whole)
