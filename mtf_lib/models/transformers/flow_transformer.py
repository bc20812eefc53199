"""A Transformer with a Gaussian latent for each target, under a flow's prior (Ma et al., 2019)."""

from dataclasses import dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.ramp import ramp
from mtf_lib.core.rows import take_along
from mtf_lib.interfaces.loss import Mean
from mtf_lib.interfaces.predictions import Predictions
from mtf_lib.layers.flows import FlowStep
from mtf_lib.layers.linear import linear
from mtf_lib.layers.stack import Stack
from mtf_lib.models.bases.forward_pass import Pass
from mtf_lib.models.bases.one_pass_model import OnePassModel
from mtf_lib.models.bases.pair_model import Encoded
from mtf_lib.system.settings import Count, InstanceOf, Whole


def _count(mask: mtf.Tensor) -> mtf.Tensor:
    return mtf.reduce_sum(mtf.to_int32(mask), reduced_dim=mask.shape[-1])


@dataclass(frozen=True, kw_only=True)
class FlowTransformer(OnePassModel):
    """Predicts the target's length, takes the latents that the flow makes of zeros, and decodes.

    All the stacks but the encoder attend to the input.

    Attributes:
        posterior: In training, gives the latents' distribution from the targets.
        coupling: The network of each of the prior's `flow_steps`.
        latent_size: The numbers of each latent.
        flow_steps: The invertible steps of the prior.
        max_difference: It predicts a length within this of the input's.
        warmup_steps: The weight of the KL divergence rises to 1 over these.
    """

    uses_batch_statistics = True

    encoder: Annotated[Stack, InstanceOf(Stack)]
    posterior: Annotated[Stack, InstanceOf(Stack)]
    coupling: Annotated[Stack, InstanceOf(Stack)]
    decoder: Annotated[Stack, InstanceOf(Stack)]
    latent_size: Count = 256
    flow_steps: Annotated[int, Whole(most=1024)] = 4
    max_difference: Count = 30
    warmup_steps: Annotated[int, Whole(least=0)] = 10_000

    def encode(self, ids: mtf.Tensor, forward: Pass) -> Encoded:
        """The input through the encoder."""
        x = forward.context.dropout(forward.with_positions(self.embed(ids)), self.dropout_rate)
        return Encoded(forward.apply("encoder", self.encoder, x), forward.is_real)

    def _length_logits(self, encoded: Encoded) -> mtf.Tensor:
        """For each difference of the lengths, from the most negative on."""
        shares = mtf.to_float(encoded.visible) / mtf.maximum(
            mtf.to_float(_count(encoded.visible)), 1
        )
        mean = mtf.reduce_sum(mtf.to_float(encoded.value) * shares, reduced_dim=shares.shape[-1])
        differences = mtf.Dimension("_differences", 2 * self.max_difference + 1)
        return linear(mean, "length", [mean.shape[-1]], [differences], use_bias=True)

    def _read(self, name: str, stack: Stack, z: mtf.Tensor, forward: Pass) -> mtf.Tensor:
        """Some latents through a stack."""
        d_model = mtf.Dimension("d_model", self.d_model)
        x = linear(mtf.cast(z, self.dtype), f"{name}/input", [z.shape[-1]], [d_model])
        return forward.apply(name, stack, forward.with_positions(x))

    def _steps(self, forward: Pass) -> list[FlowStep]:
        def network(half: mtf.Tensor, outputs: mtf.Dimension) -> mtf.Tensor:
            hidden = self._read("stack", self.coupling, half, forward)
            return linear(hidden, "output", [hidden.shape[-1]], [outputs], gain=0, use_bias=True)

        return [FlowStep(f"prior/step_{number}", network) for number in range(self.flow_steps)]

    def reconstruct(
        self, targets: mtf.Tensor, is_target: mtf.Tensor, encoded: Encoded, forward: Pass
    ) -> mtf.Tensor:
        """Decodes a draw from the posterior, and adds the losses of the prior and the length."""
        forward = forward.with_segment(mtf.to_int32(is_target))
        latents = mtf.Dimension("_latents", self.latent_size)
        x = forward.with_positions(self.embed(targets))
        hidden = mtf.to_float(forward.apply("posterior", self.posterior, x))
        mean = linear(hidden, "posterior/mean", [x.shape[-1]], [latents], use_bias=True)
        log_stddev = linear(
            hidden, "posterior/log_stddev", [x.shape[-1]], [latents], gain=0, use_bias=True
        )
        assert forward.context.random
        noise = forward.context.random.normal("noise", mean.shape.dims)
        z = mean + noise * mtf.exp(log_stddev)

        # The log-density of z under the posterior, less that under the prior.
        divergence = -mtf.reduce_sum(mtf.square(noise) / 2 + log_stddev, reduced_dim=latents)
        y = z
        for step in self._steps(forward):
            y, log_determinant = step.forward(y, training=True, mask=is_target)
            divergence -= log_determinant
        divergence += mtf.reduce_sum(mtf.square(y), reduced_dim=latents) / 2
        weight = ramp(z.mesh, self.warmup_steps)
        forward.add_loss("kl_loss", Mean.of(divergence, is_target).value * weight)

        count = _count(is_target)
        difference = count - _count(encoded.visible) + self.max_difference
        difference = mtf.minimum(mtf.maximum(difference, 0), 2 * self.max_difference)
        length = Predictions.of(self._length_logits(encoded), difference, mtf.greater(count, 0))
        forward.add_loss("length_loss", Mean.of(-length.log_probabilities(), length.mask).value)
        return self._read("decoder", self.decoder, z, forward)

    def generate(self, encoded: Encoded, forward: Pass) -> mtf.Tensor:
        """Past the predicted length, the last place repeats. That one is trained to end a text."""
        logits = self._length_logits(encoded)
        count = _count(encoded.visible) + mtf.argmax(logits, logits.shape[-1]) - self.max_difference
        position = forward.context.tokens.position
        last = mtf.maximum(count - 1, 0)
        forward = forward.with_segment(mtf.to_int32(mtf.less_equal(position, last)))
        z = mtf.zeros(position.mesh, position.shape + mtf.Dimension("_latents", self.latent_size))
        for step in reversed(self._steps(forward)):
            z = step.inverse(z)
        hidden = self._read("decoder", self.decoder, z, forward)
        return take_along(hidden, "length", mtf.minimum(position, last))
