"""The base of the models that write down speech."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, NoReturn

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.random import RandomStream
from mtf_lib.core.variables import scope
from mtf_lib.data.examples.speech import FRAME_COUNT, SOUND, SpeechExamples
from mtf_lib.data.sound.spectra import FilterBanks
from mtf_lib.interfaces.decoder import Prompts
from mtf_lib.interfaces.objective import Objective
from mtf_lib.layers.block import Cache, StackOutput
from mtf_lib.layers.context import Context, EncoderOutput, Report, State
from mtf_lib.layers.logits import LazyLogits
from mtf_lib.layers.tokens import as_memory
from mtf_lib.models.bases.cached_decoder import CachedDecoder
from mtf_lib.models.transformers.transformer import CheckedStack, Transformer
from mtf_lib.objectives.ctc import CTC, BestPath
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Share, Whole

# Ten minutes.
MAX_FRAMES = 60_000
_BARRED = -1e9


def among(dim: mtf.Dimension, ids: Sequence[int], mesh: mtf.Mesh) -> mtf.Tensor:
    """Whether each index of `dim` is one of `ids`."""
    return ops.elementwise(
        lambda index: tf.reduce_any(tf.equal(index[..., None], [-1, *ids]), -1),
        ops.indices(mesh, dim),
        dtype=tf.bool,
    )


@dataclass(frozen=True, kw_only=True)
class SpeechModel(Transformer):
    """An encoder of sound, and a decoder of its transcript. Write `subsample`.

    Attributes:
        max_frames: The longest sound that it reads at once, in hundredths of a second.
        bands: The frequencies of a frame.
        ctc_weight: The share of the loss that is CTC's. At 1 the decoder is left out.
        banned_ids: Tokens that it never writes. Those of `banned_first_ids` never come first.
        banned_first_ids: Tokens that never begin a transcript.
    """

    # Decoding reads no weight of CTC, unless it has no decoder.
    may_skip_variables = True

    encoder: CheckedStack
    decoder: CheckedStack
    max_frames: Annotated[int, Whole(4, MAX_FRAMES)] = 1600
    bands: Annotated[int, Whole(most=256)] = 80
    ctc_weight: Share = 0.0
    banned_ids: Sequence[Annotated[int, Whole(least=0)]] = ()
    banned_first_ids: Sequence[Annotated[int, Whole(least=0)]] = ()

    def default_objective(self) -> Objective:
        """The transcripts' cross-entropy, with any CTC loss."""
        return CTC(self.ctc_weight) if self.ctc_weight else super().default_objective()

    @property
    def example_format(self) -> Any:
        """It reads recordings, as Tensor2Tensor's filter banks, with their transcripts."""
        return SpeechExamples(FilterBanks(self.max_frames, self.bands))

    def as_token_model(self, purpose: str) -> NoReturn:
        """Refuses, since its prompts are no texts."""
        raise UserError(f"{type(self).__name__} reads sound, so it cannot {purpose}.")

    @abstractmethod
    def subsample(self, sound: mtf.Tensor, count: mtf.Tensor) -> tuple[mtf.Tensor, mtf.Tensor]:
        """The encoder's input, [batch, length, d_model], and how much of each row is real.

        `sound` is [batch, length, _bands, _orders], of which `count` frames are real.
        """

    def encode(self, batch: Any, random: RandomStream | None) -> tuple[StackOutput, mtf.Tensor]:
        """The encoder's result for a batch's sound, and its segment, which is 0 at padding."""
        with scope("encoder"):
            sound = mtf.cast(batch[SOUND], tf.as_dtype(self.activation_dtype))
            x, count = self.subsample(sound, batch[FRAME_COUNT])
            position = mtf.broadcast(ops.indices(x.mesh, x.shape[1]), x.shape.dims[:2])
            segment = mtf.to_int32(mtf.less(position, count))
            context = Context.of_rows(segment, position, random, causal=False)
            return self.encoder(x, context), segment

    def hidden_states(self, ids: mtf.Tensor, context: Context, cache: Cache = ()) -> StackOutput:
        """Takes the transcript so far through the decoder, which reads `context.encoded`."""
        x = self.embed(ids)
        with scope("decoder"):
            return self.decoder(self.add_positions(x, context.tokens.position), context, cache)

    def completed_prompt(self, ids: mtf.Tensor, encoded: EncoderOutput) -> mtf.Tensor:
        """Rows that begin with the prompt, with any of its tokens that depend on the sound."""
        return ids

    def transcript_logits(
        self, batch: Any, heard: StackOutput, segment: mtf.Tensor, random: RandomStream | None
    ) -> tuple[LazyLogits, Report]:
        """Each target's logits, given the result of `encode`, and what both stacks report."""
        encoded = EncoderOutput(heard.value, as_memory(segment))
        context = Context.of_rows(batch["segment"], batch["position"], random, encoded=encoded)
        hidden = self.hidden_states(self.completed_prompt(batch["inputs"], encoded), context)
        return self.output_layer(hidden.value), heard.report | hidden.report

    def target_logits(self, batch: Any, random: RandomStream | None) -> tuple[LazyLogits, Report]:
        if self.ctc_weight:
            raise UserError("A model with a ctc_weight trains only by its own objective.")
        return self.transcript_logits(batch, *self.encode(batch, random), random)

    def make_decoder(self) -> Any:
        """A decoder that encodes the sound once, and then generates with a cache."""
        return BestPath(self) if self.ctc_weight == 1 else _SpeechDecoder(self)


class _SpeechDecoder(CachedDecoder):
    """Its prompts are the start token and the model's `prompt_ids`."""

    def __init__(self, model: SpeechModel) -> None:
        super().__init__(model.hidden_states, model.output_layer)
        self._model = model

    def prefill(self, prompts: Prompts) -> tuple[mtf.Tensor, State]:
        model = self._model
        heard, segment = model.encode(prompts.arrays(model.example_format.sound_features), None)
        self.encoded = EncoderOutput(heard.value, as_memory(segment))
        ids = model.completed_prompt(prompts.ids, self.encoded)
        logits, state = super().prefill(replace(prompts, ids=ids))
        is_banned = among(logits.shape[-1], model.banned_first_ids, logits.mesh)
        return ops.select(mtf.logical_not(is_banned), logits, _BARRED), state
