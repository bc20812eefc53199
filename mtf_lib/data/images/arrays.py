"""Images in a dict of arrays or an `.npz` file, which may be larger than memory."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from mtf_lib.data.arrays import as_dtype
from mtf_lib.data.features import SOURCE
from mtf_lib.data.fields import find_name
from mtf_lib.data.images.image_set import ImageSet, sort_class_names
from mtf_lib.data.images.pictures import from_array
from mtf_lib.data.npz_files import in_chunks
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log


class _Pixels:
    """Checked images of [examples, rows, columns] and perhaps colors. Messages call them `what`."""

    def __init__(self, given: Any, what: str) -> None:
        values = self._values = np.asarray(given)
        self.shape = values.shape
        if values.ndim not in (3, 4) or values.shape[3:] not in ((), (1,), (3,)) or not values.size:
            raise UserError(
                f"{what} has the shape {list(values.shape)}. Images are [examples, rows, columns], "
                "and may have 1 or 3 colours after that."
            )
        if values.dtype.kind not in "iuf" or not 0 <= values.min() <= values.max() <= 255:
            raise UserError(f"{what} must hold numbers from 0 to 255, or floats from 0 to 1.")
        self._scale = 1
        if values.dtype.kind == "f" and values.max() <= 1:
            log.info("%s holds floats from 0 to 1, which are scaled to 255", what)
            self._scale = 255

    def _as_bytes(self, values: np.ndarray) -> np.ndarray:
        rounded = np.rint(values * self._scale) if values.dtype.kind == "f" else values
        return np.ascontiguousarray(rounded, np.uint8)

    def add_to(self, digest: Any) -> None:
        """Hashes all the values."""
        for chunk in in_chunks(self._values):
            digest.update(self._as_bytes(chunk).data)

    def image(self, number: int) -> Image.Image:
        return from_array(self._as_bytes(self._values[number]))


def _as_labels(array: Any, num_images: int, what: str) -> list[Any]:
    """Checks an array with a class's name or number for each image, and gives it as a list."""
    labels = np.asarray(array)
    if labels.shape not in ((num_images,), (num_images, 1)):
        raise UserError(
            f"{what} has the shape {list(labels.shape)}, and needs one class's name or number "
            f"for each of {num_images} images."
        )
    labels = labels.astype(str) if labels.dtype.kind in "US" else as_dtype(labels, "int32", what)
    if labels.dtype.kind == "i" and labels.min() < 0:
        raise UserError(f"{what} has {labels.min()}, but classes are numbered from 0.")
    return labels.ravel().tolist()


def of_arrays(
    arrays: Mapping[str, Any], name: str, split: str, read_later: Callable[[str], Any] | None = None
) -> ImageSet:
    """The images and labels in a dict of arrays or an `.npz`, which messages call `name`.

    `split` chooses between `x_train` and `x_test`, in data that has both. `read_later` gives an
    array by its name, once `arrays` is closed.
    """

    def key_among(*wanted: str) -> str | None:
        return find_name(arrays, wanted)

    # As in the files that Keras ships.
    part = "train" if split == "train" or not key_among("x_test") else "test"
    image_key = key_among("image", "images", "x", f"x_{part}")
    label_key = key_among("label", "labels", "target", "y", f"y_{part}")
    if image_key is None:
        raise UserError(f"{name} needs an array 'image', and has {list(arrays)}.")
    if image_key.lower() == f"x_{part}":
        log.info("Reading '%s' of %s", image_key, name)
    images = _Pixels(arrays[image_key], f"'{image_key}' of {name}")
    count = images.shape[0]
    labels: list[Any] = [None] * count
    if label_key:
        labels = _as_labels(arrays[label_key], count, f"'{label_key}' of {name}")
    digest = hashlib.sha256()
    images.add_to(digest)
    digest.update(repr((images.shape, labels)).encode())
    source_key = key_among(SOURCE, "sources")

    def open_sources() -> ImageSet:
        """Only a model that reads them calls this, since the name may mean something else."""
        assert source_key
        given = (read_later or arrays.__getitem__)(source_key)
        sources = of_arrays({"image": given}, f"'{source_key}' of {name}", split)
        if sources.size != count:
            raise UserError(f"{name} has {sources.size} sources for {count} images.")
        return sources

    return ImageSet(
        identity=digest.hexdigest(),
        size=count,
        read=lambda number: (images.image(number), labels[number]),
        where=lambda number: f"{name}[{number}]",
        names=sort_class_names(label for label in labels if isinstance(label, str)),
        numbers=sorted({label for label in labels if isinstance(label, int)}),
        is_arrays=True,
        open_sources=open_sources if source_key else None,
    )
