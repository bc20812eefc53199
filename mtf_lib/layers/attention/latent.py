"""Multi-head latent attention (DeepSeek-AI, 2024), which caches one short vector for each token."""

from dataclasses import dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.variables import scope
from mtf_lib.layers.attention.attend import attend
from mtf_lib.layers.attention.key_values import HEADS, KeyValues
from mtf_lib.layers.attention.mask import Mask
from mtf_lib.layers.attention.rotary import Rotary
from mtf_lib.layers.context import Context, GrowingState, Output, State
from mtf_lib.layers.linear import linear, matrix
from mtf_lib.layers.matrices import Matrix
from mtf_lib.layers.norms import Norm, RMSNorm
from mtf_lib.system.settings import Count, InstanceOf, Positive, Rate, Settings

_D_KV = "d_kv"
_LATENT = "_latent"


def _cut(x: mtf.Tensor, size: int) -> tuple[mtf.Tensor, mtf.Tensor]:
    """The first `size` features of [..., d_kv], and the rest."""
    first, rest = mtf.split(x, x.shape[-1], [size, x.shape[-1].size - size])
    return first, rest


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Settings):
    """Self-attention whose keys and values are expanded from one latent vector for each token.

    A query or a key is `d_kv` plain features, and then `d_rotary` that carry its position. All the
    heads share the keys' rotary features. Decoding caches only those and the latent.

    Attributes:
        d_kv: The features of each head's key that carry no position.
        d_rotary: The further features of queries and keys, which carry the position.
        d_value: The features of each head's value.
        d_latent: The size of the latent of keys and values.
        d_query_latent: If set, queries also pass through a normalized latent, of this size.
        rotary: Turns those `d_rotary` features.
        logit_scale: The default is `1 / sqrt(d_kv + d_rotary)`.
        use_bias: For the projections into the latents, and for the output.
        norm: That of the latents.
    """

    num_heads: Count
    d_kv: Count
    d_rotary: Count
    d_value: Count
    d_latent: Count
    d_query_latent: Count | None = None
    rotary: Annotated[Rotary, InstanceOf(Rotary)] = Rotary()
    logit_scale: Positive | None = None
    use_bias: bool = False
    dropout_rate: Rate = 0.0
    norm: Norm = RMSNorm()

    @property
    def _heads(self) -> mtf.Dimension:
        return mtf.Dimension(HEADS, self.num_heads)

    def __call__(self, x: mtf.Tensor, context: Context, state: State = ()) -> Output:
        """Maps [..., d_model] to the same. Its state is the cache of latents and rotary keys."""
        query = self._query(x, context.tokens.position)
        compressed = self._compress(x, context.tokens.position)
        expansion = matrix(
            x.mesh,
            "key_value",
            inputs=[mtf.Dimension(_LATENT, self.d_latent)],
            outputs=[self._heads, mtf.Dimension(_D_KV, self.d_kv + self.d_value)],
            dtype=x.dtype,
        )
        # In the cache, one vector is both the key and the value of every head.
        entries = KeyValues(compressed, compressed)
        if context.paged:
            attended = self._attend_to_cache(query, context.paged.add(entries), expansion, context)
        elif state:
            cache = KeyValues.from_tensors(state).write(entries, context.tokens.index)
            attended = self._attend_to_cache(query, cache, expansion, context)
            state = cache.tensors
        else:
            attended = self._attend_within_rows(query, compressed, expansion, context)
            if context.cache_size is not None:
                state = GrowingState(entries.as_memory().pad_to(context.cache_size).tensors)
        inputs = attended.shape.dims[-2:]
        return Output(
            linear(attended, "output", inputs, [x.shape[-1]], use_bias=self.use_bias), state
        )

    def _query(self, x: mtf.Tensor, position: mtf.Tensor) -> mtf.Tensor:
        """Projects [..., d_model] to scaled and turned queries, [..., heads, d_kv + d_rotary]."""
        if self.d_query_latent:
            latent = mtf.Dimension(_LATENT, self.d_query_latent)
            x = linear(x, "query_latent", [x.shape[-1]], [latent], use_bias=self.use_bias)
            with scope("query_norm"):
                x = self.norm(x)
        features = mtf.Dimension(_D_KV, self.d_kv + self.d_rotary)
        query = linear(x, "query", [x.shape[-1]], [self._heads, features])
        plain, turned = _cut(query * (self.logit_scale or features.size**-0.5), self.d_kv)
        return mtf.concat([plain, self.rotary(turned, position)], _D_KV)

    def _compress(self, x: mtf.Tensor, position: mtf.Tensor) -> mtf.Tensor:
        """Projects [..., d_model] to a token's normalized latent, followed by its turned key."""
        features = mtf.Dimension(_D_KV, self.d_latent + self.d_rotary)
        both = linear(x, "latent", [x.shape[-1]], [features], use_bias=self.use_bias)
        latent, turned = _cut(both, self.d_latent)
        with scope("latent_norm"):
            latent = self.norm(latent)
        return mtf.concat([latent, self.rotary(turned, position)], _D_KV)

    def _attend_within_rows(
        self, query: mtf.Tensor, compressed: mtf.Tensor, expansion: Matrix, context: Context
    ) -> mtf.Tensor:
        """Expands each token's latent into every head's key and value, and attends as usual."""
        latent, turned = _cut(compressed, self.d_latent)
        expanded = expansion.apply(mtf.rename_dimension(latent, _D_KV, _LATENT))
        plain, value = _cut(expanded, self.d_kv)
        turned = mtf.broadcast(turned, [*plain.shape.dims[:-1], turned.shape[-1]])
        key = mtf.concat([plain, turned], _D_KV)
        # The fused kernel needs one size for all three, and features of zero change no result.
        size = max(self.d_kv + self.d_rotary, self.d_value)
        query, key, value = (
            mtf.pad(y, [0, size - y.shape[-1].size], _D_KV) for y in (query, key, value)
        )
        mask = Mask(context.tokens, context.memory, context.causal, same_tokens=True)
        attended = attend(
            query, key, value, mask, context, dropout_rate=self.dropout_rate, layer=self
        )
        return mtf.slice(attended, 0, self.d_value, _D_KV)

    def _attend_to_cache(
        self, query: mtf.Tensor, cache: KeyValues, expansion: Matrix, context: Context
    ) -> mtf.Tensor:
        """Attends from one token to the cached latents, without expanding any of them.

        The queries go through the transpose of the keys' expansion instead, and the values'
        expansion is applied to the weighted mean of the latents.
        """
        to_key, to_value = _cut(expansion.as_tensor(after=query), self.d_kv)
        plain, turned = _cut(query, self.d_kv)
        leading_dims = query.shape.dims[:-1]
        in_latent = mtf.einsum([plain, to_key], [*leading_dims, to_key.shape[0]])
        query = mtf.concat([mtf.rename_dimension(in_latent, _LATENT, _D_KV), turned], _D_KV)
        mask = Mask(context.tokens, context.memory, context.causal)
        mean = attend(query, cache.key, cache.value, mask, context, layer=self)
        latent = mtf.rename_dimension(mtf.slice(mean, 0, self.d_latent, _D_KV), _D_KV, _LATENT)
        return mtf.einsum([latent, to_value], [*leading_dims, to_value.shape[-1]])
