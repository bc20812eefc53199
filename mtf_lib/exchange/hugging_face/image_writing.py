"""Writing a classifier of images as a Hugging Face model."""

import json
from collections.abc import Collection
from typing import Any

import numpy as np

from mtf_lib.checkpoint.reading import Checkpoint
from mtf_lib.data.vocabulary.kinds import ByteVocabulary
from mtf_lib.exchange.hugging_face.defaults import config_settings
from mtf_lib.exchange.hugging_face.differences import differences
from mtf_lib.exchange.hugging_face.families import IMAGE_FAMILIES
from mtf_lib.exchange.hugging_face.family import EXPORT_ADVICE
from mtf_lib.exchange.hugging_face.folder import CONFIG
from mtf_lib.exchange.hugging_face.image_family import PREPROCESSOR
from mtf_lib.exchange.hugging_face.writing import their_tensors, write_weights
from mtf_lib.exchange.importing import recipe_configuration
from mtf_lib.exchange.links import check_links
from mtf_lib.exchange.settings import ForeignSettings
from mtf_lib.system import files
from mtf_lib.system.errors import UserError


class ImageExport:
    """The files of the Hugging Face model that computes just what `model` does.

    It raises if there is none. `variables` are the names of the model's weights.
    """

    def __init__(self, model: Any, variables: Collection[str]) -> None:
        family = next((x for x in IMAGE_FAMILIES.values() if type(model) is x.model_class), None)
        if family is None:
            raise UserError(
                f"Hugging Face has no model like this {type(model).__name__}. {EXPORT_ADVICE}"
            )
        self._config = family.config(model) | {
            "model_type": family.model_type,
            "num_channels": model.colors,
            "id2label": {str(number): name for number, name in enumerate(model.class_names)},
        }
        self._processor = family.processor(model) | {
            "image_mean": np.broadcast_to(model.pixel_mean, model.colors).tolist(),
            "image_std": np.broadcast_to(model.pixel_stddev, model.colors).tolist(),
        }
        processor = ForeignSettings(f"Its {PREPROCESSOR}", self._processor)
        recipe = family.recipe(config_settings(CONFIG, self._config), processor)
        processor.check()
        nearest = recipe_configuration(recipe).any_model(ByteVocabulary())
        mismatches = list(dict.fromkeys(differences(model, nearest)))
        if mismatches:
            raise UserError(
                f"Hugging Face's {family.model_type} cannot hold this model. It has "
                f"{'; '.join(mismatches)}. {EXPORT_ADVICE}"
            )
        self._links = {name: x for name, x in family.links(model).items() if name in variables}
        check_links(self._links, variables, f"Hugging Face's {family.model_type}")

    def write(self, checkpoint: Checkpoint, folder: str, dtype: str) -> None:
        """`config.json` is written last, so an export that was cut short does not load."""
        files.make_folder(folder)
        tensors = their_tensors(checkpoint, self._links, tokens=0)
        write_weights(((name, x.astype(dtype, copy=False)) for name, x in tensors), folder)
        config = self._config | {"torch_dtype": dtype}
        for name, values in (PREPROCESSOR, self._processor), (CONFIG, config):
            files.write_atomically(f"{folder}/{name}", json.dumps(values, indent=1) + "\n")
