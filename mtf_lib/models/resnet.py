"""The residual network for classifying images (He et al., 2015)."""

from collections.abc import Sequence
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.microbatches import Batch
from mtf_lib.core.variables import scope
from mtf_lib.layers.convolution import batch_norm, convolve, max_pool
from mtf_lib.layers.feature_maps import FeatureMap
from mtf_lib.layers.linear import linear
from mtf_lib.layers.losses import cross_entropy, rank
from mtf_lib.layers.stack import MAX_LAYERS
from mtf_lib.models.form import IMAGE, LABEL
from mtf_lib.models.image_model import ImageModel
from mtf_lib.system.checks import check_choice, check_count, check_number
from mtf_lib.system.errors import UserError

EXPANSION = 4


@dataclass(frozen=True, kw_only=True)
class ResNet(ImageModel):
    """Each stage after the first begins by halving the image. The defaults are ResNet-50.

    Attributes:
        stage_filters: The channels within a stage's blocks. A bottleneck gives four times as many.
        stem: 'imagenet' quarters the image, by a 7x7 convolution and pooling. 'cifar' is one 3x3.
        head_hidden: The units of a ReLU layer before the classifier. 0 for none.
        pixel_mean: For all colours or for each, as a share of 255. So is `pixel_stddev`.
    """

    stage_blocks: Sequence[int] = (3, 4, 6, 3)
    stage_filters: Sequence[int] = (64, 128, 256, 512)
    bottleneck: bool = True
    stem: str = "imagenet"
    stem_filters: int = 64
    head_hidden: int = 0
    label_smoothing: float = 0.0
    norm_momentum: float = 0.9
    pixel_mean: float | Sequence[float] = 0.45
    pixel_stddev: float | Sequence[float] = 0.225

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
        check_choice("ResNet.stem", self.stem, ["imagenet", "cifar"])
        check_count("ResNet.stem_filters", self.stem_filters)
        check_count("ResNet.head_hidden", self.head_hidden, least=0)
        for setting in "label_smoothing", "norm_momentum":
            check_number(f"ResNet.{setting}", getattr(self, setting), below=1)
        for setting in "pixel_mean", "pixel_stddev":
            value = getattr(self, setting)
            for x in value if isinstance(value, list | tuple) else [value]:
                check_number(f"ResNet.{setting}", x, positive=setting == "pixel_stddev")
            if isinstance(value, list | tuple) and len(value) != self.colors:
                raise UserError(f"ResNet.{setting} has {len(value)} colours, not {self.colors}.")

    @property
    def usual_classes(self) -> int:
        return 1000 if self.stem == "imagenet" else 10

    def _normalized(self, image: mtf.Tensor) -> mtf.Tensor:
        return ops.elementwise(
            lambda x: (tf.cast(x, tf.float32) / 255 - self.pixel_mean) / self.pixel_stddev,
            image,
            dtype=tf.float32,
        )

    def _layer(
        self,
        x: FeatureMap,
        name: str,
        training: bool,
        *shape: int,
        first_scale: float = 1.0,
    ) -> FeatureMap:
        """`shape` is the channels, the window and the stride."""
        with scope(name):
            x = convolve(x, "kernel", *shape)
            return batch_norm(x, training, self.norm_momentum, first_scale=first_scale)

    def _block(self, x: FeatureMap, filters: int, stride: int, training: bool) -> FeatureMap:
        *inner, last = (
            [(filters, 1, 1), (filters, 3, stride), (filters * EXPANSION, 1, 1)]
            if self.bottleneck
            else [(filters, 3, stride), (filters, 3, 1)]
        )
        y = x
        for number, shape in enumerate(inner):
            y = self._layer(y, f"layer_{number}", training, *shape).mapped(mtf.relu)
        # The branch starts at zero, so that a deep network starts as a shallow one.
        y = self._layer(y, f"layer_{len(inner)}", training, *last, first_scale=0.0)
        if stride > 1 or x.value.shape[-1] != y.value.shape[-1]:
            x = self._layer(x, "shortcut", training, last[0], 1, stride)
        return y.mapped(lambda branch: mtf.relu(x.value + branch))

    def logits(self, image: mtf.Tensor, training: bool) -> mtf.Tensor:
        dtype, is_large = tf.as_dtype(self.activation_dtype), self.stem == "imagenet"
        x = FeatureMap.of(mtf.cast(self._normalized(image), dtype))
        x = self._layer(x, "stem", training, self.stem_filters, *((7, 2) if is_large else (3, 1)))
        x = max_pool(x.mapped(mtf.relu), 3, 2) if is_large else x.mapped(mtf.relu)
        for stage, filters in enumerate(self.stage_filters):
            for block in range(self.stage_blocks[stage]):
                with scope(f"stage_{stage}/block_{block}"):
                    x = self._block(x, filters, 2 if stage and not block else 1, training)
        y = x.mean([image.shape[0], x.value.shape[-1]])
        if self.head_hidden:
            hidden = mtf.Dimension("_hidden", self.head_hidden)
            y = mtf.relu(linear(y, "hidden", [y.shape[-1]], [hidden], use_bias=True))
        labels = mtf.Dimension("labels", len(self.class_names))
        return linear(y, "labels", [y.shape[-1]], [labels], use_bias=True)

    def figures(self, logits: mtf.Tensor, label: mtf.Tensor, training: bool) -> Batch:
        classes = logits.shape[-1].size
        losses = cross_entropy(logits, label, classes, self.label_smoothing * training)
        place = rank(logits, label, classes)
        found = {"accuracy": mtf.equal(place, 0), "top_5_accuracy": mtf.less(place, 5)}
        return {"loss": losses.nats, **found} | (
            {"objective": losses.objective} if training else {}
        )

    def loss(self, batch: Batch, training: bool) -> Batch:
        return self.figures(self.logits(batch[IMAGE], training), batch[LABEL], training)

    def predict(self, batch: Batch) -> mtf.Tensor:
        return self.logits(batch[IMAGE], training=False)
