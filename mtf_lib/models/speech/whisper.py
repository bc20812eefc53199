"""Whisper (Radford et al., 2022)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.rows import take_along
from mtf_lib.core.variables import Normal, untrained
from mtf_lib.data.examples.speech import SpeechExamples
from mtf_lib.data.sound.spectra import LogMel
from mtf_lib.layers.context import Context, EncoderOutput
from mtf_lib.layers.convolution_nd import convolution
from mtf_lib.layers.feed_forward import ACTIVATIONS
from mtf_lib.models.bases.speech_model import SpeechModel, among
from mtf_lib.system.errors import UserError, suggest
from mtf_lib.system.settings import Whole


@dataclass(frozen=True, kw_only=True)
class Whisper(SpeechModel):
    """Reads `max_frames` of log-mel frames, of which any silence after the sound is a part.

    Attributes:
        max_frames: The hundredths of a second that it reads at once.
        language: That of the speech, such as 'de'. With None it is detected for each piece.
        language_ids: The token of each language. A model of English alone has none.
        prompt_ids: The tokens after the language's, which ask for a transcript with no times.
    """

    may_skip_variables = False

    max_frames: Annotated[int, Whole(4, 60_000)] = 3000
    language: str | None = None
    language_ids: Mapping[str, int] = field(default_factory=dict)
    prompt_ids: Sequence[Annotated[int, Whole(least=0)]] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        known = self.language_ids or ["en"]
        if self.language and self.language not in known:
            hint = suggest(str(self.language), known)
            raise UserError(f"Whisper.language is one of {sorted(known)}.{hint}")
        if self.ctc_weight:
            raise UserError("Whisper takes no ctc_weight, which is for the SpeechTransformer.")
        if self.max_frames % 2:
            raise UserError(f"max_frames must be even, not {self.max_frames}.")

    @property
    def example_format(self) -> Any:
        """A transcript begins with a space. A language that is still unknown has the id 0."""
        language = [self.language_ids.get(str(self.language), 0)] if self.language_ids else []
        spectrum = LogMel(self.max_frames, self.bands)
        return SpeechExamples(spectrum, (*language, *self.prompt_ids), text_prefix=" ")

    def subsample(self, sound: mtf.Tensor, count: mtf.Tensor) -> tuple[mtf.Tensor, mtf.Tensor]:
        """Half of the frames, by two convolutions, plus a fixed table of positions."""
        gelu = ACTIVATIONS["gelu_exact"]
        d_model = mtf.Dimension("d_model", self.d_model)
        x = mtf.reshape(sound, sound.shape.dims[:3])
        x = gelu(convolution(x, "first", "length", d_model, 3, use_bias=True))
        # Its windows are centred on the even frames, where 'same' would take the odd ones.
        x = convolution(x, "second", "length", d_model, 3, use_bias=True)
        batch, frames, _ = x.shape
        length = mtf.Dimension("length", frames.size // 2)
        pairs = mtf.reshape(x, [batch, length, mtf.Dimension("_pair", 2), d_model])
        x = gelu(take_along(pairs, "_pair", mtf.constant(x.mesh, 0, dtype=tf.int32)))
        rows = mtf.Dimension("_frames", length.size)
        positions = untrained(x.mesh, "positions", [rows, d_model], Normal(0.5))
        x += mtf.cast(mtf.replace_dimensions(positions, rows, length), x.dtype)
        return x, mtf.zeros_like(count) + length.size

    def completed_prompt(self, ids: mtf.Tensor, encoded: EncoderOutput) -> mtf.Tensor:
        """Puts in the language that the decoder finds likeliest after its start, if none is set."""
        if self.language or not self.language_ids:
            return ids
        batch, length = ids.shape
        shortest = mtf.Dimension("length", ids.graph.placement.ways("length"))
        zeros = mtf.zeros(ids.mesh, [batch, shortest], tf.int32)
        first = mtf.reduce_sum(
            ops.select(mtf.equal(ops.indices(ids.mesh, length), 0), ids, 0), reduced_dim=length
        )
        context = Context.of_rows(zeros + 1, zeros, encoded=encoded)
        hidden = ops.last(self.hidden_states(zeros + first, context).value, shortest)
        logits = mtf.stop_gradient(self.output_layer(hidden).value)
        is_language = among(logits.shape[-1], list(self.language_ids.values()), ids.mesh)
        language = ops.argmax(ops.select(is_language, logits, tf.float32.min), self.vocab_size)
        return ops.select(mtf.not_equal(ops.indices(ids.mesh, length), 1), ids, language)
