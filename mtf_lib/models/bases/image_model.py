"""What the models of images share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.data.examples.images import ImageExamples
from mtf_lib.data.features import IMAGE, LABEL, SOURCE, Feature
from mtf_lib.models.bases.array_model import Model
from mtf_lib.models.transformers.transformer import ActivationDtype
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Positive, Settings

MAX_IMAGE_SIZE = 2**14
MAX_CLASSES = 2**20


def _rows_and_columns(size: Any) -> tuple[int, ...]:
    return tuple(size) if isinstance(size, list | tuple) else (size, size)


def _check_size(setting: str, size: Any) -> None:
    if len(_rows_and_columns(size)) != 2:
        raise UserError(f"{setting} is one number or two, not {size!r}.")
    for side in _rows_and_columns(size):
        check_count(setting, side, most=MAX_IMAGE_SIZE)


@dataclass(frozen=True, kw_only=True)
class ImageModel(Settings, Model):
    """A model that reads `image`, in values from 0 to 255, and `label`. Images are scaled to fit.

    A subclass with a setting `source_size` also reads `source`, an image of that size.

    Attributes:
        image_size: One number, or the rows and the columns.
        colors: 1 for grey and 3 for RGB.
        classes: Their names, or their number. With None, a new run takes those of its data.
        crop_share: An image file is scaled so that its centre has this share of its shorter side.
            With None, all of it is stretched to the size.
    """

    image_size: int | Sequence[int]
    colors: int = 3
    classes: int | Sequence[str] | None = None
    crop_share: Positive | None = 1.0
    activation_dtype: ActivationDtype = "float32"

    def __post_init__(self) -> None:
        super().__post_init__()
        name = type(self).__name__
        for setting in "image_size", "source_size":
            size = getattr(self, setting, None)
            if size is not None or setting == "image_size":
                _check_size(setting, size)
        if self.colors not in (1, 3):
            raise UserError(f"colors must be 1 for grey or 3 for RGB, not {self.colors!r}.")
        if isinstance(self.classes, list | tuple):
            check_count("The number of classes", len(self.classes), 2, MAX_CLASSES)
        elif self.classes is not None:
            check_count("classes, if it is no list of names,", self.classes, 2, MAX_CLASSES)
        if (self.crop_share or 0) > 1:
            raise UserError(f"{name}.crop_share is at most 1, not {self.crop_share}.")

    @property
    def size(self) -> tuple[int, ...]:
        """The rows and the columns of an image."""
        return _rows_and_columns(self.image_size)

    @property
    def source_shape(self) -> tuple[int, ...] | None:
        """The rows and the columns of the image from which it makes another, if it reads one."""
        size = getattr(self, "source_size", None)
        return None if size is None else _rows_and_columns(size)

    @property
    def reads_labels(self) -> bool:
        """Whether an example has a class."""
        return True

    @property
    def default_classes(self) -> int:
        """How many classes the model is built with if neither its settings nor data give one."""
        return 10

    @property
    def class_names(self) -> tuple[str, ...]:
        """The names of its classes. Where only their number is known, '0', '1', and so on."""
        classes = self.classes or self.default_classes
        names = range(classes) if isinstance(classes, int) else classes
        return tuple(map(str, names)) if self.reads_labels else ()

    @property
    def example_format(self) -> ImageExamples:
        """An example is an image, [rows, columns, _colors], and its label if that is read."""
        rows, columns = self.size
        image = Feature(IMAGE, (("rows", rows), ("columns", columns), ("_colors", self.colors)))
        arrays = [image, Feature(LABEL, ())] if self.reads_labels else [image]
        if self.source_shape:
            dims = zip(("_rows", "_columns"), self.source_shape, strict=True)
            arrays.append(Feature(SOURCE, (*dims, image.dims[-1])))
        return ImageExamples(tuple(arrays), self.class_names, self.classes, self.crop_share)

    @property
    def dtype(self) -> tf.DType:
        """The type of its activations."""
        return tf.as_dtype(self.activation_dtype)

    def check_halves(self, times: int, setting: str) -> None:
        """Refuses an image size that cannot be halved as often as the named `setting` asks."""
        if times > max(self.size) or any(side % 2**times for side in self.size):
            raise UserError(
                f"With its {type(self).__name__}.{setting}, the model halves an image {times} "
                f"times, which image_size = {self.image_size} does not allow."
            )

    def centred(self, image: mtf.Tensor) -> mtf.Tensor:
        """Values from 0 to 255, as activations from -1 to 1."""
        return mtf.cast(mtf.to_float(image) * (2 / 255) - 1, self.dtype)
