"""A family of Hugging Face's classifiers of images, and importing one."""

import fnmatch
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mtf_lib.data.vocabulary.kinds import ByteVocabulary
from mtf_lib.exchange.hugging_face.folder import SafetensorsReader, read_json
from mtf_lib.exchange.importing import ForeignModel
from mtf_lib.exchange.links import Links
from mtf_lib.exchange.settings import ForeignSettings, Recipe

PREPROCESSOR = "preprocessor_config.json"


class ImageFamily(ABC):
    """The translation, in both directions, between one of their architectures and a class of ours.

    Attributes:
        processor_defaults: What their processor takes for a setting that its file leaves out.
        usual_processor: The settings for a model that comes with no such file.
        idle_tensors: A pattern of the tensors that `transformers` does not compute with.
    """

    model_type: str
    model_class: type
    gin_file: str
    processor_defaults: Mapping[str, Any]
    usual_processor: Mapping[str, Any]
    idle_tensors: str

    @abstractmethod
    def bindings(self, config: ForeignSettings) -> dict[str, Any]:
        """Gin bindings for the architecture and the classes in a `config.json`."""

    @abstractmethod
    def scaling_bindings(
        self, processor: ForeignSettings, config: ForeignSettings
    ) -> dict[str, Any]:
        """Gin bindings for how a processor brings an image to the model's size."""

    @abstractmethod
    def links(self, model: Any) -> Links:
        """Maps each variable that a model of this depth may have to the tensor that holds it."""

    @abstractmethod
    def config(self, model: Any) -> dict[str, Any]:
        """The values of the `config.json` nearest to `model`, but for its classes."""

    @abstractmethod
    def processor(self, model: Any) -> dict[str, Any]:
        """The values of the processor that scales an image most nearly as `model` does."""

    def recipe(self, config: ForeignSettings, processor: ForeignSettings) -> Recipe:
        """The gin settings of the model that those two files describe."""
        for name in "do_normalize", "do_resize", "do_rescale":
            processor.expect(name, True)
        processor.expect("rescale_factor", 1 / 255)
        bindings = self.bindings(config) | self.scaling_bindings(processor, config)
        bindings[f"{self.model_class.__name__}.pixel_mean"] = processor.get("image_mean")
        bindings[f"{self.model_class.__name__}.pixel_stddev"] = processor.get("image_std")
        return Recipe(self.gin_file, bindings)

    def open(self, folder: Path, name: str, config: ForeignSettings) -> ForeignModel:
        """Opens a model for importing. Messages call it `name`. Its vocabulary is a placeholder."""
        path = folder / PREPROCESSOR
        defaults = self.processor_defaults if path.exists() else self.usual_processor
        processor = ForeignSettings(str(path), read_json(path), defaults)
        recipe = self.recipe(config, processor)
        processor.check()
        tensors = SafetensorsReader(folder)
        return ForeignModel(
            name=name,
            recipe=recipe,
            vocabulary=ByteVocabulary(),
            links=self.links,
            shapes=tensors.shapes,
            read=tensors.read,
            idle=fnmatch.filter(tensors.shapes, self.idle_tensors),
        )
