"""Examples that are a picture, and perhaps its class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mtf_lib.data.examples.arrays import ArrayExamples
from mtf_lib.data.examples.base import Classes
from mtf_lib.data.features import SOURCE, Feature
from mtf_lib.data.images.arrays import of_arrays
from mtf_lib.data.images.image_set import ImageSet
from mtf_lib.data.images.pictures import Augmentation
from mtf_lib.data.images.rows import ImageRows
from mtf_lib.data.images.sources import class_names, open_images
from mtf_lib.data.in_memory import name_in_messages
from mtf_lib.data.row_format import RowFormat
from mtf_lib.data.rows import Rows
from mtf_lib.data.tasks import SPLITS, DataFiles
from mtf_lib.system.errors import UserError


@dataclass(frozen=True)
class ImageExamples(ArrayExamples):
    """The first of `arrays` is the image, [rows, columns, colors]. Its label and source may follow.

    Attributes:
        labels: The names of the classes.
        declared_classes: The classes as the model's settings give them, if they do.
        crop_share: An image file is scaled so that its centre has this share of its shorter side.
            With None, all of it is stretched to the size.
    """

    medium = "images"

    labels: tuple[str, ...] = ()
    declared_classes: Classes | None = None
    crop_share: float | None = 1.0

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.labels

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.arrays[0].shape

    @property
    def source(self) -> Feature | None:
        """The array of the image from which the model makes another, if it reads one."""
        return next((x for x in self.arrays if x.name == SOURCE), None)

    def given_pictures(self, given: Any, name: str) -> ImageRows:
        """The rows of a list of paths, or of an array of images, for a model to start from.

        They are its sources, if it reads any, and otherwise its images.
        """
        is_paths = isinstance(given, list) and all(isinstance(x, str) for x in given)
        sets = (
            open_images(given, "validation")
            if is_paths
            else [of_arrays({"image": given}, name, "")]
        )
        return self.only([self.source or self.arrays[0]]).rows_of(sets, name)

    def rows_of(
        self, sets: Sequence[ImageSet], name: str, augmentation: Augmentation | None = None
    ) -> ImageRows:
        """The images of `sets` as rows for batches, at the model's size and with its classes.

        `name` is what messages call the data. `augmentation` changes images at random in training.
        """
        return ImageRows(sets, self.arrays, self.labels, self.crop_share, name, augmentation)

    def _read(self, data: DataFiles, setting: str) -> ImageRows:
        """The images that a `setting` of `data` lists: 'train' or 'evaluation'."""
        patterns = data.listed(setting)
        sets = open_images(patterns, SPLITS[setting])
        return self.rows_of(sets, ", ".join(patterns), data.augmentation)

    def rows_in_memory(
        self, given: Any, data: DataFiles, row_format: RowFormat, training: bool
    ) -> Rows:
        """The rows of a dict of images and labels. A `tf.data.Dataset` is read as plain arrays.

        `data` supplies the augmentation. `training` chooses between `x_train` and `x_test` if the
        dict has both. `row_format` matters only to text.
        """
        if not isinstance(given, Mapping):
            return super().rows_in_memory(given, data, row_format, training)
        name = name_in_messages(training)
        images = of_arrays(given, name, "train" if training else "test")
        return self.rows_of([images], name, data.augmentation)

    def classes_for_a_new_run(
        self, data: DataFiles, inherited: bool, suggested: Sequence[str] = ()
    ) -> Classes | None:
        """The names or number of the classes to give a new run's model. None if its own stay.

        A model that declares none takes the `suggested` ones, or else the training data's. Declared
        ones give way if they are `inherited` from `--init_from` and do not cover the data, or if
        they are only a number, for which the data has the names.
        """
        if not self.labels:
            return None
        if suggested and self.declared_classes is None:
            are_numbered = list(suggested) == list(map(str, range(len(suggested))))
            return len(suggested) if are_numbered else list(suggested)
        sets = open_images(data.listed("train"), "train", report=False)
        names = class_names(sets)
        count = max((number + 1 for images in sets for number in images.numbers), default=0)
        if names and count:
            raise UserError("Some of the data names its classes, and some numbers them.")
        if self.declared_classes is not None:
            covers_data = set(names) <= set(self.labels) if names else count == len(self.labels)
            is_counted = isinstance(self.declared_classes, int)
            lacks_only_names = is_counted and len(names) == len(self.labels)
            if covers_data or not (inherited or lacks_only_names):
                return None
        if (len(names) or count) < 2:
            has = f"only the class '{names[0] if names else 0}'" if names or count else "no labels"
            raise UserError(
                f"{', '.join(data.listed('train'))} has {has}. Put each class's images in a folder "
                "of its own, or give an .npz an array 'label'."
            )
        return names or count

    def traits(self) -> dict[str, object]:
        """The properties of this example format, including the image's shape, by name.

        Two models, such as a teacher and its student, can share a batch only if these are equal.
        """
        return super().traits() | {"image_size and colors": [self.image_shape]}
