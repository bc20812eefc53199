"""A TensorFlow data set: `tfds:NAME[@SPLIT][#FEATURE[,FEATURE]]`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mtf_lib.compat.tfds import import_tfds
from mtf_lib.data.fields import guess_fields
from mtf_lib.data.records import Record
from mtf_lib.system import files
from mtf_lib.system.errors import UserError, suggest
from mtf_lib.system.progress import log

PREFIX = "tfds:"


class Dataset:
    """One split of a TFDS data set, which is prepared in `TFDS_DATA_DIR` if it is not there."""

    def __init__(self, pattern: str, default_split: str) -> None:
        """Opens `tfds:NAME@SPLIT#FEATURES`, and prepares the data set if that is still to do."""
        self._pattern = pattern
        self._tfds = import_tfds()
        rest, _, feature = pattern.removeprefix(PREFIX).partition("#")
        name, _, split = rest.partition("@")
        self._builder = self._prepare_builder(name)
        self._split = self._choose_split(split, default_split)
        self._named_features = feature.split(",") if feature else []

    def _prepare_builder(self, name: str) -> Any:
        """The TFDS builder of a data set, after downloading and preparing it if need be."""
        tfds = self._tfds
        files.absolute(str(tfds.core.constants.DATA_DIR))  # Refuses a path that cannot be used.
        try:
            builder = tfds.builder(name)
            if not builder.is_prepared():
                log.info("Downloading and preparing %s", self._pattern)
                builder.download_and_prepare()
        except tfds.core.registered.DatasetNotFoundError:
            raise UserError(
                f"{self._pattern}: TFDS has no data set '{name}', and TFDS_DATA_DIR holds none."
                + suggest(name, tfds.list_builders(with_community_datasets=False))
            ) from None
        except Exception as error:  # A builder is arbitrary code, and may raise anything.
            raise UserError(f"Cannot prepare {self._pattern}: {error}") from error
        return builder

    def _choose_split(self, split: str, default: str) -> str:
        """The named `split`, or else the `default`, with "test" for a missing "validation"."""
        splits = self._builder.info.splits
        if not split:
            split = "test" if default == "validation" and default not in splits else default
        try:
            num_examples = splits[split].num_examples
        except (KeyError, ValueError, AssertionError):
            raise UserError(
                f"{self._pattern} has no split '{split}'. Choose from {list(splits)}, "
                "as in tfds:NAME@SPLIT."
            ) from None
        if not num_examples:
            raise UserError(f"Split '{split}' of {self._pattern} is empty.")
        return split

    def _features_of_type(self, feature_type: type) -> list[str]:
        """The names of the data set's features of a class, such as `tfds.features.Text`."""
        features = self._builder.info.features
        return [name for name in features if isinstance(features[name], feature_type)]

    def choose_features(self, fields: Sequence[str] = ()) -> list[str]:
        """The names of the features to read: a document's, or a pair's input and target.

        Those in the pattern win over `fields`, and those over a guess from the data set. A target
        may be a class label.
        """
        texts = self._features_of_type(self._tfds.features.Text)
        classes = self._features_of_type(self._tfds.features.ClassLabel)
        if len(texts) == 1:
            guessed = texts
        else:
            recognized = guess_fields(tuple(texts), rules=1)
            guessed = recognized.names if recognized else []
        supervised = self._builder.info.supervised_keys
        chosen = list(self._named_features or fields or guessed or supervised or ["text"])
        if len(chosen) > 2:
            raise UserError(f"{self._pattern} names {len(chosen)} features, and a pair has 2.")
        for name, choices in zip(chosen, (texts, texts + classes), strict=False):
            if name not in choices:
                raise UserError(
                    f"{self._pattern} has no text feature '{name}'. Choose from {choices}, "
                    "as in tfds:NAME#FEATURE or tfds:NAME#INPUT,TARGET."
                )
        return chosen

    def image_features(self) -> tuple[str, str | None, list[str]]:
        """The name of the image's feature, that of its label's or None, and the classes' names."""
        images = self._features_of_type(self._tfds.features.Image)
        classes = self._features_of_type(self._tfds.features.ClassLabel)
        image = images[0] if len(images) == 1 else "image"
        label = classes[0] if len(classes) == 1 else "label"
        if self._named_features:
            image = self._named_features[0]
        is_label_named = len(self._named_features) > 1
        if is_label_named:
            label = self._named_features[1]
        needs_label = bool(classes) or is_label_named
        if image not in images or (needs_label and label not in classes):
            raise UserError(
                f"{self._pattern} has the images {images} and the classes {classes}. Choose "
                "among them, as in tfds:NAME#IMAGE,CLASS."
            )
        if not classes:
            return image, None, []
        label_feature = self._builder.info.features[label]
        names = label_feature.names
        if len(set(names)) < label_feature.num_classes:  # Some names are missing, or repeated.
            names = list(map(str, range(label_feature.num_classes)))
        return image, label, names

    def shards(self) -> list[tuple[str, range]]:
        """The split's TFRecord files, and which records of each are in it."""
        file_format = self._builder.info.file_format
        if file_format not in (None, self._tfds.core.FileFormat.TFRECORD):
            raise UserError(
                f"{self._pattern} is stored as {file_format.value}, and not as tfrecord."
            )
        parts = self._builder.info.splits[self._split].file_instructions
        return [(part.filename, range(part.skip, part.skip + part.take)) for part in parts]

    @property
    def identity(self) -> str:
        """A text that changes whenever the split's examples may have."""
        written = files.stat(f"{self._builder.data_dir}/dataset_info.json").mtime_nsec
        sizes = [(name, split.num_bytes) for name, split in self._builder.info.splits.items()]
        return f"{self._builder.data_dir} {written} {sizes} {self._split}"

    def _to_python(self, value: Any, feature: Any = None) -> Any:
        """Converts NumPy values to Python's, bytes to text, and a class's number to its name.

        `feature` is the value's TFDS feature, which has the names if it is a class label.
        """
        if isinstance(value, dict):
            return {name: self._to_python(item) for name, item in value.items()}
        value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        if isinstance(value, list):
            return [self._to_python(item) for item in value]
        if isinstance(feature, self._tfds.features.ClassLabel) and value >= 0:
            return feature.int2str(value)
        return value.decode() if isinstance(value, bytes) else value

    def records(self, only: Sequence[str] = ()) -> Iterator[Record]:
        """A record of plain Python values for each example, in the order of the files.

        If `only` names some features, the others are None, which is faster.
        """
        in_order = self._tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
        data = self._builder.as_dataset(split=self._split, read_config=in_order)
        if only:
            batches = data.map(lambda example: {name: example[name] for name in only}).batch(256)
            examples = (
                dict(zip(batch, values, strict=True))
                for batch in batches.as_numpy_iterator()
                for values in zip(*batch.values(), strict=True)
            )
        else:
            examples = self._tfds.as_numpy(data)
        features = self._builder.info.features
        where = self._pattern
        try:
            for number, example in enumerate(examples, 1):
                where = f"{self._pattern}, example {number}"
                values = {
                    name: self._to_python(value, features[name]) for name, value in example.items()
                }
                yield Record(where, dict.fromkeys(features) | values)
        except UnicodeDecodeError:
            raise UserError(f"{where}: this is not UTF-8.") from None
        except files.STORAGE_ERRORS as error:
            raise files.input_error(self._pattern, error) from error
