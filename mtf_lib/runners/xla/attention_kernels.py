"""Attention within segments: cuDNN or Triton on a GPU, splash on a TPU, and else blocks.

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
from mtf_lib.runners.xla.fallbacks import is_ampere_or_later, report_fallback

_TPU_BLOCK_SIZES = (512, 256, 128)
_TRITON_BLOCK = 64
# Blocks of wider heads would not fit in a GPU's shared memory.
_TRITON_HEAD_BYTES = 512
# cuDNN takes the segments as a mask of [length, length], whose gradient JAX computed up to 0.11.0.
_LONGEST_MASKED_ROW = 4096 if jax.__version_info__ >= (0, 11, 1) else 1024

_QUADRATIC = "Memory grows with the square of the length"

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
    if cap is not None or query.dtype != jnp.bfloat16:
        raise NotImplementedError("cuDNN's needs bfloat16, and has no soft cap")
    mask = (segment[:, :, None] == segment[:, None])[:, None]
    if window:
        index = jnp.arange(segment.shape[1])
        mask &= index[:, None] - index < window
    return jax.nn.dot_product_attention(
        query, key, value, mask=mask, scale=1.0, is_causal=causal, implementation="cudnn"
    )


def by_triton(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segment: jax.Array,
    causal: bool,
    window: int | None = None,
    cap: float | None = None,
    interpret: bool = False,
) -> jax.Array:
    """Attention by Pallas's kernel for GPUs, with no mask. With `interpret`, a CPU runs it."""
    from jax.experimental.pallas.ops.gpu import attention as flash  # It is slow to import.

    _, length, heads, d_kv = query.shape
    if cap is not None or (window and window < length):
        raise NotImplementedError("Triton's has no soft cap and no window")
    widest = _TRITON_HEAD_BYTES // query.dtype.itemsize
    if length % _TRITON_BLOCK or not 16 <= d_kv <= widest:
        raise NotImplementedError(
            f"Triton's needs a length that {_TRITON_BLOCK} divides, and a d_kv from 16 to {widest}"
        )
    key, value = (jnp.repeat(x, heads // x.shape[2], axis=2) for x in (key, value))
    blocks = flash.BlockSizes(_TRITON_BLOCK, _TRITON_BLOCK, *[_TRITON_BLOCK // 2] * 4)
    return flash.mha(
        query, key, value, segment, causal=causal, block_sizes=blocks, interpret=interpret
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
    if length % min(_TPU_BLOCK_SIZES):
        raise NotImplementedError(f"it needs a length that {min(_TPU_BLOCK_SIZES)} divides")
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


def _refusal(
    kernel: _Kernel,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segment: jax.Array,
    rule: dict[str, Any],
) -> str | None:
    """Why a kernel refuses these sizes or the keywords `rule`, if it does."""

    def forward(
        query: jax.Array, key: jax.Array, value: jax.Array, segment: jax.Array
    ) -> jax.Array:
        output, _ = _with_backward(kernel, query, key, value, segment, rule)
        return output

    try:
        jax.eval_shape(forward, query, key, value, segment)
    except (NotImplementedError, RuntimeError, ImportError, AttributeError) as error:
        return str(error).partition("\n")[0].rstrip(".")
    return None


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
    kernels: list[_Kernel] = []
    if platform == "tpu":
        kernels = [by_splash]
    elif platform == "cuda" and is_ampere_or_later():
        kernels = [by_cudnn, by_triton] if length <= _LONGEST_MASKED_ROW else [by_triton, by_cudnn]
    causes: list[str] = []
    for kernel in kernels:
        cause = _refusal(kernel, query, key, value, segment, rule)
        if cause is None:
            if kernel is by_cudnn and causes:
                report_fallback("Attention without a mask", causes[0], _QUADRATIC)
            return kernel
        causes.append(cause)
    if platform != "cpu":
        cause = "; ".join(causes) or "this device has none"
        report_fallback("The fused attention kernel", cause, _QUADRATIC)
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
