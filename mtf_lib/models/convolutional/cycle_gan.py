"""CycleGAN (Zhu et al., 2017) on tokens, which learns to translate from texts that are no pairs."""

from dataclasses import dataclass
from typing import Annotated, Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.ops import indices
from mtf_lib.core.rows import take_along
from mtf_lib.core.variables import Normal, scope, weight
from mtf_lib.interfaces.loss import Loss, Mean
from mtf_lib.interfaces.objective import Objective
from mtf_lib.layers.conv_unit import ConvUnit
from mtf_lib.layers.linear import linear
from mtf_lib.models.bases.forward_pass import Pass
from mtf_lib.models.bases.one_pass_model import OnePassModel
from mtf_lib.models.bases.pair_model import Encoded
from mtf_lib.system.settings import Count, NonNegative, Whole

# What a critic should give a real text. A translated one should get 0.
_REAL = 0.9
_CERTAIN = 1e4


def _before_end(segment: mtf.Tensor) -> mtf.Tensor:
    """The segment of each text without its end of sequence."""
    return mtf.shift(segment, -1, segment.shape[-1], wrap=False)


@dataclass(frozen=True)
class _Cycles(Objective):
    """Least-squares critics of both kinds of text, and the error of translating there and back.

    Attributes:
        evaluation: Evaluates on true pairs.
    """

    evaluation: Objective

    def losses(self, model: "CycleGAN", batch: Any, random: Any, frozen: Any) -> dict[str, Loss]:
        """One loss for the two translators, and one for the two critics."""
        texts = {
            ("source", "target"): (batch["source"], batch["source_segment"]),
            ("target", "source"): (batch["targets"], batch["segment"]),
        }
        cycles, fooling, judging = [], [], []
        for (own, other), (ids, segment) in texts.items():
            forward = Pass.over(_before_end(segment), random)
            real = mtf.one_hot(ids, model.vocab)
            fake = mtf.softmax(model.translate(real, own, forward), model.vocab)
            back = mtf.softmax(model.translate(fake, other, forward), model.vocab)
            error = mtf.reduce_sum(mtf.abs(back - real), reduced_dim=model.vocab)
            of_real = model.judge(real, own, forward)
            of_fake = model.judge(model.sharpened(fake), other, forward)
            cycles.append(Mean.of(error, forward.is_real))
            fooling.append(Mean.of(mtf.square(of_fake - _REAL), forward.is_real).value)
            judging.append(
                Mean.of(mtf.square(of_real - _REAL) + mtf.square(of_fake), forward.is_real)
            )
        translating = mtf.add_n([*fooling, *(x.value * model.cycle_weight for x in cycles)])
        return {
            "cycle": Loss(_pooled(cycles), minimized=translating, variables="from_*"),
            "critic": Loss(
                _pooled(judging),
                minimized=mtf.add_n([x.value for x in judging]),
                variables="critic_*",
            ),
        }

    def metrics(self, model: "CycleGAN", batch: Any, frozen: Any) -> Any:
        """How well it predicts each pair's target."""
        return self.evaluation.metrics(model, batch, frozen)


def _pooled(means: list[Mean]) -> Mean:
    return Mean(mtf.add_n([x.total for x in means]), mtf.add_n([x.count for x in means]))


@dataclass(frozen=True, kw_only=True)
class CycleGAN(OnePassModel):
    """Translates each token of a text, so an output is as long as its input.

    In training, a pair's input and its target are any two texts of their kinds.

    Attributes:
        num_layers: The residual convolutions of a translator or a critic.
        window: That of a translator's. With 1, it learns a substitution.
        critic_window: The tokens that each of a critic's convolutions reads.
        cycle_weight: That of the loss of translating a text there and back.
    """

    num_layers: Annotated[int, Whole(least=0, most=1024)] = 2
    window: Count = 3
    critic_window: Count = 3
    cycle_weight: NonNegative = 10.0

    def _network(
        self, tokens: mtf.Tensor, outputs: list[mtf.Dimension], window: int, forward: Pass
    ) -> mtf.Tensor:
        """Reads a distribution over the vocabulary at each place."""
        features = mtf.Dimension("_features", self.d_model)
        table = weight(tokens.mesh, "embedding", [self.vocab, features], Normal(1.0), use="table")
        x = mtf.cast(mtf.einsum([tokens, table], reduced_dims=[self.vocab]), self.dtype)
        x = forward.context.dropout(x, self.dropout_rate)
        x = mtf.rename_dimension(x, features.name, "channels")
        for number in range(self.num_layers):
            x += forward.apply(f"layer_{number}", ConvUnit(self.d_model, window), x)
        x = mtf.rename_dimension(mtf.to_float(x), "channels", features.name)
        return linear(x, "output", [features], outputs, gain=0.1, use_bias=True, gives_logits=True)

    def translate(self, tokens: mtf.Tensor, kind: str, forward: Pass) -> mtf.Tensor:
        """From texts of that kind, 'source' or 'target', to logits of the other."""
        is_filler = mtf.greater_equal(indices(tokens.mesh, self.vocab), self.vocab_size)
        with scope(f"from_{kind}"):
            logits = self._network(tokens, [self.vocab], self.window, forward)
        return logits - mtf.to_float(is_filler) * _CERTAIN

    def judge(self, tokens: mtf.Tensor, kind: str, forward: Pass) -> mtf.Tensor:
        """At each place, how much some texts look like real ones of that kind."""
        with scope(f"critic_{kind}"):
            return self._network(tokens, [], self.critic_window, forward)

    def sharpened(self, shares: mtf.Tensor) -> mtf.Tensor:
        """A token drawn from each distribution, with the gradient of that.

        A critic could otherwise tell a translation just by its doubt.
        """
        noise = shares.graph.random.gumbel("token", shares.shape.dims)
        drawn = mtf.one_hot(mtf.argmax(mtf.log(shares) + noise, self.vocab), self.vocab)
        return shares + mtf.stop_gradient(drawn - shares)

    def default_objective(self) -> Objective:
        """It trains without pairs, and is evaluated on true ones."""
        return _Cycles(super().default_objective())

    def encode(self, ids: mtf.Tensor, forward: Pass) -> Encoded:
        """The logits of each token's translation. The end of sequence stays itself."""
        before_end = forward.with_segment(_before_end(forward.context.tokens.segment))
        tokens = mtf.one_hot(ids, self.vocab)
        logits = before_end.masked(self.translate(tokens, "source", before_end))
        is_end = mtf.to_float(forward.is_real) - mtf.to_float(before_end.is_real)
        return Encoded(logits + tokens * is_end * _CERTAIN, forward.is_real)

    def generate(self, encoded: Encoded, forward: Pass) -> mtf.Tensor:
        """Those logits, at the places of the output."""
        return take_along(encoded.value, "length", forward.context.tokens.position)
