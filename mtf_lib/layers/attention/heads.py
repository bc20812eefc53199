"""What every kind of attention shares: its heads, their projections, and the weighted sum."""

from dataclasses import KW_ONLY, dataclass

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.layers.attention.recording import record
from mtf_lib.layers.context import Context, State, as_memory
from mtf_lib.layers.linear import linear
from mtf_lib.system.checks import check_count, check_number, check_switches
from mtf_lib.system.errors import UserError


@dataclass(frozen=True)
class Heads:
    """Settings of all attention layers.

    Attributes:
        num_kv_heads: None gives each query head its own keys and values. 1 is multi-query
            attention, whose one head is replicated. Otherwise each serves a group of query
            heads, and the groups are what the dimension `heads` counts and a layout splits.
        scale_logits: Divide logits by sqrt(d_kv). If false, queries start that much smaller
            instead, as in Mesh TensorFlow and T5.
        shared_kv: One projection gives both keys and values, which halves the cache.
        extra_logit: A logit of 0 joins the softmax, so that a head may attend to nothing.
    """

    num_heads: int
    d_kv: int
    num_kv_heads: int | None = None
    _: KW_ONLY
    scale_logits: bool = False
    shared_kv: bool = False
    extra_logit: bool = False
    use_bias: bool = False
    dropout_rate: float = 0.0

    def __post_init__(self) -> None:
        check_switches(self)
        name = type(self).__name__
        check_count(f"{name}.num_heads", self.num_heads)
        check_count(f"{name}.d_kv", self.d_kv)
        check_number(f"{name}.dropout_rate", self.dropout_rate, below=1)
        if self.num_kv_heads is not None:
            check_count(f"{name}.num_kv_heads", self.num_kv_heads)
            if self.num_heads % self.num_kv_heads:
                raise UserError(
                    f"{name}.num_kv_heads ({self.num_kv_heads}) must divide "
                    f"num_heads ({self.num_heads})."
                )

    @property
    def kv_heads(self) -> list[mtf.Dimension]:
        groups = self.num_kv_heads or self.num_heads
        return [mtf.Dimension("heads", groups)] if groups > 1 else []

    @property
    def query_heads(self) -> list[mtf.Dimension]:
        groups = self.num_kv_heads or self.num_heads
        if groups in (1, self.num_heads):
            return [mtf.Dimension("heads", self.num_heads)]
        return [*self.kv_heads, mtf.Dimension("heads_per_group", self.num_heads // groups)]

    def _project(
        self, x: mtf.Tensor, name: str, heads: list[mtf.Dimension], gain: float = 1
    ) -> mtf.Tensor:
        outputs = [*heads, mtf.Dimension("d_kv", self.d_kv)]
        return linear(x, name, [x.shape[-1]], outputs, gain=gain, use_bias=self.use_bias)

    def query(self, x: mtf.Tensor) -> mtf.Tensor:
        scale = self.d_kv**-0.5
        if self.scale_logits:
            return self._project(x, "query", self.query_heads) * scale
        return self._project(x, "query", self.query_heads, scale)

    def keys_and_values(self, x: mtf.Tensor) -> State:
        """The keys come first and the values last. If they are shared there is just one."""
        names = ["key_value"] if self.shared_kv else ["key", "value"]
        return tuple(self._project(x, name, self.kv_heads) for name in names)

    def as_memory(self, kv: State) -> State:
        """[batch, heads, memory_length, d_kv], in which each head's product is one matrix."""
        batch, *rest = kv[0].shape - self.kv_heads
        return tuple(as_memory(mtf.transpose(x, [batch, *self.kv_heads, *rest])) for x in kv)

    def attend(
        self,
        query: mtf.Tensor,
        kv: State,
        visible: mtf.Tensor,
        context: Context,
        bias: mtf.Tensor | None = None,
    ) -> mtf.Tensor:
        *leading, memory_length, d_kv = kv[0].shape
        arranged = mtf.transpose(
            query, list(dict.fromkeys([*leading, *self.query_heads, *query.shape]))
        )
        logits = ops.product(arranged, kv[0], arranged.shape - d_kv + memory_length)
        if bias is not None:
            logits += mtf.cast(bias, logits.dtype)
        weights = ops.softmax(logits, visible, self.extra_logit)
        record(self, weights)
        weights = context.dropout(weights, self.dropout_rate)
        return mtf.transpose(ops.product(weights, kv[-1], arranged.shape), query.shape)

    def output(self, attended: mtf.Tensor, d_model: mtf.Dimension) -> mtf.Tensor:
        inputs = [*self.query_heads, attended.shape[-1]]
        return linear(attended, "output", inputs, [d_model], use_bias=self.use_bias)
