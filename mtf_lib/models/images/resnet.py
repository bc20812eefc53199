"""The residual network for classifying images (He et al., 2015)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.random import RandomStream
from mtf_lib.core.variables import scope
from mtf_lib.layers.convolution import batch_norm, convolve, max_pool
from mtf_lib.layers.feature_maps import FeatureMap
from mtf_lib.layers.linear import linear
from mtf_lib.layers.stack import MAX_LAYERS
from mtf_lib.models.bases.image_classifier import ImageClassifier
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Count, CountOrZero, OneOf, Rate

EXPANSION = 4


class _Convolution(NamedTuple):
    """The shape of one convolution."""

    channels: int
    window: int
    stride: int = 1


@dataclass(frozen=True, kw_only=True)
class ResNet(ImageClassifier):
    """A classifier of images. The defaults are ResNet-50.

    Each stage after the first begins by halving the image.

    Attributes:
        stage_blocks: The blocks of each stage.
        stage_filters: The channels within a stage's blocks. A bottleneck gives four times as many.
        bottleneck: A block is three convolutions, with a narrow one between two of 1 x 1.
        stem: 'imagenet' quarters the image, by a 7x7 convolution and pooling. 'cifar' is one 3x3.
        stem_filters: The channels of the first convolution.
        head_hidden: The units of a ReLU layer before the classifier. 0 for none.
        norm_momentum: The decay of batch norm's moving averages.
    """

    uses_batch_statistics = True

    stage_blocks: Sequence[int] = (3, 4, 6, 3)
    stage_filters: Sequence[int] = (64, 128, 256, 512)
    bottleneck: bool = True
    stem: Annotated[str, OneOf("imagenet", "cifar")] = "imagenet"
    stem_filters: Count = 64
    head_hidden: CountOrZero = 0
    norm_momentum: Rate = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        stages = self.stage_blocks, self.stage_filters
        if not all(isinstance(x, list | tuple) for x in stages) or len(set(map(len, stages))) > 1:
            raise UserError(
                "ResNet.stage_blocks and ResNet.stage_filters take lists of one length, not "
                f"{stages[0]!r} and {stages[1]!r}."
            )
        for blocks, filters in zip(*stages, strict=True):
            check_count("Each of ResNet.stage_blocks", blocks)
            check_count("Each of ResNet.stage_filters", filters)
        check_count("The sum of ResNet.stage_blocks", sum(self.stage_blocks), most=MAX_LAYERS)

    @property
    def default_classes(self) -> int:
        """The number of classes until it has seen data: ImageNet's or CIFAR-10's, by the stem."""
        return 1000 if self.stem == "imagenet" else 10

    def _convolve_and_norm(
        self, x: FeatureMap, name: str, shape: _Convolution, training: bool, first_scale: float = 1
    ) -> FeatureMap:
        """A convolution, and a batch norm whose scale starts at `first_scale`."""
        with scope(name):
            x = convolve(x, "kernel", *shape)
            return batch_norm(x, training, self.norm_momentum, first_scale=float(first_scale))

    def _block(self, x: FeatureMap, filters: int, stride: int, training: bool) -> FeatureMap:
        """One residual block: `relu(shortcut(x) + branch(x))`."""
        if self.bottleneck:
            inner = [_Convolution(filters, 1), _Convolution(filters, 3, stride)]
            last = _Convolution(filters * EXPANSION, 1)
        else:
            inner = [_Convolution(filters, 3, stride)]
            last = _Convolution(filters, 3)
        y = x
        for number, shape in enumerate(inner):
            y = self._convolve_and_norm(y, f"layer_{number}", shape, training).mapped(mtf.relu)
        # The branch starts at zero, so that a deep network starts as a shallow one.
        y = self._convolve_and_norm(y, f"layer_{len(inner)}", last, training, first_scale=0)
        if stride > 1 or x.value.shape[-1] != y.value.shape[-1]:
            shortcut = _Convolution(last.channels, 1, stride)
            x = self._convolve_and_norm(x, "shortcut", shortcut, training)
        return y.mapped(lambda branch: mtf.relu(x.value + branch))

    def _stem(self, x: FeatureMap, training: bool) -> FeatureMap:
        """The layers before the first block."""
        if self.stem == "cifar":
            x = self._convolve_and_norm(x, "stem", _Convolution(self.stem_filters, 3), training)
            return x.mapped(mtf.relu)
        x = self._convolve_and_norm(x, "stem", _Convolution(self.stem_filters, 7, 2), training)
        return max_pool(x.mapped(mtf.relu), window=3, stride=2)

    def _stages(self, x: mtf.Tensor, training: bool) -> FeatureMap:
        """From normalized images to the last stage's features."""
        x = self._stem(FeatureMap.of(x), training)
        for stage, filters in enumerate(self.stage_filters):
            for block in range(self.stage_blocks[stage]):
                stride = 2 if stage > 0 and block == 0 else 1
                with scope(f"stage_{stage}/block_{block}"):
                    x = self._block(x, filters, stride, training)
        return x

    def regions(self, image: mtf.Tensor) -> mtf.Tensor:
        """The last stage's features, without the filler of a split."""
        features = self._stages(self._normalized(image), training=False)
        x = features.value
        for dim, size in zip(features.spatial_dims, features.size, strict=True):
            whole = f"_whole_{dim.name}"
            x = mtf.slice(mtf.rename_dimension(x, dim.name, whole), 0, size, whole)
        return x

    def represent(self, x: mtf.Tensor, random: RandomStream | None) -> mtf.Tensor:
        """From normalized images to the mean of the last stage's features."""
        features = self._stages(x, training=random is not None)
        y = features.mean([x.shape[0], features.value.shape[-1]])
        if self.head_hidden:
            hidden = mtf.Dimension("_hidden", self.head_hidden)
            y = mtf.relu(linear(y, "hidden", [y.shape[-1]], [hidden], use_bias=True))
        return y
