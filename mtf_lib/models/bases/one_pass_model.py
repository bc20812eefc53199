"""The base of the models that read one text, and give all the tokens of another at once."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.microbatches import Batch
from mtf_lib.core.random import RandomStream
from mtf_lib.core.rows import take_along
from mtf_lib.core.scan import scan
from mtf_lib.interfaces.decoder import Decoder, Prompts
from mtf_lib.layers.context import Context, Report, State
from mtf_lib.layers.logits import LazyLogits
from mtf_lib.layers.stack import Cache, StackOutput
from mtf_lib.models.bases.cached_decoder import CachedDecoder
from mtf_lib.models.bases.forward_pass import Pass
from mtf_lib.models.bases.pair_model import Encoded, PairModel, for_attention


def _with_length(x: mtf.Tensor, size: int) -> mtf.Tensor:
    """`x`, cut or filled up with zeros to `size` places."""
    if x.shape.get_dim_by_name("length").size == size:
        return x
    return take_along(x, "length", ops.indices(x.mesh, mtf.Dimension("length", size)))


@dataclass(frozen=True, kw_only=True)
class OnePassModel(PairModel):
    """The base of a model that needs no pass for each token. Write `encode` and `generate`.

    Its output has `max_length` places, and ends at the first end of sequence. Evaluation and
    scoring use `generate`, as decoding does, so no target can help them.
    """

    # Training may have layers of its own.
    may_skip_variables = True

    @property
    def reads_longer_rows(self) -> bool:
        """A target cannot be longer than its output."""
        return False

    @abstractmethod
    def generate(self, encoded: Encoded, forward: Pass) -> mtf.Tensor:
        """The hidden state at each place of the output, or its logits along `vocab`.

        `forward` is over those places. Each sees all the others, and what is `encoded`.
        """

    def reconstruct(
        self, targets: mtf.Tensor, is_target: mtf.Tensor, encoded: Encoded, forward: Pass
    ) -> mtf.Tensor:
        """Takes the place of `generate` in training, and may look at the targets."""
        return self.generate(encoded, forward)

    def greedy(
        self, next_logits: Callable[[mtf.Tensor, Pass], mtf.Tensor], count: int, forward: Pass
    ) -> mtf.Tensor:
        """Chooses `count` numbers for each row in turn, each the likeliest after the earlier ones.

        `next_logits(previous, forward)` works as a `PairModel`'s `decode` does, and its first
        `previous` is -1. The result is [batch, length].
        """

        def with_cache(previous: mtf.Tensor, context: Context, cache: Cache) -> StackOutput:
            stepping = Pass(replace(context, encoded=forward.context.encoded), cache)
            return StackOutput(next_logits(previous, stepping), stepping.collected.cache, Report())

        def likeliest(logits: mtf.Tensor) -> mtf.Tensor:
            return ops.argmax(logits, logits.shape[-1].size)

        batch, _ = forward.is_real.shape
        zeros = mtf.zeros(forward.is_real.mesh, [batch], tf.int32)
        start = mtf.broadcast(zeros - 1, [batch, mtf.Dimension("length", 1)])
        decoder = CachedDecoder(
            with_cache, lambda logits: LazyLogits(logits, logits.shape[-1].size)
        )
        logits, state = decoder.prefill(Prompts(start, zeros, count + 1, start_id=-1))

        def step(carried: tuple, generated: mtf.Tensor) -> tuple[tuple, mtf.Tensor]:
            chosen, *state = carried
            logits, new_state = decoder.step(chosen, generated, tuple(state))
            return (likeliest(logits), *new_state), chosen

        counts = ops.indices(zeros.mesh, mtf.Dimension("length", count)) + 1
        _, chosen = scan(step, (likeliest(logits), *state), counts, "length")
        return mtf.transpose(chosen, [batch, *counts.shape])

    def _passes(
        self, ids: mtf.Tensor, segment: mtf.Tensor, random: RandomStream | None
    ) -> tuple[Encoded, Pass]:
        """The encoded inputs, and the pass over the output that goes on from the encoder's."""
        reading = Pass.over(segment, random)
        encoded = self.encode(ids, reading)
        places = [ids.shape[0], mtf.Dimension("length", self.max_length)]
        all_real = mtf.ones(ids.mesh, places, tf.int32)
        writing = Pass.over(all_real, random, encoded=for_attention(encoded))
        return encoded, replace(reading, context=writing.context)

    def target_logits(self, batch: Batch, random: RandomStream | None) -> tuple[LazyLogits, Report]:
        """Each target token's logits, and the losses and metrics that the layers report."""
        encoded, forward = self._passes(batch["source"], batch["source_segment"], random)
        if random:
            is_target = mtf.not_equal(_with_length(batch["segment"], self.max_length), 0)
            targets = ops.select(is_target, _with_length(batch["targets"], self.max_length), 0)
            hidden = self.reconstruct(targets, is_target, encoded, forward)
        else:
            hidden = self.generate(encoded, forward)
        hidden = _with_length(hidden, batch["targets"].shape[-1].size)
        return self._output_layer(hidden), forward.report

    def make_decoder(self) -> Decoder:
        """A decoder that runs the model once, and then only applies the output layer."""

        def hidden_states(prompts: Prompts) -> mtf.Tensor:
            return self.generate(*self._passes(*prompts.moved_to_start(), None))

        return _OnePassDecoder(hidden_states, self._output_layer)


class _OnePassDecoder(Decoder):
    """Hands the places of a finished output over in turn. It has no state."""

    def __init__(
        self,
        hidden_states: Callable[[Prompts], mtf.Tensor],
        output_layer: Callable[[mtf.Tensor], LazyLogits],
    ) -> None:
        self._hidden_states = hidden_states
        self._output_layer = output_layer

    def prefill(self, prompts: Prompts) -> tuple[mtf.Tensor, State]:
        self._hidden = self._hidden_states(prompts)
        start = mtf.zeros_like(prompts.padding)
        return self.step(start, start, ())

    def step(
        self, token: mtf.Tensor, generated: mtf.Tensor, state: State
    ) -> tuple[mtf.Tensor, State]:
        place = mtf.broadcast(generated, token.shape)
        return self._output_layer(take_along(self._hidden, "length", place)).value, ()
