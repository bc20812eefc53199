"""The examples of a model that restores corrupted text."""

from dataclasses import dataclass

from mtf_lib.data.corpus import Corpus
from mtf_lib.data.examples.text import TextExamples
from mtf_lib.data.features import Example
from mtf_lib.data.row_format import RowFormat
from mtf_lib.data.rows import DocumentRows, Rows
from mtf_lib.data.span_corruption import SpanCorruption
from mtf_lib.system.errors import UserError


@dataclass(frozen=True)
class DenoisingExamples(TextExamples):
    """Documents, of which the model reads only `targets`. It adds the noise itself."""

    stored_name = "DENOISED"
    description = "documents only"
    targets_are_text = False
    preview_note = "A Denoiser reads these tokens with noise, which it draws anew in each step"

    def check_reads_pairs(self, name: str) -> None:
        """Refuses the data called `name`, which has been found to hold pairs."""
        raise UserError(f"{name} holds pairs, but a Denoiser reads documents.")

    def document_rows(
        self, corpus: Corpus, span: range, corruption: SpanCorruption | None, row_format: RowFormat
    ) -> Rows:
        """Packs the corpus's tokens at the positions `span` into rows, unchanged.

        It ignores `corruption`, T5's span corruption, since a denoiser adds its own noise.
        """
        return DocumentRows(corpus, row_format.length, span)

    def shown_tokens(self, example: Example) -> tuple[list[int], list[bool]]:
        """For a preview of the data: an example's clean tokens, and which count in the loss.

        All of them do.
        """
        return example["targets"].tolist(), [True] * len(example["targets"])
