"""A classifier of texts that reads them with an LSTM."""

import functools
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.layers.lstm import LSTM
from mtf_lib.models.bases.forward_pass import Pass
from mtf_lib.models.bases.text_classifier import TextClassifier
from mtf_lib.system.settings import Count


@dataclass(frozen=True, kw_only=True)
class LSTMEncoder(TextClassifier):
    """Reads a text backwards, and classifies the last layer's final hidden values."""

    num_layers: Count = 2

    def represent(self, ids: mtf.Tensor, forward: Pass) -> mtf.Tensor:
        """The hidden values after the text's first token, which is read last."""
        lstm = LSTM(self.d_model, self.num_layers, self.dropout_rate)
        x = self.embed(ids)
        step = functools.partial(lstm.step, forward.context)
        state, _ = forward.recur("encoder", step, lstm.zeros(x), x, reverse=True)
        return state[-1]
