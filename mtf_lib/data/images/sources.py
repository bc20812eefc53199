"""What `--data` names for a model of images: folders of image files, `.npz` files, or TFDS."""

import hashlib
import os
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from mtf_lib.data.arrays import as_dtype, opened_npz
from mtf_lib.data.fields import find_name
from mtf_lib.data.images.pictures import SUFFIXES, decode_image, from_array
from mtf_lib.data.images.records import RecordIndex
from mtf_lib.data.readers import tfds
from mtf_lib.data.readers.listing import absolute_glob, paths_of
from mtf_lib.data.readers.sources import PREFIXES
from mtf_lib.data.reading import Notes
from mtf_lib.system import files, text_files
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

# A class's name, its number, or none.
Label = str | int | None
MAX_FILE_BYTES = 2**29
_LISTED = 3
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}


@dataclass(frozen=True)
class ImageSet:
    """Images that can be read in any order.

    Attributes:
        identity: A text that tells these images from others.
        read: Gives the image with a number, and its label.
        where: What messages call the image with a number.
        names: The names of its classes, if it labels by name.
        numbers: The class numbers that it uses, if it labels by number.
        class_problem: A message on why its classes cannot be told, if they cannot.
        is_arrays: Its images come from arrays, and so may have the model's size already.
    """

    identity: str
    size: int
    read: Callable[[int], tuple[Image.Image, Label]]
    where: Callable[[int], str]
    names: Sequence[str] = ()
    numbers: Sequence[int] = ()
    class_problem: str = ""
    is_arrays: bool = False


def _sort_class_names(names: Iterable[str]) -> list[str]:
    """The distinct names in order: by value if all are numbers, and otherwise as texts."""
    distinct = sorted(set(names))
    return sorted(distinct, key=int) if all(map(str.isdecimal, distinct)) else distinct


def _as_uint8_images(given: Any, what: str) -> np.ndarray:
    """Checks images of [examples, rows, columns] and perhaps colors, and gives them as uint8.

    `what` names the array in messages.
    """
    values = np.asarray(given)
    if values.ndim not in (3, 4) or values.shape[3:] not in ((), (1,), (3,)) or not values.size:
        raise UserError(
            f"{what} has the shape {list(values.shape)}. Images are [examples, rows, columns], "
            "and may have 1 or 3 colours after that."
        )
    if values.dtype.kind not in "iuf" or not 0 <= values.min() <= values.max() <= 255:
        raise UserError(f"{what} must hold numbers from 0 to 255, or floats from 0 to 1.")
    if values.dtype.kind == "f" and values.max() <= 1:
        log.info("%s holds floats from 0 to 1, which are scaled to 255", what)
        values = values * 255
    return (np.rint(values) if values.dtype.kind == "f" else values).astype(np.uint8, copy=False)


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


def of_arrays(arrays: Mapping[str, Any], name: str, split: str) -> ImageSet:
    """The images and labels in a dict of arrays or an `.npz`, which messages call `name`.

    `split` chooses between `x_train` and `x_test`, in data that has both.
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
    images = _as_uint8_images(arrays[image_key], f"'{image_key}' of {name}")
    labels: list[Any] = [None] * len(images)
    if label_key:
        labels = _as_labels(arrays[label_key], len(images), f"'{label_key}' of {name}")
    digest = hashlib.sha256(np.ascontiguousarray(images).data)
    digest.update(repr((images.shape, labels)).encode())
    return ImageSet(
        identity=digest.hexdigest(),
        size=len(images),
        read=lambda number: (from_array(images[number]), labels[number]),
        where=lambda number: f"{name}[{number}]",
        names=_sort_class_names(label for label in labels if isinstance(label, str)),
        numbers=sorted({label for label in labels if isinstance(label, int)}),
        is_arrays=True,
    )


def _why_classes_are_unclear(pattern: str, relative_paths: Sequence[str]) -> str:
    """A message if the images' paths within a folder do not show their classes, or else ''."""
    loose = [name for name in relative_paths if "/" not in name]
    folders = sorted({name.split("/")[0] for name in relative_paths if "/" in name})
    if loose and folders:
        return (
            f"{pattern} has images such as {loose[0]} beside folders such as {folders[0]}, so "
            "their class is not clear. Name a folder that holds only a folder for each class."
        )
    are_splits = bool(folders) and {folder.lower() for folder in folders} <= _SPLITS
    if are_splits and all(path.count("/") > 1 for path in relative_paths):
        return (
            f"The folders of {pattern} ({', '.join(folders)}) look like splits, not classes. Name "
            "one of them, and another as --eval_data."
        )
    return ""


