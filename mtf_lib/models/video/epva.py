"""Prediction among codes, with a visual analogy network (Wichers et al., 2018)."""

from dataclasses import dataclass
from typing import Annotated, Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.ramp import ramp
from mtf_lib.core.random import RandomStream
from mtf_lib.core.variables import scope
from mtf_lib.layers.frame_coder import FrameCoder
from mtf_lib.layers.joining import join
from mtf_lib.layers.linear import linear
from mtf_lib.layers.lstm import LSTM
from mtf_lib.models.bases.video_model import Forecast, Moment, VideoModel
from mtf_lib.system.settings import Count, InstanceOf, NonNegative, Whole


@dataclass(frozen=True, kw_only=True)
class EPVA(VideoModel):
    """An LSTM predicts codes from its own. A frame is drawn from the first one, by analogy.

    Attributes:
        coder: Turns a frame into a code, and back.
        units: Those of the LSTM and of the analogy network.
        code_weight: That of the codes' squared error, to which it rises over `warmup_steps`.
        warmup_steps: The steps over which `code_weight` is reached.
    """

    coder: Annotated[FrameCoder, InstanceOf(FrameCoder)] = FrameCoder(size=64)
    units: Count = 256
    code_weight: NonNegative = 0.1
    warmup_steps: Annotated[int, Whole(least=0)] = 10_000

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_halves(self.coder.halvings, "coder")

    def begin(
        self, first: mtf.Tensor, seen: mtf.Tensor | None, random: RandomStream
    ) -> tuple[Any, None]:
        code, skips = self.coder.encode(mtf.cast(first, self.dtype))
        return (LSTM(self.units).zeros(code), code, (code, skips)), None

    def next_frame(self, moment: Moment, state: Any) -> Forecast:
        """After the given frames it reads no frame, not even in training."""
        memory, code, (first_code, skips) = state
        (last,) = moment.frames
        given, _ = self.coder.encode(mtf.cast(last, self.dtype))
        is_given = mtf.cast(moment.is_given, self.dtype)
        code = given * is_given + code * (1 - is_given)
        with scope("next"):
            x = moment.modulated(code, "action", moment.action)
            memory, y = LSTM(self.units).step(None, memory, x)
            predicted = mtf.tanh(
                linear(y, "output", [y.shape[-1]], [code.shape[-1]], use_bias=True)
            )
        analogy = join([first_code, predicted - first_code], "_inputs")
        hidden = mtf.Dimension("_hidden", self.units)
        analogy = mtf.relu(linear(analogy, "analogy", [analogy.shape[-1]], [hidden], use_bias=True))
        frame = self.coder.decode(analogy, skips, last.shape[-1])
        penalty = None
        if moment.sees_future:
            true_code, _ = self.coder.encode(mtf.cast(moment.target, self.dtype))
            squares = mtf.square(mtf.to_float(predicted - true_code))
            weight = ramp(last.mesh, self.warmup_steps) * self.code_weight
            penalty = mtf.reduce_mean(squares, reduced_dim=code.shape[-1]) * weight
        return Forecast(frame, (memory, predicted, (first_code, skips)), predicted, penalty)
