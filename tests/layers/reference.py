"""Stacks with any residual connection and any setting of attention, in NumPy, for one example."""

import numpy as np

from mtf_lib import parts
from tests import formulas
from tests.formulas import norm, under


def attention(x, memory, w, layer, visible, bias=0):
    """`bias` is [queries, keys, heads]."""

    def project(y, name, size):
        flat = y @ w[name].reshape(y.shape[1], -1) + np.ravel(w.get(f"{name}_bias", 0))
        return flat.reshape(len(y), flat.shape[1] // size, size)

    queries = project(x, "query", layer.d_kv)
    keys = project(memory, "key", layer.d_kv)
    values = project(memory, "value", layer.d_value or layer.d_kv)
    bias = np.broadcast_to(bias, (len(x), len(memory), layer.num_heads))
    heads = []
    for head in range(layer.num_heads):
        group = head * keys.shape[1] // layer.num_heads
        query, key = queries[:, head], keys[:, group]
        if layer.qk_norm:
            query, key = norm(query, under(w, "query_norm/")), norm(key, under(w, "key_norm/"))
        if getattr(layer, "rotary", None):
            query, key = (formulas.rotate(y, layer.rotary.base) for y in (query, key))
        logits = query @ key.T / (np.sqrt(layer.d_kv) if layer.scale_logits else 1)
        if layer.soft_cap:
            logits = layer.soft_cap * np.tanh(logits / layer.soft_cap)
        weights = np.exp(logits + bias[..., head]) * visible
        weights /= weights.sum(-1, keepdims=True) + layer.extra_logit
        heads.append(weights @ values[:, group])
    return np.concatenate(heads, -1) @ w["output"].reshape(-1, x.shape[1]) + w.get("output_bias", 0)


def sublayer(x, layer, w, stack_weights, encoded):
    """In a decoder."""
    index = np.arange(len(x))
    if isinstance(layer, parts.FeedForward):
        return formulas.feed_forward(x, w, layer)
    if isinstance(layer, parts.CrossAttention):
        return attention(x, encoded, w, layer, True)
    if isinstance(layer, parts.CompressedAttention):
        ends = index[layer.factor - 1 :: layer.factor]
        pools = x[: len(ends) * layer.factor].reshape(-1, layer.factor, x.shape[1]).mean(1)
        return attention(x, pools, w, layer, ends <= index[:, None])
    offset, bias = index - index[:, None], 0
    if layer.relative:
        buckets = np.vectorize(formulas.bucket)(offset, layer.relative, False)
        bias = stack_weights["relative_positions"][buckets].reshape(len(x), len(x), -1)
    visible = (offset <= 0) & (offset > -getattr(layer, "radius", np.inf))
    return attention(x, x, w, layer, visible, bias)


def connected(x, block, entry, w, stack_weights, encoded):
    def f(y):
        if not isinstance(entry, list):
            return sublayer(y, entry, w, stack_weights, encoded)
        return sum(
            sublayer(y, layer, under(w, f"branch_{number}/"), stack_weights, encoded)
            for number, layer in enumerate(entry)
        )

    if block.residual == parts.PostNorm():
        return norm(x + f(x), under(w, "norm/"))
    y = f(norm(x, under(w, "norm/")))
    return x + (norm(y, under(w, "post_norm/")) if block.residual == parts.Sandwich() else y)


def through(x, blocks, weights, encoded=None, final_norm=True):
    for number, block in enumerate(blocks):
        for name, entry in block.sublayers:
            w = under(weights, f"block_{number}/{name}/")
            x = connected(x, block, entry, w, weights, encoded)
    return norm(x, under(weights, "final_norm/")) if final_norm else x