def _read_file(path: str) -> bytes:
    """An image file's bytes, unpacked if it is compressed. Refuses one that is too large."""
    blocks = []
    size = 0
    try:
        with text_files.open_bytes(path) as file:
            while block := file.read(2**18):
                blocks.append(block)
                size += len(block)
                if size > MAX_FILE_BYTES:
                    raise UserError(f"{path} is larger than the limit of {MAX_FILE_BYTES:,} bytes.")
    # Trying again would not mend these.
    except (FileNotFoundError, PermissionError, *text_files.UNPACKING_ERRORS) as error:
        raise UserError(f"Cannot read the image {path}: {files.reason(error)}.") from error
    return b"".join(blocks)


def _class_of_file(path: str, root: str) -> str:
    """The name of a file's folder directly under `root`, or else of the folder that it is in."""
    relative_path = path.removeprefix(root)
    if path.startswith(root) and "/" in relative_path:
        folder = relative_path.split("/")[0]
    else:
        folder = path.split("/")[-2]
    # macOS stores an accent apart from its letter, and a keyboard does not.
    return unicodedata.normalize("NFC", folder)


def _open_image_files(pattern: str, paths: Sequence[str]) -> ImageSet:
    """The image files at `paths`, which `pattern` has matched, labelled by their folders."""
    root = absolute_glob(pattern) + "/"
    labels = [_class_of_file(path, root) for path in paths]

    def read(number: int) -> tuple[Image.Image, Label]:
        path = paths[number]
        content = files.retrying(f"read {path}", lambda: _read_file(path))
        return decode_image(content, path), labels[number]

    identity = hashlib.sha256(os.fsencode(repr([*map(os.path.basename, paths), *labels])))
    class_problem = ""
    if any(path.startswith(root) for path in paths):
        relative_paths = [path.removeprefix(root) for path in paths]
        class_problem = _why_classes_are_unclear(pattern, relative_paths)
    return ImageSet(
        identity=identity.hexdigest(),
        size=len(paths),
        read=read,
        where=paths.__getitem__,
        names=_sort_class_names(labels),
        class_problem=class_problem,
    )


def _open_tfds(pattern: str, split: str) -> ImageSet:
    """The images of a `tfds:` pattern. `split` is the one to read if it names none."""
    dataset = tfds.Dataset(pattern, split)
    image_feature, label_feature, names = dataset.image_features()
    index = RecordIndex(dataset)

    def where(number: int) -> str:
        return f"{pattern}, example {number + 1}"

    def read(number: int) -> tuple[Image.Image, Label]:
        features = index.features(number)
        class_number = features[label_feature].int64_list.value[0] if label_feature else -1
        picture = decode_image(features[image_feature].bytes_list.value[0], where(number))
        return picture, names[class_number] if class_number >= 0 else None

    return ImageSet(
        f"{dataset.identity} {image_feature} {label_feature}", len(index), read, where, names
    )


def _open_pattern(pattern: str, split: str, report: bool) -> list[ImageSet]:
    """A set for each `.npz` that a pattern names, and one for all its image files.

    With `report`, it logs which files it leaves out. `pattern` is a path, folder, glob or `tfds:`
    name. `split` is the default for data that has several.
    """
    if pattern.startswith(tfds.PREFIX):
        return [_open_tfds(pattern, split)]
    if pattern.startswith(PREFIXES):
        raise UserError(f"{pattern} is read as text, and this model reads images.")
    paths = paths_of(pattern, Notes() if report else None)
    archives = [path for path in paths if path.lower().endswith(".npz")]
    pictures = [path for path in paths if text_files.suffix(path) in SUFFIXES]
    others = sorted(set(paths) - set(archives) - set(pictures))
    image_sets = []
    for path in archives:
        with opened_npz(path) as archive:
            image_sets.append(of_arrays(archive, path, split))
    if not image_sets and not pictures:
        raise UserError(f"{pattern} holds no .npz and no image ({', '.join(SUFFIXES)}).")
    if others and report:
        log.warning(
            "Left out %d file(s) of %s that are not images, such as %s.",
            len(others),
            pattern,
            ", ".join(others[:_LISTED]),
        )
    return [*image_sets, _open_image_files(pattern, pictures)] if pictures else image_sets


def open_images(patterns: Sequence[str], split: str, report: bool = True) -> list[ImageSet]:
    """The image sets of all `patterns`. `split` is the default for data that has several.

    A pattern is a path, folder, glob or `tfds:` name. With `report`, files that are left out are
    logged.
    """
    if not patterns:
        raise UserError(
            "A model of images needs its data. Name folders, .npz files or tfds:NAME with --data."
        )
    return [
        image_set for pattern in patterns for image_set in _open_pattern(pattern, split, report)
    ]


def class_names(sets: Sequence[ImageSet]) -> list[str]:
    """The names of the classes of all `sets`, in order. Refuses a set whose classes are unclear."""
    for image_set in sets:
        if image_set.class_problem:
            raise UserError(image_set.class_problem)
    return list(dict.fromkeys(name for image_set in sets for name in image_set.names))
