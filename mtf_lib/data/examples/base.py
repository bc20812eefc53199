"""The interface between a model and its data."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.data.features import Feature
from mtf_lib.data.row_format import RowFormat
from mtf_lib.data.rows import Rows
from mtf_lib.data.tasks import DataFiles
from mtf_lib.system.errors import UserError

# The number of a model's classes, or their names.
Classes = int | Sequence[str]


class Examples(ABC):
    """What one example is to a model: which arrays it has, and how data becomes those.

    Attributes:
        medium: 'text', 'images' or 'arrays'. It decides which flags `mtf sample` takes.
        description: How such an example is read, in words for a message.
        targets_are_text: The model writes a text, which can be compared with a reference.
    """

    medium: ClassVar[str]
    description: ClassVar[str]
    targets_are_text: ClassVar[bool] = False

    @property
    @abstractmethod
    def count_names(self) -> tuple[str, ...]:
        """What the logs call the things that a loss is averaged over. The first is the unit."""

    @abstractmethod
    def features(self, length: int, target_length: int | None = None) -> list[Feature]:
        """The arrays of one row of a batch. The lengths matter only to text."""

    @abstractmethod
    def mask(self, batch: Mapping[str, mtf.Tensor]) -> mtf.Tensor:
        """Where a batch has something to predict: true for each such token, or example."""

    @abstractmethod
    def training_rows(self, data: DataFiles, row_format: RowFormat) -> tuple[Rows, Rows | None]:
        """The rows to train on, and those to evaluate on, if any."""

    @abstractmethod
    def held_out_rows(self, data: DataFiles, row_format: RowFormat) -> Rows | None:
        """The rows to evaluate on, if any."""

    @abstractmethod
    def rows_in_memory(
        self, given: Any, data: DataFiles, row_format: RowFormat, training: bool
    ) -> Rows:
        """The rows of a dict or a `tf.data.Dataset`. `data` says only how to read it."""

    def check_mixable(self) -> None:
        """Refuses `Data.tasks`, unless these examples can be mixed."""
        raise UserError("Data.tasks mixes text. Give a model of arrays its files as --data.")

    @property
    def class_names(self) -> tuple[str, ...]:
        """The names of the classes that the examples have, if any."""
        return ()

    @property
    def image_shape(self) -> tuple[int, ...]:
        """The rows, columns and colours of an example that is an image. For others, an error."""
        raise UserError("`sample_images` is for an ImageTransformer.")

    def classes_for_a_new_run(
        self, data: DataFiles, inherited: bool, suggested: Sequence[str] = ()
    ) -> Classes | None:
        """The classes that a new run's model should be given. None if its own stay.

        Args:
            inherited: The model's own come from `--init_from`, and give way to other data.
            suggested: The names of the classes of a model that this one learns from.
        """
        return None

    def only(self, features: Sequence[Feature]) -> "Examples":
        """The same examples with just these of their arrays, for predicting without labels."""
        return self

    def traits(self) -> dict[str, object]:
        """All that two models must agree in to read the same batch, by its name in messages."""
        return {"way to read an example": self.description, "classes": list(self.class_names)}
