"""What every kind of attention layer shares: its settings, and the projections of its heads."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.core.variables import scope
from mtf_lib.layers.attention.attend import Bias, attend
from mtf_lib.layers.attention.key_values import HEADS, HEADS_PER_GROUP, KeyValues, head_dims
from mtf_lib.layers.attention.mask import Mask
from mtf_lib.layers.context import Context
from mtf_lib.layers.linear import linear
from mtf_lib.layers.norms import Norm
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Constraint, Count, Positive, Rate, Settings

PROJECTIONS = ("query", "key", "value", "output")


class _NamesProjections(Constraint):
    """True for all projections, False for none, or a list of their names."""

    def check(self, setting: str, value: Any) -> None:
        """Refuses a value of `setting` that is neither a bool nor a list of projections' names."""
        is_list = isinstance(value, list | tuple) and all(name in PROJECTIONS for name in value)
        if not (is_list or isinstance(value, bool)):
            names = ", ".join(map(repr, PROJECTIONS))
            raise UserError(
                f"{setting} must be True or False, or a list from {names}, not {value!r}."
            )


@dataclass(frozen=True)
class Heads(Settings):
    """The base of all attention layers.

    Attributes:
        d_kv: The size of each head's queries and keys, and by default of its values.
        num_kv_heads: None gives each query head its own keys and values. 1 is multi-query
            attention, whose one head is replicated. Otherwise each serves a group of query
            heads, and the groups are what the dimension `heads` counts and a layout splits.
        scale_logits: Divide logits by sqrt(d_kv). If false, queries start that much smaller
            instead, as in Mesh TensorFlow and T5.
        shared_kv: One projection gives both keys and values, which halves the cache.
        extra_logit: A logit of 0 joins the softmax, so that a head may attend to nothing.
        use_bias: Which projections have a bias: all, none, or those in a list.
        dropout_rate: Applies to the attention weights.
        qk_norm: Normalizes each head's queries and keys, before `scale_logits` and rotary
            positions. All the heads share one set of weights for queries, and one for keys.
        soft_cap: Logits become `soft_cap * tanh(logits / soft_cap)`, before any bias or mask.
        d_value: The size of each head's values, if it is not `d_kv`.
        logit_scale: With `scale_logits`, the factor in the place of 1 / sqrt(d_kv).
        qk_norm_across_heads: `qk_norm` takes all the heads' features as one vector, as in OLMoE.
        clip_qkv: Queries, keys and values are kept within plus and minus this, after `qk_norm`.
    """

    num_heads: Count
    d_kv: Count
    num_kv_heads: Count | None = None
    _: KW_ONLY
    scale_logits: bool = False
    shared_kv: bool = False
    extra_logit: bool = False
    use_bias: Annotated[bool | Sequence[str], _NamesProjections()] = False
    dropout_rate: Rate = 0.0
    qk_norm: Norm | None = None
    soft_cap: Positive | None = None
    d_value: Count | None = None
    logit_scale: Positive | None = None
    qk_norm_across_heads: bool = False
    clip_qkv: Positive | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_kv_heads is not None and self.num_heads % self.num_kv_heads:
            raise UserError(
                f"{type(self).__name__}.num_kv_heads ({self.num_kv_heads}) must divide "
                f"num_heads ({self.num_heads})."
            )
        if self.logit_scale is not None and not self.scale_logits:
            name = type(self).__name__
            raise UserError(f"{name}.logit_scale needs {name}.scale_logits = True.")
        if self.qk_norm_across_heads and self.qk_norm is None:
            raise UserError(f"{type(self).__name__}.qk_norm_across_heads needs a qk_norm.")
        if self.shared_kv:
            self._check_keys_can_be_values()

    def _check_keys_can_be_values(self) -> None:
        """Refuses the settings that tell keys from values, which `shared_kv` makes one tensor."""
        refusal = f"{type(self).__name__}.shared_kv cannot go with"
        if self.qk_norm is not None:
            raise UserError(f"{refusal} qk_norm, which normalizes only the keys.")
        if self._value_dim != self._key_dim:
            raise UserError(f"{refusal} a d_value ({self.d_value}) other than d_kv ({self.d_kv}).")
        if self.has_bias("key") != self.has_bias("value"):
            raise UserError(f"{refusal} a use_bias that has only one of 'key' and 'value'.")

    def has_bias(self, projection: str) -> bool:
        """Whether `use_bias` gives a bias to the projection of that name."""
        if isinstance(self.use_bias, bool):
            return self.use_bias
        return projection in self.use_bias

    @property
    def kv_heads(self) -> list[mtf.Dimension]:
        """A list of the dimension that counts key-value heads. Empty if there is only one head."""
        groups = self.num_kv_heads or self.num_heads
        return [mtf.Dimension(HEADS, groups)] if groups > 1 else []

    @property
    def query_heads(self) -> list[mtf.Dimension]:
        """The dimensions that count the heads of queries: two if they are grouped, else one."""
        groups = self.num_kv_heads or self.num_heads
        if groups in (1, self.num_heads):
            return [mtf.Dimension(HEADS, self.num_heads)]
        return [*self.kv_heads, mtf.Dimension(HEADS_PER_GROUP, self.num_heads // groups)]

    @property
    def _key_dim(self) -> mtf.Dimension:
        return mtf.Dimension("d_kv", self.d_kv)

    @property
    def _value_dim(self) -> mtf.Dimension:
        """The last dimension of values. It needs a name of its own only for a size of its own."""
        if self.d_value in (None, self.d_kv):
            return self._key_dim
        return mtf.Dimension("d_value", self.d_value)

    def _apply_qk_norm(self, x: mtf.Tensor, scope_name: str) -> mtf.Tensor:
        """Normalizes queries or keys, with weights under `scope_name`, if `qk_norm` is set."""
        if self.qk_norm is None:
            return x
        with scope(scope_name):
            if not self.qk_norm_across_heads:
                return self.qk_norm(x)
            features = mtf.Shape([*head_dims(x), x.shape[-1]])
            # Under the name of the first, they stay split as they are.
            joined = mtf.Dimension(features[0].name, features.size)
            return mtf.reshape(self.qk_norm(mtf.reshape(x, x.shape - features + joined)), x.shape)

    def _clipped(self, x: mtf.Tensor) -> mtf.Tensor:
        """Queries, keys or values, kept within plus and minus `clip_qkv` if that is set."""
        if self.clip_qkv is None:
            return x
        x = ops.select(mtf.less_equal(x, self.clip_qkv), x, self.clip_qkv)
        return ops.select(mtf.greater_equal(x, -self.clip_qkv), x, -self.clip_qkv)

    def project_query(self, x: mtf.Tensor) -> mtf.Tensor:
        """Projects [..., d_model] to queries, [..., *heads, d_kv].

        The logits' factor `1 / sqrt(d_kv)` is applied here if `scale_logits` is set. Otherwise it
        only scales the initial weights, as in T5.
        """
        scale = self.logit_scale or self.d_kv**-0.5
        gain = 1 if self.scale_logits else scale
        outputs = [*self.query_heads, self._key_dim]
        query = linear(
            x, "query", [x.shape[-1]], outputs, gain=gain, use_bias=self.has_bias("query")
        )
        query = self._clipped(self._apply_qk_norm(query, "query_norm"))
        # The scale comes last, since a norm would undo it.
        return query * scale if self.scale_logits else query

    def project_key_values(self, x: mtf.Tensor) -> KeyValues:
        """Maps [..., d_model] to keys and values of [..., heads, size]."""

        def project(name: str, size: mtf.Dimension, use_bias: bool) -> mtf.Tensor:
            return linear(x, name, [x.shape[-1]], [*self.kv_heads, size], use_bias=use_bias)

        if self.shared_kv:
            both = self._clipped(project("key_value", self._key_dim, self.has_bias("key")))
            return KeyValues(both, both)
        key = project("key", self._key_dim, self.has_bias("key"))
        value = project("value", self._value_dim, self.has_bias("value"))
        return KeyValues(self._apply_qk_norm(key, "key_norm"), value).mapped(self._clipped)

    def project_output(self, attended: mtf.Tensor, d_model: mtf.Dimension) -> mtf.Tensor:
        """Maps the heads' results, [..., *heads, size], to [..., d_model]."""
        inputs = [*self.query_heads, self._value_dim]
        return linear(attended, "output", inputs, [d_model], use_bias=self.has_bias("output"))

    def _bias(self, context: Context) -> Bias | None:
        """What this kind of layer adds to its logits, if anything."""
        return None

    @property
    def _plain_options(self) -> dict[str, Any]:
        """Those of its arguments to `attend` that neither a kernel, the ring nor pages can take."""
        return {}

    def _attend(
        self, query: mtf.Tensor, key_values: KeyValues, mask: Mask, context: Context
    ) -> mtf.Tensor:
        """Calls `attend` with this layer's settings."""
        return attend(
            query,
            key_values.key,
            key_values.value,
            mask,
            context,
            logit_cap=self.soft_cap,
            bias=self._bias(context),
            extra_logit=self.extra_logit,
            dropout_rate=self.dropout_rate,
            layer=self,
            **self._plain_options,
        )
