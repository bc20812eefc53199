"""What the models of images share."""

from collections.abc import Sequence
from dataclasses import dataclass

from mtf_lib.models.array_model import Model
from mtf_lib.models.form import IMAGE, LABEL, Feature, Form, Kind
from mtf_lib.system.checks import check_choice, check_count, check_number, check_switches
from mtf_lib.system.errors import UserError

MAX_IMAGE_SIZE = 2**14
MAX_CLASSES = 2**20


@dataclass(frozen=True, kw_only=True)
class ImageModel(Model):
    """Reads `image`, in values from 0 to 255, and `label`. Images of other sizes are fitted.

    Attributes:
        image_size: One number, or the rows and the columns.
        colors: 1 for grey and 3 for RGB.
        classes: Their names, or their number. With None, a new run takes those of its data.
        crop_share: An image file is scaled so that its centre has this share of its shorter side.
    """

    image_size: int | Sequence[int]
    colors: int = 3
    classes: int | Sequence[str] | None = None
    crop_share: float = 1.0
    activation_dtype: str = "float32"

    def __post_init__(self) -> None:
        check_switches(self)
        name = type(self).__name__
        if len(self.size) != 2:
            raise UserError(f"image_size is one number or two, not {self.image_size!r}.")
        for size in self.size:
            check_count("image_size", size, most=MAX_IMAGE_SIZE)
        if self.colors not in (1, 3):
            raise UserError(f"colors must be 1 for grey or 3 for RGB, not {self.colors!r}.")
        if isinstance(self.classes, list | tuple):
            check_count("The number of classes", len(self.classes), 2, MAX_CLASSES)
        elif self.classes is not None:
            check_count("classes, if it is no list of names,", self.classes, 2, MAX_CLASSES)
        check_number(f"{name}.crop_share", self.crop_share, positive=True)
        if self.crop_share > 1:
            raise UserError(f"{name}.crop_share is at most 1, not {self.crop_share}.")
        check_choice("activation_dtype", self.activation_dtype, ["float32", "bfloat16"])

    @property
    def size(self) -> tuple[int, ...]:
        is_pair = isinstance(self.image_size, list | tuple)
        return tuple(self.image_size) if is_pair else (self.image_size,) * 2  # type: ignore[arg-type,return-value]

    @property
    def reads_labels(self) -> bool:
        return True

    @property
    def usual_classes(self) -> int:
        """How many it is sized for until it has seen data."""
        return 10

    @property
    def class_names(self) -> tuple[str, ...]:
        classes = self.classes or self.usual_classes
        names = range(classes) if isinstance(classes, int) else classes
        return tuple(map(str, names)) if self.reads_labels else ()

    @property
    def form(self) -> Form:
        dims = tuple(zip(("rows", "columns", "_colors"), (*self.size, self.colors), strict=True))
        features = Feature(IMAGE, dims), *[Feature(LABEL, ())] * self.reads_labels
        return Form(Kind.ARRAYS, self.class_names, features=features, crop_share=self.crop_share)
