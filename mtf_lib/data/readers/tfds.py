"""A TensorFlow data set: `tfds:NAME[@SPLIT][#FEATURE[,FEATURE]]`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mtf_lib.compat.tfds import import_tfds
from mtf_lib.data.fields import usual_fields
from mtf_lib.data.records import Record
from mtf_lib.system import files
from mtf_lib.system.errors import UserError, suggest
from mtf_lib.system.progress import log

PREFIX = "tfds:"


class Dataset:
    """Looks in `TFDS_DATA_DIR`, and prepares the data set there if it is missing."""

    def __init__(self, pattern: str, default_split: str) -> None:
        self._pattern, self._tfds = pattern, import_tfds()
        rest, _, feature = pattern.removeprefix(PREFIX).partition("#")
        name, _, split = rest.partition("@")
        self._builder = self._prepared(name)
        self._split = self._choose_split(split, default_split)
        self._named = feature.split(",") if feature else []

    def _prepared(self, name: str) -> Any:
        tfds = self._tfds
        files.absolute(str(tfds.core.constants.DATA_DIR))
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
        splits = self._builder.info.splits
        if not split:
            split = "test" if default == "validation" and default not in splits else default
        try:
            examples = splits[split].num_examples
        except (KeyError, ValueError, AssertionError):
            raise UserError(
                f"{self._pattern} has no split '{split}'. Choose from {list(splits)}, "
                "as in tfds:NAME@SPLIT."
            ) from None
        if not examples:
            raise UserError(f"Split '{split}' of {self._pattern} is empty.")
        return split

    def choose_features(self, fields: Sequence[str] = ()) -> list[str]:
        """That of a document, or those of a pair. A target may be a class, given by its name."""
        features, kinds = self._builder.info.features, self._tfds.features
        texts = [name for name in features if isinstance(features[name], kinds.Text)]
        classes = [name for name in features if isinstance(features[name], kinds.ClassLabel)]
        named = usual_fields(tuple(texts), rules=1)
        usual = texts if len(texts) == 1 else named and named.names
        chosen = list(
            self._named or fields or usual or self._builder.info.supervised_keys or ["text"]
        )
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
        """That of the image, that of its class if it has one, and the names of the classes."""
        features, kinds = self._builder.info.features, self._tfds.features
        images = [name for name in features if isinstance(features[name], kinds.Image)]
        classes = [name for name in features if isinstance(features[name], kinds.ClassLabel)]
        usual = [
            x if len(x) == 1 else [name] for x, name in ((images, "image"), (classes, "label"))
        ]
        image, label, *_ = self._named + (usual[0] + usual[1])[len(self._named) :]
        if image not in images or (label not in classes and (classes or self._named[1:])):
            raise UserError(
                f"{self._pattern} has the images {images} and the classes {classes}. Choose "
                "among them, as in tfds:NAME#IMAGE,CLASS."
            )
        if not classes:
            return image, None, []
        names = features[label].names
        if len(set(names)) < features[label].num_classes:
            names = list(map(str, range(features[label].num_classes)))
        return image, label, names

    def shards(self) -> list[tuple[str, range]]:
        """The split's TFRecord files, and which records of each are in it."""
        kind = self._builder.info.file_format
        if kind not in (None, self._tfds.core.FileFormat.TFRECORD):
            raise UserError(f"{self._pattern} is stored as {kind.value}, and not as tfrecord.")
        parts = self._builder.info.splits[self._split].file_instructions
        return [(x.filename, range(x.skip, x.skip + x.take)) for x in parts]

    @property
    def identity(self) -> str:
        written = files.stat(f"{self._builder.data_dir}/dataset_info.json").mtime_nsec
        sizes = [(name, x.num_bytes) for name, x in self._builder.info.splits.items()]
        return f"{self._builder.data_dir} {written} {sizes} {self._split}"

    def _plain(self, value: Any, feature: Any = None) -> Any:
        if isinstance(value, dict):
            return {name: self._plain(x) for name, x in value.items()}
        value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        if isinstance(value, list):
            return [self._plain(x) for x in value]
        if isinstance(feature, self._tfds.features.ClassLabel) and value >= 0:
            return feature.int2str(value)
        return value.decode() if isinstance(value, bytes) else value

    def records(self, only: Sequence[str] = ()) -> Iterator[Record]:
        """In plain Python values. Reading `only` some features is faster: others are then None."""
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
        features, where = self._builder.info.features, self._pattern
        try:
            for number, example in enumerate(examples, 1):
                where = f"{self._pattern}, example {number}"
                values = {k: self._plain(x, features[k]) for k, x in example.items()}
                yield Record(where, dict.fromkeys(features) | values)
        except UnicodeDecodeError:
            raise UserError(f"{where}: this is not UTF-8.") from None
        except files.STORAGE_ERRORS as error:
            raise files.input_error(self._pattern, error) from error
