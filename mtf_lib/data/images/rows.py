"""Batches of images, which are decoded as they are needed."""

import bisect
import copy
import hashlib
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from PIL import Image

from mtf_lib.data.features import IMAGE, LABEL, SOURCE, Example, Feature, HostBatch
from mtf_lib.data.images.image_set import ImageSet, Label
from mtf_lib.data.images.pictures import Augmentation, centre_crop
from mtf_lib.data.images.sources import class_names
from mtf_lib.data.rows import Rows, array_batch, read_in_threads
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

_LISTED = 5
# For smaller arrays, handing an image to a thread costs more than it saves.
_LEAST_VALUES_FOR_THREADS = 2**14


def listed(names: Sequence[str]) -> str:
    """The first few of some names, for a message."""
    first = ", ".join(names[:_LISTED])
    return f"{first}, ..." if len(names) > _LISTED else first


def _by_number(sets: Sequence[ImageSet], classes: Sequence[str], name: str) -> dict[Label, int]:
    """The model's class for each number that the data uses as a label.

    A number is a class's place, unless the model's classes are named by numbers. `classes` are the
    model's class names, and `name` is what messages call the data.
    """
    numbers = map(int, classes) if all(map(str.isdecimal, classes)) else range(len(classes))
    places: dict[Label, int] = {number: place for place, number in enumerate(numbers)}
    for number in (number for images in sets for number in images.numbers):
        if number not in places:
            raise UserError(
                f"{name} has the class {number}, but the model has {len(classes)}: "
                f"{listed(classes)}."
            )
    return places


def _by_name(sets: Sequence[ImageSet], classes: Sequence[str], name: str) -> dict[Label, int]:
    """Maps each class name that the data uses to an index into `classes`, the model's names.

    If they are as many but none matches, as with ImageNet's folders and its descriptions, they are
    paired in order. `name` is what messages call the data.
    """
    names = class_names(sets)
    places: dict[Label, int] = {label: place for place, label in enumerate(classes)}
    unknown = [label for label in names if label not in places]
    if not unknown:
        return places
    are_unnamed = list(classes) == list(map(str, range(len(classes))))
    if len(names) != len(classes) or (len(unknown) < len(names) and not are_unnamed):
        raise UserError(
            f"{name} has classes that the model lacks: {listed(unknown)}. The model's "
            f"{len(classes)} are {listed(classes)}."
        )
    if not are_unnamed:
        log.warning("The classes of %s are taken, in order, for %s.", name, listed(classes))
    return {x: number for number, x in enumerate(names)}


