"""Decoding with an encoder, which gives a class or a token at every place in one pass."""

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.interfaces.decoder import ParallelDecoder, Prompts
from mtf_lib.interfaces.model import TokenModel


def _as_batch(prompts: Prompts) -> dict[str, mtf.Tensor]:
    tokens = prompts.tokens
    return {"inputs": prompts.ids, "segment": tokens.segment, "position": tokens.position}


class Labeller(ParallelDecoder):
    """Gives a model's likeliest class at each token.

    If the classes have names, their logits too.
    """

    def __init__(self, model: TokenModel) -> None:
        self._model = model

    def decode(self, prompts: Prompts) -> mtf.Tensor:
        """The number of the likeliest class at each token of the prompts, [batch, length]."""
        logits, _ = self._model.target_logits(_as_batch(prompts), None)
        if self._model.example_format.class_names:
            self.logits = mtf.to_float(logits.value)
        (labels,) = logits.map(lambda chunk: [ops.argmax(chunk, logits.classes)])
        return labels


class NumberGiver(ParallelDecoder):
    """Gives the number that a model of regression predicts, as the bits of a float32."""

    def __init__(self, model: TokenModel) -> None:
        self._model = model

    def decode(self, prompts: Prompts) -> mtf.Tensor:
        """Those bits at each token of the prompts, [batch, length]."""
        logits, _ = self._model.target_logits(_as_batch(prompts), None)
        numbers = mtf.reshape(mtf.to_float(logits.value), prompts.ids.shape)
        return ops.elementwise(lambda x: tf.bitcast(x, tf.int32), numbers, dtype=tf.int32)
