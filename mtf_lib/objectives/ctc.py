"""Training a model of speech by connectionist temporal classification."""

from dataclasses import dataclass, replace
from typing import Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.core.random import RandomStream
from mtf_lib.interfaces.decoder import ParallelDecoder, Prompts
from mtf_lib.interfaces.loss import Loss, MaskedBatch, Mean
from mtf_lib.interfaces.objective import Frozen, Objective
from mtf_lib.interfaces.predictions import Predictions
from mtf_lib.layers.ctc import best_path, ctc_nats
from mtf_lib.layers.embedding import vocab_dimension
from mtf_lib.layers.linear import linear

_FILLER = -1e9


def _frame_log_probabilities(hidden: mtf.Tensor, vocab_size: int) -> tuple[mtf.Tensor, mtf.Tensor]:
    """At each frame, those of a blank and of the tokens. A blank is no token of the vocabulary."""
    features, vocab = hidden.shape[-1], vocab_dimension(vocab_size)
    with hidden.graph.declaring(gives_logits=True):
        blank = linear(hidden, "ctc/blank", [features], [], use_bias=True)
        tokens = linear(hidden, "ctc/tokens", [features], [vocab], use_bias=True)
    tokens = ops.select(mtf.less(ops.indices(hidden.mesh, vocab), vocab_size), tokens, _FILLER)
    total = blank + mtf.softplus(mtf.reduce_logsumexp(tokens, vocab) - blank)
    return blank - total, tokens - total


@dataclass(frozen=True)
class CTC(Objective):
    """Minimizes `weight` times the encoder's CTC loss, plus the rest times the decoder's loss."""

    weight: float

    def losses(
        self, model: Any, batch: MaskedBatch, random: RandomStream | None, frozen: Frozen
    ) -> Loss:
        """Both are averaged over the tokens, with each transcript's end."""
        heard, segment = model.encode(batch, random)
        labels = mtf.rename_dimension(batch["targets"], "length", "_labels")
        tokens = mtf.reduce_sum(mtf.to_int32(batch.mask), output_shape=labels.shape[:1])
        by_frame = _frame_log_probabilities(heard.value, model.vocab_size)
        nats, is_possible = ctc_nats(*by_frame, segment, labels, tokens - 1)
        mean = Mean(mtf.reduce_sum(nats), mtf.reduce_sum(ops.select(is_possible, tokens, 0)))
        too_short = Mean.of(mtf.logical_not(is_possible), mtf.greater(tokens, 0))
        metrics = {"too_few_frames": too_short}
        if self.weight == 1:
            return Loss(mean, metrics=metrics, report=heard.report)
        logits, report = model.transcript_logits(batch, heard, segment, random)
        usual = Predictions(
            logits,
            batch["targets"],
            batch.mask,
            report,
            training=random is not None,
            label_smoothing=model.label_smoothing,
            z_loss=model.z_loss,
        ).cross_entropy()
        minimized = mean.value * self.weight + (usual.minimized or 0) * (1 - self.weight)
        return replace(usual, minimized=minimized, metrics={"ctc_loss": mean, **metrics})


class BestPath(ParallelDecoder):
    """Writes each frame's likeliest token, with -1 in the place of blanks and repeats."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def decode(self, prompts: Prompts) -> mtf.Tensor:
        model = self._model
        heard, segment = model.encode(prompts.arrays(model.example_format.sound_features), None)
        return best_path(*_frame_log_probabilities(heard.value, model.vocab_size), segment)
