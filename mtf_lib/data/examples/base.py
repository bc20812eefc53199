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
        """The units that the logs count in, such as ("tokens",) or ("examples", "tokens").

        Each is a name for the things that the loss is averaged over. The first is the main one.
        """

    @abstractmethod
    def features(self, length: int, target_length: int | None = None) -> list[Feature]:
        """The name, shape and type of each array in one row of a batch: the inputs of a step.

        For text, `length` is a row's tokens, and `target_length` those of an encoder-decoder's
        targets if they differ. Other formats ignore both.
        """

    @abstractmethod
    def mask(self, batch: Mapping[str, mtf.Tensor]) -> mtf.Tensor:
        """Where a batch has something to predict: true for each such token, or example."""

    @abstractmethod
    def training_rows(self, data: DataFiles, row_format: RowFormat) -> tuple[Rows, Rows | None]:
        """The rows to train on, and those to evaluate on, if any.

        `data` names the files and how to read them. `row_format` is the vocabulary and row lengths
        for text. A row is one entry of a batch.
        """

    @abstractmethod
    def held_out_rows(self, data: DataFiles, row_format: RowFormat) -> Rows | None:
        """The rows to evaluate on: `data`'s evaluation files, or a share of its training files.

        None if it has neither. `row_format` is the vocabulary and row lengths for text.
        """

    @abstractmethod
    def rows_in_memory(
        self, given: Any, data: DataFiles, row_format: RowFormat, training: bool
    ) -> Rows:
        """Turns `given`, a dict or a `tf.data.Dataset`, into rows to make batches of.

        `data` says only how to read it. `row_format` is the vocabulary and row lengths for text.
        `training` says whether the rows are to train on.
        """

    def check_mixable(self) -> None:
        """Raises unless this example format supports `Data.tasks`, a mixture of data sets.

        Only text does, and overrides this.
        """
        raise UserError("Data.tasks mixes text. Give a model of arrays its files as --data.")

    @property
    def class_names(self) -> tuple[str, ...]:
        """The names of the classes that the examples have, if any."""
        return ()

    @property
    def image_shape(self) -> tuple[int, ...]:
        """The rows, columns and colours of an example that is an image. For others, an error."""
        raise UserError("`sample_images` is for a generative model of images.")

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
        """This example format with just the arrays `features`, to predict without labels.

        By default nothing is dropped. Formats of arrays override this.
        """
        return self

    def traits(self) -> dict[str, object]:
        """The properties of this example format, keyed by what error messages call them.

        Two models, such as a teacher and its student, can share a batch only if these are equal.
        """
        return {"way to read an example": self.description, "classes": list(self.class_names)}
