"""Attention to a cache that is cut into pages (Kwon et al., 2023), on one device's slices.

A step's tokens come from many texts. Those of one text stand together in a tile, which reads that
text's pages a block at a time and adds up a softmax. So the work follows the texts' real lengths,
which are inputs, and not the cache's size.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from mtf_lib.compat.tensorflow import tf
from mtf_lib.core import ops

# The tokens in a page.
PAGE = 16
# The keys that a tile reads at once.
BLOCK = 64
# Padding writes to this page, and no text has it.
SPARE_PAGE = 0


@dataclass(frozen=True)
class PagedRule:
    """The settings of the attention formula that a step is compiled for.

    Attributes:
        window: Whether a key is near enough to a query, from their positions.
        reach: A query sees at most this many keys, up to its own, so earlier blocks are skipped.
    """

    window: Callable[[tf.Tensor, tf.Tensor], tf.Tensor] | None = None
    reach: int | None = None
    logit_cap: float | None = None
    extra_logit: bool = False


class Lookup(NamedTuple):
    """Where each of a step's tokens finds its keys.

    Attributes:
        text: [tokens]. Its row of `table`.
        last_key: [tokens]. The position of the last key that it sees.
        table: [texts, pages]. Each text's pages, in order.
    """

    text: tf.Tensor
    last_key: tf.Tensor
    table: tf.Tensor


def written(pages: tf.Tensor, new: tf.Tensor, place: tf.Tensor) -> tf.Tensor:
    """`pages`, [pages, heads, PAGE, size], with each token's entry of `new`, [tokens, heads, size].

    A token's `place` is its page times PAGE, plus its place in that page.
    """
    _, heads, _, size = pages.shape
    rows = ((place // PAGE * heads)[:, None] + tf.range(heads)) * PAGE + (place % PAGE)[:, None]
    # A page outlives its text. A later one gives old entries the weight 0, and 0 times NaN is NaN.
    new = tf.where(tf.math.is_finite(new), new, tf.zeros([], new.dtype))
    matrix = tf.tensor_scatter_nd_update(
        tf.reshape(pages, [-1, size]), tf.reshape(rows, [-1, 1]), tf.reshape(new, [-1, size])
    )
    return tf.reshape(matrix, pages.shape)


def _read(pages: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
    """A block for each tile, [tiles, heads, BLOCK, size], from its `wanted` pages."""
    _, heads, _, size = pages.shape
    rows = wanted[:, None, :] * heads + tf.range(heads)[:, None]
    gathered = tf.gather(tf.reshape(pages, [-1, PAGE * size]), rows)
    return tf.reshape(gathered, [wanted.shape[0], heads, BLOCK, size])


def _by_group(weights: tf.Tensor, block: tf.Tensor, transpose: bool = False) -> tf.Tensor:
    """The float32 product of [tiles, heads, group, queries, n] and a block of keys or values."""
    tiles, heads, *rows, size = weights.shape
    matrices = tf.reshape(tf.cast(weights, block.dtype), [tiles, heads, -1, size])
    product = tf.matmul(*(tf.cast(x, tf.float32) for x in (matrices, block)), transpose_b=transpose)
    return tf.reshape(product, [tiles, heads, *rows, -1])


def _attend_tiles(
    query: tf.Tensor,
    keys: tf.Tensor,
    values: tf.Tensor,
    bias: tf.Tensor | None,
    lookup: Lookup,
    tokens: tf.Tensor,
    rule: PagedRule,
) -> tf.Tensor:
    """The results for `tokens`, [tiles, queries], as [tiles, queries, heads, group, size].

    The other arguments are those of `attend_to_pages`.
    """
    is_real = tokens >= 0
    tokens = tf.maximum(tokens, 0)
    queries = tf.transpose(tf.gather(query, tokens), [0, 2, 3, 1, 4])
    last_key = tf.where(is_real, tf.gather(lookup.last_key, tokens), 0)
    tiles, pages_in_block = tokens.shape[0], BLOCK // PAGE
    table = tf.gather(lookup.table, tf.maximum(tf.gather(lookup.text, tokens[:, 0]), 0))
    table = tf.transpose(tf.reshape(table, [tiles, -1, pages_in_block]), [1, 0, 2])

    def add_block(
        block: tf.Tensor, old_peak: tf.Tensor, total: tf.Tensor, weighted: tf.Tensor
    ) -> list[tf.Tensor]:
        """Adds a block of keys to the softmax's sums, which are relative to its largest logit."""
        pages = ops.entry(table, block)
        key_block = _read(keys, pages)
        value_block = key_block if values is keys else _read(values, pages)
        key_position = block * BLOCK + tf.range(BLOCK)
        distance = last_key[..., None] - key_position
        logits = _by_group(queries, key_block, transpose=True)
        if rule.logit_cap is not None:
            logits = tf.tanh(logits / rule.logit_cap) * rule.logit_cap
        if bias is not None:
            biases = tf.gather(bias, tf.maximum(distance, 0), axis=2)
            logits += tf.transpose(biases, [2, 0, 1, 3, 4])
        visible = distance >= 0
        if rule.window is not None:
            visible &= rule.window(last_key[..., None], key_position)
        logits = tf.where(visible[:, None, None], logits, tf.float32.min)
        peak = tf.maximum(old_peak, tf.reduce_max(logits, -1, keepdims=True))
        weights = tf.exp(logits - peak)
        shrink = tf.exp(old_peak - peak)
        total = total * shrink + tf.reduce_sum(weights, -1, keepdims=True)
        return [block + 1, peak, total, weighted * shrink + _by_group(weights, value_block)]

    first_block = tf.constant(0)
    if rule.reach is not None:
        earliest = tf.reduce_min(tf.where(is_real, last_key, tf.int32.max))
        first_block = tf.maximum(earliest + 1 - rule.reach, 0) // BLOCK
    last_block = tf.reduce_max(last_key) // BLOCK
    per_query = [*queries.shape[:-1], 1]
    # The extra logit is like a first key, whose logit is 0 and whose value is zeros.
    peak = tf.fill(per_query, 0.0 if rule.extra_logit else tf.float32.min)
    total = tf.fill(per_query, float(rule.extra_logit))
    weighted = tf.zeros([*queries.shape[:-1], values.shape[-1]])
    *_, total, weighted = tf.while_loop(
        lambda block, *_: block <= last_block, add_block, [first_block, peak, total, weighted]
    )
    return tf.transpose(tf.cast(weighted / total, query.dtype), [0, 3, 1, 2, 4])


