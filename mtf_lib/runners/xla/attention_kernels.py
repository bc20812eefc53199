"""Attention within segments: cuDNN on a GPU, splash attention on a TPU, and blocks elsewhere.

Queries, keys and values are [rows, length, heads, d_kv], and keys and values may have fewer heads.
`segment` is [rows, length], and a query sees only the keys of its own segment. No kernel scales the
logits. A causal query with a `window` sees only that many keys, up to its own, and `cap` is a soft
cap on the logits. The gradient runs the forward kernel again, which the compiler merges with the
first call.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from mtf_lib.runners.xla.blocked_attention import in_blocks
from mtf_lib.runners.xla.devices import is_ampere_or_later

_TPU_BLOCK_SIZES = (512, 256, 128)

# (query, key, value, segment, causal, window, cap) -> the output, in the shape of `query`.
_Kernel = Callable[..., jax.Array]


def by_cudnn(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segment: jax.Array,
    causal: bool,
    window: int | None = None,
    cap: float | None = None,
) -> jax.Array:
    """Attention by cuDNN's fused kernel, for NVIDIA GPUs.

    `query`, `key` and `value` are [rows, length, heads, d_kv]. `segment` is [rows, length], and
    numbers the sequences packed into a row: a query sees only the keys of its own.
    """
    if cap is not None:
        raise NotImplementedError("cuDNN has no soft cap.")
    mask = (segment[:, :, None] == segment[:, None])[:, None]
    if window:
        index = jnp.arange(segment.shape[1])
        mask &= index[:, None] - index < window
    return jax.nn.dot_product_attention(
        query, key, value, mask=mask, scale=1.0, is_causal=causal, implementation="cudnn"
    )


def by_splash(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segment: jax.Array,
    causal: bool,
    window: int | None = None,
    cap: float | None = None,
    interpret: bool = False,
) -> jax.Array:
    """Attention by the Pallas kernel for TPUs. With `interpret`, a CPU can run it.

    `query`, `key` and `value` are [rows, length, heads, d_kv]. `segment` is [rows, length], and
    numbers the sequences packed into a row: a query sees only the keys of its own.
    """
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # It is slow to import.

    _, length, heads, _ = query.shape
    block_size = next(size for size in _TPU_BLOCK_SIZES if length % size == 0)
    block_names = "q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq"
    mask: splash.Mask
    if window:
        mask = splash.LocalMask((length, length), window_size=(window - 1, 0), offset=0)
    else:
        mask = (splash.CausalMask if causal else splash.FullMask)((length, length))
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(**{f"block_{name}": block_size for name in block_names}),
        attn_logits_soft_cap=cap,
        interpret=interpret,
    )
    # The kernel takes one row at a time, as [heads, length, d_kv].
    heads_first = [x.swapaxes(1, 2) for x in (query, key, value)]
    output = jax.vmap(kernel)(*heads_first, splash.SegmentIds(segment, segment))
    return output.swapaxes(1, 2)


def _with_backward(
    kernel: _Kernel,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segment: jax.Array,
    rule: dict[str, Any],
) -> tuple[jax.Array, Callable[[jax.Array], tuple[jax.Array, ...]]]:
    """An attention kernel's output, and the function from its gradient to those of q, k and v.

    `rule` has the kernel's keywords: `causal`, and perhaps `window` and `cap`.
    """
    return jax.vjp(functools.partial(kernel, segment=segment, **rule), query, key, value)


def _supports(
    kernel: _Kernel,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segment: jax.Array,
    rule: dict[str, Any],
) -> bool:
    """Whether a kernel accepts these sizes and the keywords `rule`. Versions of JAX differ."""

    def forward(
        query: jax.Array, key: jax.Array, value: jax.Array, segment: jax.Array
    ) -> jax.Array:
        output, _ = _with_backward(kernel, query, key, value, segment, rule)
        return output

    try:
        jax.eval_shape(forward, query, key, value, segment)
    except (NotImplementedError, RuntimeError):
        return False
    return True


def _choose_kernel(
    platform: str,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segment: jax.Array,
    rule: dict[str, Any],
) -> _Kernel:
    """Picks the platform's fused attention kernel if it takes these inputs, or else plain JAX."""
    _, length, _, _ = query.shape
    fused: _Kernel | None = None
    if platform == "tpu" and length % min(_TPU_BLOCK_SIZES) == 0:
        fused = by_splash
    elif platform == "cuda" and query.dtype == jnp.bfloat16 and is_ampere_or_later():
        fused = by_cudnn
    if fused and _supports(fused, query, key, value, segment, rule):
        return fused
    return functools.partial(in_blocks, on_cpu=platform == "cpu")


def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segment: jax.Array,
    *,
    platform: str,
    **rule: Any,
) -> jax.Array:
    """softmax(query . key) . value, by the best kernel for the platform.

    `query`, `key` and `value` are [rows, length, heads, d_kv]. `segment` is [rows, length], and
    numbers the sequences packed into a row: a query sees only the keys of its own.
    """
    kernel = _choose_kernel(platform, query, key, value, segment, rule)
    # It is called just as in `attention_gradient`, so that the compiler can merge the two calls.
    output, _ = _with_backward(kernel, query, key, value, segment, rule)
    return output


def attention_gradient(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segment: jax.Array,
    d_output: jax.Array,
    *,
    platform: str,
    **rule: Any,
) -> tuple[jax.Array, ...]:
    """The gradients of query, key and value, from that of the attention's output.

    `query`, `key` and `value` are [rows, length, heads, d_kv]. `segment` is [rows, length], and
    numbers the sequences packed into a row: a query sees only the keys of its own.
    """
    kernel = _choose_kernel(platform, query, key, value, segment, rule)
    _, backward = _with_backward(kernel, query, key, value, segment, rule)
    return backward(d_output)
