"""An encoder-decoder of LSTMs (Sutskever et al., 2014), with Bahdanau's or Luong's attention."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.variables import scope
from mtf_lib.layers.attention.areas import attention_weights
from mtf_lib.layers.joining import join
from mtf_lib.layers.linear import linear
from mtf_lib.layers.lstm import LSTM
from mtf_lib.models.bases.forward_pass import Pass
from mtf_lib.models.bases.pair_model import Encoded, PairModel
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import OneOf, Whole

State = tuple[mtf.Tensor, ...]


@dataclass(frozen=True, kw_only=True)
class LSTMSeq2Seq(PairModel):
    """The encoder reads its input backwards, and its last state starts the decoder.

    Attributes:
        attention: Scores an encoded token m by `v . tanh(A m + B h)` ('bahdanau'), or by `h . A m`
            ('luong'). A linear map of h and what it has read is the output, and joins the next
            input.
        bidirectional: A second encoder reads forwards, and the decoder is twice as wide.
        area_width: Above 1, Luong's attention is to every span of up to that many tokens.
    """

    num_layers: Annotated[int, Whole(most=4096)] = 2
    attention: Annotated[str, OneOf("bahdanau", "luong")] | None = None
    bidirectional: bool = False
    area_width: Annotated[int, Whole(most=64)] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.area_width > 1 and self.attention != "luong":
            raise UserError("LSTMSeq2Seq.area_width needs LSTMSeq2Seq.attention = 'luong'.")

    def encode(self, ids: mtf.Tensor, forward: Pass) -> Encoded:
        """The last layer's output at each token, and every layer's last state."""
        lstm = LSTM(self.d_model, self.num_layers, self.dropout_rate)
        x = self.embed(ids)
        step = functools.partial(lstm.step, forward.context)
        state, y = forward.recur("encoder/backwards", step, lstm.zeros(x), x, reverse=True)
        if self.bidirectional:
            other_state, other_y = forward.recur("encoder/forwards", step, lstm.zeros(x), x)
            state = tuple(join(pair, "units") for pair in zip(state, other_state, strict=True))
            y = join([y, other_y], "units")
        return Encoded(y, forward.is_real, state)

    def _reader(self, encoded: Encoded) -> Callable[[mtf.Tensor], mtf.Tensor]:
        """Attention, as a function from the decoder's hidden values to what they read."""
        memory = mtf.rename_dimension(encoded.value, "length", "memory_length")
        visible = mtf.rename_dimension(encoded.visible, "length", "memory_length")
        _, places, units = memory.shape

        def project(x: mtf.Tensor, name: str) -> mtf.Tensor:
            whole = mtf.rename_dimension(x, "units", "_inputs")
            return linear(whole, name, [whole.shape[-1]], [units])

        with scope("attention"):
            keys = project(memory, "key")

        def read(hidden: mtf.Tensor) -> mtf.Tensor:
            by_place = hidden.shape - units + places
            if self.attention == "luong":
                logits = mtf.einsum([hidden, keys], by_place)
            else:
                both = mtf.add(project(hidden, "query"), keys, by_place + units)
                logits = linear(mtf.tanh(both), "score", [units], [])
            weights = attention_weights(logits, visible, self.area_width)
            return mtf.einsum([weights, memory], hidden.shape)

        return read

    def decode(self, ids: mtf.Tensor, encoded: Encoded, forward: Pass) -> mtf.Tensor:
        """The decoder's output after each token."""
        units = encoded.value.shape[-1]
        lstm = LSTM(units.size, self.num_layers, self.dropout_rate)
        x = self.embed(ids, "target_embedding")
        if not self.attention:
            plain_step = functools.partial(lstm.step, forward.context)
            return forward.recur("decoder", plain_step, encoded.state, x)[1]
        read = self._reader(encoded)

        def step(state: State, token: mtf.Tensor) -> tuple[State, mtf.Tensor]:
            layers, hidden = lstm.step(forward.context, state[1:], join([token, state[0]], "_fed"))
            both = join([hidden, read(hidden)], "_inputs")
            output = linear(both, "output", [both.shape[-1]], [units])
            return (output, *layers), output

        nothing_read = mtf.zeros_like(encoded.state[0])
        return forward.recur("decoder", step, (nothing_read, *encoded.state), x)[1]