def attend_to_pages(
    query: tf.Tensor,
    key_values: list[tf.Tensor],
    bias: tf.Tensor | None,
    lookup: Lookup,
    tilings: list[tf.Tensor],
    rule: PagedRule,
) -> tf.Tensor:
    """Softmax attention for `query`, [tokens, heads, group, size]. Padding gets zeros.

    Args:
        key_values: Each [pages, heads, PAGE, size]. A lone one is both the keys and the values.
        bias: [heads, group, distance], to add to the logit of a key that is so far before.
        tilings: Each [rounds, tiles, queries], with the tokens that attend together, or -1.
            The rounds that have any come first.
    """
    keys, values = key_values[0], key_values[-1]
    count = query.shape[0]
    # Padding writes to the last row.
    results = tf.zeros([count + 1, *query.shape[1:-1], values.shape[-1]], query.dtype)
    for tiling in tilings:
        rounds = tf.reduce_sum(tf.cast(tiling[:, 0, 0] >= 0, tf.int32))

        def one_round(
            number: tf.Tensor, results: tf.Tensor, tiling: tf.Tensor = tiling
        ) -> list[tf.Tensor]:
            """Attends with the tiles of that round, and puts their results in place."""
            tokens = ops.entry(tiling, number)
            attended = _attend_tiles(query, keys, values, bias, lookup, tokens, rule)
            places = tf.where(tokens >= 0, tokens, count)[..., None]
            return [number + 1, tf.tensor_scatter_nd_update(results, places, attended)]

        _, results = tf.while_loop(
            lambda number, _, rounds=rounds: number < rounds, one_round, [tf.constant(0), results]
        )
    return results[:count]
