"""Attention in which a block of causal queries is not multiplied by the keys that it cannot see.

Its gradient is written out, since the automatic one makes more passes over the weights. The query
heads that share a head of keys and values form a group. Within this module, the dimensions are:

    queries and outputs   [rows, groups, queries, heads of a group, d_kv]
    keys and values       [rows, groups, keys, d_kv]
    logits and weights    [rows, groups, queries, heads of a group, keys]
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from mtf_lib.runners.xla import cpu_products

_LEAST_BLOCK_LENGTH = 64
# Each block is code of its own, which takes time to compile.
_MOST_BLOCKS = 4
_MOST_WINDOWED_BLOCKS = 32

# Axes of a product's left operand, and the matching axes of its right one.
_AxisPairs = tuple[list[int], list[int]]
_ROWS_AND_GROUPS: _AxisPairs = [0, 1], [0, 1]
_OVER_D_KV: _AxisPairs = [4], [3]
_OVER_KEYS: _AxisPairs = [4], [2]
_OVER_QUERIES_AND_HEADS: _AxisPairs = [2, 3], [2, 3]


class _BlockResult(NamedTuple):
    """The forward pass of one block of queries. Its softmax is `weights * normalizer`."""

    weights: jax.Array
    normalizer: jax.Array
    output: jax.Array
    # Under a soft cap, the derivative of each capped logit.
    cap_slope: jax.Array | None


class _Residuals(NamedTuple):
    """What the forward pass keeps for the backward pass."""

    queries: jax.Array
    keys: jax.Array
    values: jax.Array
    blocks: list[_BlockResult]


def _block_spans(length: int, causal: bool, window: int | None) -> Iterator[tuple[slice, slice]]:
    """Cuts a sequence into blocks of queries, which skip later keys and those beyond a `window`.

    Yields the positions of each block's queries, and those of the keys that they may see.
    """
    size = max(math.ceil(length / _MOST_BLOCKS), _LEAST_BLOCK_LENGTH) if causal else length
    if window:  # A larger block would mostly compute logits that the window hides.
        size = min(
            size, max(window, math.ceil(length / _MOST_WINDOWED_BLOCKS), _LEAST_BLOCK_LENGTH)
        )
    for start in range(0, length, size):
        stop = min(start + size, length)
        first_key = max(start - window, 0) if window else 0
        yield slice(start, stop), slice(first_key, stop)


def _product(x: jax.Array, y: jax.Array, summed: _AxisPairs, on_cpu: bool) -> jax.Array:
    """A float32 matrix product, batched over the first two axes: rows, and groups of heads.

    `summed` holds the axes of `x` to sum over, and the matching axes of `y`.
    """
    if on_cpu:
        return cpu_products.product(x, y, summed, _ROWS_AND_GROUPS)
    return lax.dot_general(x, y, (summed, _ROWS_AND_GROUPS), preferred_element_type=jnp.float32)


def _group_heads(x: jax.Array, groups: int) -> jax.Array:
    """From [rows, length, heads, d_kv] to [rows, groups, length, heads of a group, d_kv].

    A group is the query heads that share one head of keys and values.
    """
    rows, length, _, d_kv = x.shape
    return x.reshape(rows, length, groups, -1, d_kv).swapaxes(1, 2)


def _join_blocks(blocks: list[jax.Array], like: jax.Array) -> jax.Array:
    """Joins blocks of queries into [rows, length, heads, d_kv], the shape and type of `like`."""
    return jnp.concatenate(blocks, 2).swapaxes(1, 2).reshape(like.shape).astype(like.dtype)


def _forward(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segment: jax.Array,
    causal: bool,
    window: int | None,
    cap: float | None,
    on_cpu: bool,
) -> tuple[jax.Array, _Residuals]:
    """Attention for a block of queries at a time: the output, and what the backward pass needs.

    `query`, `key` and `value` are [rows, length, heads, d_kv]. `segment` is [rows, length], and
    numbers the sequences packed into a row: a query sees only the keys of its own.
    """
    _, length, groups, _ = key.shape
    position = jnp.arange(length)
    queries = _group_heads(query, groups)
    keys = key.swapaxes(1, 2)
    values = value.swapaxes(1, 2)
    blocks = []
    for query_span, key_span in _block_spans(length, causal, window):
        mask = segment[:, query_span, None] == segment[:, None, key_span]
        if causal:
            mask &= position[query_span, None] >= position[key_span]
        if window:
            mask &= position[query_span, None] - position[key_span] < window
        logits = _product(queries[:, :, query_span], keys[:, :, key_span], _OVER_D_KV, on_cpu)
        cap_slope = None
        if cap is not None:
            share_of_cap = jnp.tanh(logits / cap)
            logits = share_of_cap * cap
            cap_slope = 1 - share_of_cap**2
        logits = jnp.where(mask[:, None, :, None], logits, -jnp.inf)
        weights = jnp.exp(logits - logits.max(-1, keepdims=True))
        if on_cpu:  # Each reader of the weights would otherwise compute them again.
            weights = lax.optimization_barrier(weights)
        normalizer = 1 / weights.sum(-1, keepdims=True)
        weights = weights.astype(value.dtype)
        output = _product(weights, values[:, :, key_span], _OVER_KEYS, on_cpu) * normalizer
        blocks.append(_BlockResult(weights, normalizer, output, cap_slope))
    outputs = [block.output for block in blocks]
    return _join_blocks(outputs, like=query), _Residuals(queries, keys, values, blocks)


def _sum_over_blocks(terms: list[jax.Array], key_spans: list[slice]) -> jax.Array:
    """Adds up what each block of queries gives to attention's gradient of the keys, or values.

    Each term is [rows, groups, d_kv, keys], for the keys in its entry of `key_spans`. The sum is
    [rows, keys, groups, d_kv]. It is made in place: on some CPUs a stack is slow to sum, and on
    others so are additions that get fused into the transpose after them.
    """
    *earlier_terms, total = terms
    if key_spans[-1].start:
        total = jnp.pad(total, [(0, 0), (0, 0), (0, 0), (key_spans[-1].start, 0)])
    for term, span in zip(earlier_terms, key_spans, strict=False):
        updated = total[..., span] + term
        total = lax.dynamic_update_slice_in_dim(total, updated, start_index=span.start, axis=3)
    return total.transpose(0, 3, 1, 2)


def _backward(
    causal: bool,
    window: int | None,
    cap: float | None,
    on_cpu: bool,
    residuals: _Residuals,
    d_output: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array, None]:
    """The backward pass of attention in blocks: the gradients of query, key and value.

    `residuals` is what the forward pass kept. The last result, None, is for the segment ids.
    """
    queries, keys, values, blocks = residuals
    _, groups, length, _ = keys.shape
    dtype = d_output.dtype
    d_outputs = _group_heads(d_output, groups)
    d_query_blocks = []
    d_key_terms = []
    d_value_terms = []
    spans = list(_block_spans(length, causal, window))
    for (query_span, key_span), block in zip(spans, blocks, strict=True):
        # The normalizer goes onto this gradient, which is smaller than the weights.
        d_block = d_outputs[:, :, query_span] * block.normalizer
        # A softmax p has d_logits = p * (d_p - sum(p * d_p)). That sum is d_output . output.
        mean = (d_block * block.output).sum(-1, keepdims=True)
        d_block = d_block.astype(dtype)
        d_weights = _product(d_block, values[:, :, key_span], _OVER_D_KV, on_cpu)
        d_logits = block.weights * (d_weights - mean)
        if block.cap_slope is not None:
            d_logits *= block.cap_slope
        d_logits = d_logits.astype(dtype)
        d_query_blocks.append(_product(d_logits, keys[:, :, key_span], _OVER_KEYS, on_cpu))
        block_queries = queries[:, :, query_span]
        d_key_terms.append(_product(block_queries, d_logits, _OVER_QUERIES_AND_HEADS, on_cpu))
        d_value_terms.append(_product(d_block, block.weights, _OVER_QUERIES_AND_HEADS, on_cpu))
    key_spans = [key_span for _, key_span in spans]
    d_key = _sum_over_blocks(d_key_terms, key_spans).astype(dtype)
    d_value = _sum_over_blocks(d_value_terms, key_spans).astype(dtype)
    d_query = _join_blocks(d_query_blocks, like=d_output)
    return d_query, d_key, d_value, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5, 6, 7))
def in_blocks(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segment: jax.Array,
    causal: bool,
    window: int | None = None,
    cap: float | None = None,
    on_cpu: bool = False,
) -> jax.Array:
    """Attention within segments, computed for a block of queries at a time, on any platform.

    `segment` is [rows, length]. The other inputs and the result are [rows, length, heads, d_kv]. A
    segment is one of the sequences packed into a row, and a query sees only its own segment's keys.
    With a `window` it sees only that many, up to its own. `cap` is a soft cap on the logits.
    """
    output, _ = _forward(query, key, value, segment, causal, window, cap, on_cpu)
    return output


in_blocks.defvjp(_forward, _backward)
