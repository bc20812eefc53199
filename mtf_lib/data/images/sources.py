"""What `--data` names for a model of images: folders of image files, `.npz` files, or TFDS."""

import functools
import hashlib
import os
import unicodedata
from collections.abc import Sequence
from dataclasses import replace

from PIL import Image

from mtf_lib.data.images.arrays import of_arrays
from mtf_lib.data.images.image_set import ImageSet, Label, sort_class_names
from mtf_lib.data.images.pictures import SHEET, SUFFIXES, decode_image, is_own_picture
from mtf_lib.data.images.records import RecordIndex
from mtf_lib.data.npz_files import NpzReader
from mtf_lib.data.readers import aligned, tfds
from mtf_lib.data.readers.example_files import ExampleFile
from mtf_lib.data.readers.listing import absolute_glob, paths_of
from mtf_lib.data.readers.sources import PREFIXES
from mtf_lib.data.readers.token_records import holds_token_records
from mtf_lib.data.reading import Notes
from mtf_lib.system import files, text_files
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

MAX_FILE_BYTES = 2**29
_LISTED = 3
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}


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


def image_bytes(path: str) -> bytes:
    """An image file's bytes, with further tries if the storage fails."""
    return files.retrying(f"read {path}", lambda: _read_file(path))


def _is_picture(path: str) -> bool:
    """Whether a file is named as an image, and is not the contact sheet of those beside it."""
    if os.path.basename(path) == SHEET and is_own_picture(files.read_if_present(path) or b""):
        return False
    return text_files.suffix(path) in SUFFIXES


def _pictures_among(pattern: str, paths: Sequence[str], report: bool) -> list[str]:
    """Those of a pattern's `paths` that are image files. With `report`, it logs the others."""
    pictures = list(filter(_is_picture, paths))
    others = sorted(set(paths) - set(pictures))
    if others and report:
        log.warning(
            "Left out %d file(s) of %s that are not images, such as %s.",
            len(others),
            pattern,
            ", ".join(others[:_LISTED]),
        )
    return pictures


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
        return decode_image(image_bytes(path), path), labels[number]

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
        names=sort_class_names(labels),
        class_problem=class_problem,
    )


def _by_stem(pattern: str, report: bool) -> dict[str, str]:
    """The image files that a pattern names, by their place in its folder, without the suffix."""
    root = absolute_glob(pattern) + "/"
    paths = paths_of(pattern, Notes() if report else None)
    found: dict[str, str] = {}
    for path in _pictures_among(pattern, paths, report):
        place = path.removeprefix(root) if path.startswith(root) else os.path.basename(path)
        stem = os.path.splitext(place.removesuffix(".gz"))[0]
        if found.setdefault(stem, path) != path:
            raise UserError(f"{found[stem]} and {path} cannot both pair with one image.")
    return found


def _open_pairs(pattern: str, report: bool) -> ImageSet:
    """The images of `aligned:SOURCES,IMAGES`, each with the source of the same name."""
    source_pattern, image_pattern = aligned.split_pattern(pattern)
    sources, images = _by_stem(source_pattern, report), _by_stem(image_pattern, report)
    unpaired = sorted((sources | images)[stem] for stem in sources.keys() ^ images.keys())
    if unpaired:
        raise UserError(
            f"In {pattern}, {len(unpaired)} image(s) have none of the same name on the other "
            f"side, such as {unpaired[0]}."
        )
    if not images:
        raise UserError(f"{pattern} holds no image ({', '.join(SUFFIXES)}).")
    return replace(
        _open_image_files(image_pattern, list(images.values())),
        open_sources=lambda: _open_image_files(source_pattern, [sources[x] for x in images]),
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


def _open_examples(path: str) -> ImageSet:
    """The images of one of Tensor2Tensor's files, with their classes if they have any."""
    examples = ExampleFile(path)
    labels = [examples.read(n).get("image/class/label", [None])[0] for n in range(len(examples))]

    def read(number: int) -> tuple[Image.Image, Label]:
        content = examples.read(number, "image/encoded")["image/encoded"][0]
        return decode_image(content, examples.where(number)), labels[number]

    identity = hashlib.sha256(ascii((os.path.basename(path), labels)).encode()).hexdigest()
    numbers = sorted(set(labels) - {None})
    return ImageSet(identity, len(examples), read, examples.where, numbers=numbers)


def _open_pattern(pattern: str, split: str, report: bool, reader: NpzReader) -> list[ImageSet]:
    """A set for each `.npz` that a pattern names, and one for all its image files.

    With `report`, it logs which files it leaves out. `pattern` is a path, folder, glob or `tfds:`
    name. `split` is the default for data that has several.
    """
    if pattern.startswith(tfds.PREFIX):
        return [_open_tfds(pattern, split)]
    if pattern.startswith(aligned.PREFIX):
        return [_open_pairs(pattern, report)]
    if pattern.startswith(PREFIXES):
        raise UserError(f"{pattern} is read as text, and this model reads images.")
    paths = paths_of(pattern, Notes() if report else None)
    archives = [path for path in paths if path.lower().endswith(".npz")]
    records = list(filter(holds_token_records, paths))
    taken = {*archives, *records}
    others = [path for path in paths if path not in taken]
    pictures = _pictures_among(pattern, others, report)
    image_sets = list(map(_open_examples, records))
    for path in archives:
        with reader.opened(path) as archive:
            image_sets.append(of_arrays(archive, path, split, functools.partial(reader.read, path)))
    if not image_sets and not pictures:
        raise UserError(f"{pattern} holds no .npz and no image ({', '.join(SUFFIXES)}).")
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
    reader = NpzReader()
    return [x for pattern in patterns for x in _open_pattern(pattern, split, report, reader)]


def class_names(sets: Sequence[ImageSet]) -> list[str]:
    """The names of the classes of all `sets`, in order. Refuses a set whose classes are unclear."""
    for image_set in sets:
        if image_set.class_problem:
            raise UserError(image_set.class_problem)
    return list(dict.fromkeys(name for image_set in sets for name in image_set.names))
