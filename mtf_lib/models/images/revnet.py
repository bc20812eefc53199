"""RevNet (Gomez et al., 2017): a classifier whose memory in training does not grow with depth."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.random import RandomStream
from mtf_lib.core.reversible import reversible
from mtf_lib.core.variables import scope
from mtf_lib.layers.images import batch_norm, conv2d, max_pool
from mtf_lib.layers.joining import join
from mtf_lib.models.bases.image_classifier import ImageClassifier
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Count, OneOf, Whole

_EXPANSION = 4


@dataclass(frozen=True, kw_only=True)
class RevNet(ImageClassifier):
    """Has two halves of features, to each of which a block adds a function of the other.

    A stage opens with one more block, which is not reversible. After the first stage, that halves
    the image. The defaults are RevNet-104.

    Attributes:
        stage_blocks: The blocks of each stage.
        stage_filters: The channels within each stage's functions. With `bottleneck`, a half has
            four times as many.
        bottleneck: A block's functions are three convolutions, with a narrow middle.
        stem: 'imagenet' quarters the image, by a 7x7 convolution and pooling. 'cifar' is one 3x3.
    """

    uses_batch_statistics = True

    stage_blocks: Sequence[Annotated[int, Whole(least=0, most=1024)]] = (1, 1, 10, 1)
    stage_filters: Sequence[Count] = (64, 128, 256, 416)
    bottleneck: bool = True
    stem: Annotated[str, OneOf("imagenet", "cifar")] = "imagenet"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < len(self.stage_blocks) == len(self.stage_filters):
            raise UserError("RevNet.stage_blocks and RevNet.stage_filters need one length above 0.")

    def _function(
        self, name: str, filters: int, stride: int, training: bool, x: mtf.Tensor
    ) -> mtf.Tensor:
        """Convolutions, each after a batch norm and a ReLU."""
        shapes = [(filters, 3, stride), (filters, 3, 1)]
        if self.bottleneck:
            shapes = [(filters, 1, 1), (filters, 3, stride), (filters * _EXPANSION, 1, 1)]
        for number, shape in enumerate(shapes):
            layer = f"{name}/layer_{number}"
            x = mtf.relu(batch_norm(x, layer, training))
            x = conv2d(x, f"{layer}/kernel", *shape, use_bias=False)
        return x

    def _stage(
        self, halves: Sequence[mtf.Tensor], stage: int, training: bool
    ) -> Sequence[mtf.Tensor]:
        filters = self.stage_filters[stage]
        stride = 2 if stage else 1
        term = self._function("opening/f", filters, stride, training, halves[1])
        first, second = (
            conv2d(x, f"opening/shortcut_{number}", term.shape[-1], 1, stride, use_bias=False)
            for number, x in enumerate(halves)
        )
        first += term
        second += self._function("opening/g", filters, 1, training, first)
        functions = [
            functools.partial(self._function, f"block_{block}/{name}", filters, 1, training)
            for block in range(self.stage_blocks[stage])
            for name in "fg"
        ]
        return reversible(first, second, functions, training)

    def represent(self, x: mtf.Tensor, random: RandomStream | None) -> mtf.Tensor:
        """Both halves after the last stage."""
        training = random is not None
        shape = (self.stage_filters[0], *((3, 1) if self.stem == "cifar" else (7, 2)))
        halves: Sequence[mtf.Tensor] = [conv2d(x, f"stem_{number}", *shape) for number in range(2)]
        if self.stem == "imagenet":
            halves = [max_pool(half) for half in halves]
        for stage in range(len(self.stage_blocks)):
            with scope(f"stage_{stage}"):
                halves = self._stage(halves, stage, training)
        return mtf.relu(batch_norm(join(halves, "channels"), "final", training))
