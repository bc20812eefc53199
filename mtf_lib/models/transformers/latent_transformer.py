"""The Latent Transformer (Kaiser et al., 2018): a few discrete codes in turn, then all tokens."""

from dataclasses import dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.ramp import ramp
from mtf_lib.core.rows import take_along
from mtf_lib.core.variables import Normal, scope, weight
from mtf_lib.interfaces.loss import Distinct, Mean
from mtf_lib.interfaces.predictions import Predictions
from mtf_lib.layers.bottlenecks.base import Bottleneck
from mtf_lib.layers.convolution_nd import convolution
from mtf_lib.layers.linear import linear
from mtf_lib.layers.norms import LayerNorm
from mtf_lib.layers.stack import Stack
from mtf_lib.models.bases.forward_pass import Pass
from mtf_lib.models.bases.one_pass_model import OnePassModel
from mtf_lib.models.bases.pair_model import Encoded
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import InstanceOf, Whole

_MAX_CODES = 2**20


@dataclass(frozen=True, kw_only=True)
class LatentTransformer(OnePassModel):
    """Training codes each run of `2 ** halvings` targets. `prior` learns to predict those codes.

    Attributes:
        prior: A causal stack that attends to the input, as `decoder` does without causality.
        bottleneck: Turns the shortened target into discrete codes.
        halvings: How often the target's length is halved, to give that of its codes.
        warmup_steps: Over these, ever more of the decoder's inputs come from the codes, and ever
            fewer are the targets themselves.
    """

    encoder: Annotated[Stack, InstanceOf(Stack)]
    prior: Annotated[Stack, InstanceOf(Stack)]
    decoder: Annotated[Stack, InstanceOf(Stack)]
    bottleneck: Annotated[Bottleneck, InstanceOf(Bottleneck)]
    halvings: Annotated[int, Whole(most=16)] = 3
    warmup_steps: Annotated[int, Whole(least=0)] = 50_000

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < (self.bottleneck.vocab_size or 0) <= _MAX_CODES:
            raise UserError(
                f"LatentTransformer.bottleneck must be discrete, with at most {_MAX_CODES:,} codes."
            )
        if self.max_length % 2**self.halvings:
            raise UserError(
                f"With LatentTransformer.halvings = {self.halvings}, sequence_length must be a "
                f"multiple of {2**self.halvings}, not {self.max_length}."
            )

    def encode(self, ids: mtf.Tensor, forward: Pass) -> Encoded:
        """The input through the encoder."""
        x = forward.context.dropout(forward.with_positions(self.embed(ids)), self.dropout_rate)
        return Encoded(forward.apply("encoder", self.encoder, x), forward.is_real)

    def _resized(self, x: mtf.Tensor, name: str, transposed: bool) -> mtf.Tensor:
        """Halves the length, or doubles it, as often as `halvings` says."""
        d_model = x.shape[-1]
        for number in range(self.halvings):
            with scope(f"{name}/level_{number}"):
                y = convolution(mtf.relu(x), "residual", "length", d_model, 3, use_bias=True)
                x = convolution(
                    x + y, "kernel", "length", d_model, 2, stride=2, transposed=transposed
                )
                x = LayerNorm()(x)
        return x

    def _expanded(self, value: mtf.Tensor) -> mtf.Tensor:
        """From the codes' values to a vector for each token."""
        d_model = mtf.Dimension("d_model", self.d_model)
        x = linear(mtf.cast(value, self.dtype), "expander/input", [value.shape[-1]], [d_model])
        return self._resized(x, "expander", transposed=True)

    def _code_logits(self, previous: mtf.Tensor, forward: Pass) -> mtf.Tensor:
        """The logits of each code, from the number of the one before it."""
        codes = mtf.Dimension("codes", self.bottleneck.vocab_size)
        d_model = mtf.Dimension("d_model", self.d_model)
        table = weight(previous.mesh, "prior/embedding", [codes, d_model], Normal(1.0), use="table")
        x = mtf.cast(take_along(table, codes, previous), self.dtype)
        hidden = forward.apply("prior", self.prior, forward.with_positions(x))
        return linear(hidden, "prior/output", [d_model], [codes], use_bias=True, gives_logits=True)

    def reconstruct(
        self, targets: mtf.Tensor, is_target: mtf.Tensor, encoded: Encoded, forward: Pass
    ) -> mtf.Tensor:
        """Decodes the targets' own codes, and adds the losses of the bottleneck and the prior."""
        random = forward.context.random
        assert random
        embedded = self.embed(targets)
        short = self._resized(embedded, "compressor", transposed=False)
        has_target = mtf.reduce_any(is_target, reduced_dim=targets.shape[-1])
        segment = mtf.broadcast(mtf.to_int32(has_target), short.shape.dims[:2])
        is_coded = mtf.greater(segment, 0)
        with scope("bottleneck"):
            code = self.bottleneck(short, random, is_coded)
        assert code.number
        if code.penalty:
            forward.add_loss("commitment_loss", Mean.of(code.penalty, is_coded).value)
        forward.add_metric("codes_in_use", Distinct(code.number, is_coded).value)

        previous = mtf.shift(code.number + 1, 1, segment.shape[-1], wrap=False) - 1
        logits = self._code_logits(previous, forward.with_segment(segment, causal=True))
        nats = -Predictions.of(logits, code.number, is_coded).log_probabilities()
        # So that it weighs as much as the tokens' loss does in the whole target's likelihood.
        forward.add_loss("code_loss", Mean.of(nats, is_coded).value / 2**self.halvings)

        share = ramp(targets.mesh, self.warmup_steps)
        is_coded = mtf.less(random.uniform("from_code", targets.shape.dims), share)
        x = self._expanded(code.value) - embedded
        x = embedded + x * mtf.cast(is_coded, x.dtype)
        return forward.apply("decoder", self.decoder, forward.with_positions(x))

    def generate(self, encoded: Encoded, forward: Pass) -> mtf.Tensor:
        """Decodes the likeliest codes."""
        index = self.greedy(self._code_logits, self.max_length >> self.halvings, forward)
        with scope("bottleneck"):
            value = self.bottleneck.look_up(index)
        x = self._expanded(value)
        return forward.apply("decoder", self.decoder, forward.with_positions(x))
