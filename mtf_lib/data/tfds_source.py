"""Text from a TensorFlow data set: `tfds:NAME[@SPLIT][#FEATURE]`."""

from collections.abc import Iterator
from typing import Any

from mtf_lib.core import files
from mtf_lib.core.errors import UserError, suggest
from mtf_lib.core.progress import log
from mtf_lib.data.formats import Document

PREFIX = "tfds:"


def import_tfds() -> Any:
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    # It would otherwise ask Google's bucket about every data set, local ones too.
    gcs_utils._is_gcs_disabled = True
    return tfds


class Dataset:
    """Looks in `TFDS_DATA_DIR`, and prepares the data set there if it is missing."""

    def __init__(self, pattern: str, default_split: str) -> None:
        self._pattern, self._tfds = pattern, import_tfds()
        rest, _, feature = pattern.removeprefix(PREFIX).partition("#")
        name, _, split = rest.partition("@")
        self._builder = self._prepared(name)
        self._split = self._choose_split(split, default_split)
        self._feature = self._choose_feature(feature)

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

    def _choose_feature(self, feature: str) -> str:
        features = self._builder.info.features
        texts = [name for name in features if isinstance(features[name], self._tfds.features.Text)]
        feature = feature or (texts[0] if len(texts) == 1 else "text")
        if feature not in texts:
            raise UserError(
                f"{self._pattern} has no text feature '{feature}'. Choose from {texts}, "
                "as in tfds:NAME#FEATURE."
            )
        return feature

    @property
    def identity(self) -> str:
        written = files.gfile.stat(f"{self._builder.data_dir}/dataset_info.json").mtime_nsec
        sizes = [(name, x.num_bytes) for name, x in self._builder.info.splits.items()]
        return f"{self._builder.data_dir} {written} {sizes} {self._split} {self._feature}"

    def documents(self) -> Iterator[Document]:
        in_order = self._tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
        examples = self._builder.as_dataset(split=self._split, read_config=in_order)
        texts = examples.map(lambda example: example[self._feature]).batch(256)
        number = 0
        try:
            for batch in texts.as_numpy_iterator():
                for text in batch:
                    number += 1
                    yield [text.decode()]
        except UnicodeDecodeError:
            raise UserError(f"{self._pattern}, example {number}: this is not UTF-8.") from None
        except files.STORAGE_ERRORS as error:
            raise UserError(f"Cannot read {self._pattern}: {files.reason(error)}.") from error
