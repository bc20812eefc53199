"""Shake-shake (Gastaldi, 2017): a residual classifier that mixes two branches at random."""

from dataclasses import dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.random import RandomStream
from mtf_lib.core.variables import scope
from mtf_lib.layers.images import batch_norm, conv2d
from mtf_lib.models.bases.image_classifier import ImageClassifier
from mtf_lib.system.settings import Count, Whole

_STAGES = 3
_STEM_CHANNELS = 16


def _unit(
    x: mtf.Tensor, name: str, channels: int, window: int, stride: int, training: bool
) -> mtf.Tensor:
    """A convolution, and a batch norm."""
    y = conv2d(x, f"{name}/kernel", channels, window, stride, use_bias=False)
    return batch_norm(y, name, training)


def shake(first: mtf.Tensor, second: mtf.Tensor, random: RandomStream | None) -> mtf.Tensor:
    """A random mix for each example, whose gradient is that of another. Otherwise their mean."""
    if not random:
        return (first + second) / 2
    forward, backward = (
        mtf.cast(random.uniform(name, first.shape.dims[:1]), first.dtype)
        for name in ("forward_share", "backward_share")
    )
    difference = first - second
    return second + difference * backward + mtf.stop_gradient(difference * (forward - backward))


@dataclass(frozen=True, kw_only=True)
class ShakeShake(ImageClassifier):
    """Three stages of `stage_blocks` blocks. The defaults have 26 layers.

    The first stage has `d_model` channels. Each later one halves the image, and doubles those.

    Attributes:
        stage_blocks: The blocks in every stage.
    """

    uses_batch_statistics = True

    d_model: Count = 32
    stage_blocks: Annotated[int, Whole(most=1024)] = 4

    def _block(
        self, x: mtf.Tensor, channels: int, stride: int, random: RandomStream | None
    ) -> mtf.Tensor:
        training = random is not None
        branches = []
        for name in "first", "second":
            y = _unit(mtf.relu(x), f"{name}/layer_0", channels, 3, stride, training)
            branches.append(_unit(mtf.relu(y), f"{name}/layer_1", channels, 3, 1, training))
        if x.shape != branches[0].shape:
            x = _unit(mtf.relu(x), "shortcut", channels, 1, stride, training)
        return x + shake(branches[0], branches[1], random)

    def represent(self, x: mtf.Tensor, random: RandomStream | None) -> mtf.Tensor:
        """The features after the last stage."""
        x = _unit(x, "stem", _STEM_CHANNELS, 3, 1, training=random is not None)
        for stage in range(_STAGES):
            for block in range(self.stage_blocks):
                stride = 2 if stage and not block else 1
                with scope(f"stage_{stage}/block_{block}"):
                    x = self._block(x, self.d_model * 2**stage, stride, random)
        return mtf.relu(x)
