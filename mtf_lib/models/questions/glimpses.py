"""Show, ask, attend and answer (Kazemi and Elqursh, 2017)."""

import functools
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.layers.joining import join
from mtf_lib.layers.linear import linear
from mtf_lib.layers.lstm import LSTM
from mtf_lib.models.bases.forward_pass import Pass
from mtf_lib.models.bases.question_model import QuestionModel
from mtf_lib.system.settings import Count


@dataclass(frozen=True, kw_only=True)
class Glimpses(QuestionModel):
    """An LSTM reads the question q. Each glimpse weighs regions v by `softmax(w relu(Av + Bq))`.

    Attributes:
        num_glimpses: How many weighted means of the regions it takes.
    """

    num_glimpses: Count = 2

    def combine(self, regions: mtf.Tensor, words: mtf.Tensor, forward: Pass) -> mtf.Tensor:
        """The glimpses, and the question."""
        lstm = LSTM(self.d_model, dropout_rate=self.dropout_rate)
        step = functools.partial(lstm.step, forward.context)
        (_, question), _ = forward.recur("question", step, lstm.zeros(words), mtf.tanh(words))
        batch, places, features = regions.shape
        hidden = mtf.Dimension("_attention", self.d_model)
        glimpses = mtf.Dimension("_glimpses", self.num_glimpses)
        # At unit length, the features are much smaller than a layer expects.
        regions *= features.size**0.5
        x = linear(regions, "attention/regions", [features], [hidden], use_bias=True)
        x += linear(question, "attention/question", [question.shape[-1]], [hidden])
        x = forward.context.dropout(mtf.relu(x), self.dropout_rate)
        weights = mtf.softmax(
            mtf.to_float(linear(x, "attention/logits", [hidden], [glimpses])), places
        )
        seen = mtf.einsum([mtf.cast(weights, x.dtype), regions], [batch, glimpses, features])
        seen = mtf.reshape(seen, [batch, mtf.Dimension("_seen", glimpses.size * features.size)])
        return join([seen, question], "_inputs")
