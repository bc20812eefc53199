"""Imports TensorFlow Datasets so that it leaves Google's bucket alone."""

from typing import Any


def import_tfds() -> Any:
    """The module `tensorflow_datasets`, with its look-ups in Google's bucket off."""
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    # It would otherwise ask Google's bucket about every data set, local ones too.
    gcs_utils._is_gcs_disabled = True
    return tfds