class ImageRows(Rows):
    """Images, one to a row.

    Args:
        features: Those that the model reads, of the image, its label and its source.
        classes: The names of the model's classes.
    """

    def __init__(
        self,
        sets: Sequence[ImageSet],
        features: tuple[Feature, ...],
        classes: Sequence[str],
        crop_share: float | None,
        name: str,
        augmentation: Augmentation | None = None,
    ) -> None:
        """Numbers the images of all `sets` in order, and matches their labels with `classes`.

        An image is scaled so that its centre crop has `crop_share` of its shorter side. `name` is
        what messages call the data.
        """
        self._sets = sets
        self._features = features
        self._crop_share = crop_share
        self._name = name
        self._augmentation = augmentation
        self._starts = list(itertools.accumulate((x.size for x in sets), initial=0))
        self._kept = np.arange(self._starts[-1])
        self._labelled = any(x.name == LABEL for x in features)
        reads_sources = any(x.name == SOURCE for x in features)
        self._sources = {id(x): x.open_sources() for x in sets if reads_sources and x.open_sources}
        self._check_sources()
        self._class_numbers = {}
        if self._labelled:
            self._class_numbers = _by_number(sets, classes, name) | _by_name(sets, classes, name)
        facts: tuple = [x.identity for x in sets], features, crop_share, self._class_numbers
        facts += tuple(x.identity for x in self._sources.values())
        self.fingerprint = hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]

    def _check_sources(self) -> None:
        """Refuses data that would teach a model to copy its source, or that would part a pair."""
        shapes = {x.name: x.shape for x in self._features}
        if SOURCE not in shapes and any(x.open_sources and not x.is_arrays for x in self._sets):
            log.warning("This model reads no source, so those of %s are left out.", self._name)
        if not {IMAGE, SOURCE} <= shapes.keys():
            return
        shows_all = all(map(operator.ge, shapes[SOURCE], shapes[IMAGE]))
        if shows_all and len(self._sources) < len(self._sets):
            raise UserError(
                f"{self._name} needs a source for each image. Give aligned:SOURCES,IMAGES, or an "
                ".npz with an array 'source'."
            )
        if self._augmentation and self._sources:
            raise UserError("Data.augmentation would change an image, but not its source.")

    def __len__(self) -> int:
        return len(self._kept)

    def _locate(self, row: int) -> tuple[ImageSet, int]:
        """The set that holds a row's image, and the image's number in it."""
        number = int(self._kept[row])
        place = bisect.bisect(self._starts, number) - 1
        return self._sets[place], number - self._starts[place]

    def where(self, row: int) -> str:
        """The file, or the place in an array, that a row's image comes from."""
        images, number = self._locate(row)
        return images.where(number)

    def _class_of(self, label: Label, row: int) -> np.ndarray:
        """The number of the model's class for the label of a row."""
        if label is None:
            raise UserError(f"{self.where(row)} has no label, which this model needs.")
        return np.asarray(self._class_numbers[label])

    def _fitted(
        self, image: Image.Image, feature: Feature, is_array: bool, draw: Sequence[int] = ()
    ) -> Image.Image:
        """An image at the size and in the colours of `feature`. A `draw` seeds its augmentation."""
        rows, columns, colors = feature.shape
        image = image.convert("RGB" if colors == 3 else "L")
        size = columns, rows
        augmentation = self._augmentation if draw else None
        # This generator's numbers are the same in every version of NumPy.
        draws = np.random.RandomState(draw) if augmentation else None
        if augmentation and draws and augmentation.least_area < 1:
            image = augmentation.random_crop(image, size, draws)
        elif self._crop_share is None:
            image = image.resize(size, Image.Resampling.BILINEAR)
        elif not (is_array and image.size == size):
            image = centre_crop(image, size, self._crop_share)
        return augmentation.shift_and_flip(image, draws) if augmentation and draws else image

    def examples(self, row: int, draw: Sequence[int] = ()) -> Iterator[Example]:
        """A row's one example: its image at the model's size, augmented if there is a `draw`.

        `draw` holds numbers that seed the augmentation: the run's seed and the epoch. An image
        that has no source is its own, at the source's size.
        """
        images, number = self._locate(row)
        image, label = images.read(number)
        sources = self._sources.get(id(images))
        example = {}
        for feature in self._features:
            if feature.name == LABEL:
                example[LABEL] = self._class_of(label, row)
                continue
            if feature.name == IMAGE:
                image = self._fitted(image, feature, images.is_arrays, draw and [*draw, row])
            elif sources or not example:
                source, _ = sources.read(number) if sources else (image, None)
                image = self._fitted(source, feature, images.is_arrays)
            else:
                rows, columns, _ = feature.shape
                image = centre_crop(image, (columns, rows), share=1)
            example[feature.name] = np.asarray(image).reshape(feature.shape)
        yield example

    def pictures(self) -> Iterator[np.ndarray]:
        """The first array of each example, in order."""
        for row in range(len(self)):
            (example,) = self.examples(row)
            yield example[self._features[0].name]

    def _batch(self, batch_size: int, rows: Mapping[int, Iterable[Example]]) -> HostBatch:
        """A batch that holds `rows[i]` in place i. Its images are decoded in several threads."""
        is_quick = math.prod(self._features[0].shape) < _LEAST_VALUES_FOR_THREADS
        if not (is_quick and all(images.is_arrays for images in self._sets)):
            rows = read_in_threads(rows)
        return array_batch(self._features, batch_size, rows)

    def _subset(self, numbers: np.ndarray, suffix: str) -> "ImageRows":
        """The rows of some of the images. `suffix` tells their fingerprint from this one."""
        rows = copy.copy(self)
        rows._kept = np.sort(numbers)  # noqa: SLF001
        rows.fingerprint = f"{self.fingerprint}-{suffix}"
        return rows

    def holding_out(self, share: float) -> tuple["ImageRows", "ImageRows"]:
        """The rows to train on, and a `share` to evaluate on.

        That is a fixed random choice, since folders come class by class.
        """
        cut = int(len(self) * (1 - share))
        if not 0 < cut < len(self):
            raise UserError(f"{self._name} has {len(self)} images, too few to hold out {share}.")
        order = np.random.RandomState(0).permutation(len(self))
        return self._subset(order[:cut], f"kept-{cut}"), self._subset(order[cut:], f"held-{cut}")
