"""The examples of an encoder-decoder."""

from dataclasses import dataclass

import numpy as np

from mtf_lib.data.corpus import Corpus
from mtf_lib.data.examples.text import Sizes, TextExamples, documents_refused
from mtf_lib.data.features import SOURCE_FEATURES, TEXT_FEATURES, Example
from mtf_lib.data.row_format import RowFormat
from mtf_lib.data.rows import Rows
from mtf_lib.data.span_corruption import SpanCorruption
from mtf_lib.data.vocabulary.kinds import Vocabulary


@dataclass(frozen=True)
class Seq2SeqExamples(TextExamples):
    """A pair's input stands in the arrays `source`, and its target in a row of its own."""

    stored_name = "SEPARATE"
    description = "the input is in rows of its own"
    prompt_shares_row = False

    def row_lengths(self, length: int, target_length: int | None = None) -> dict[str, int]:
        """Each array's length by name: the encoder's `length`, and the decoder's `target_length`.

        With no `target_length`, all have `length`.
        """
        of_decoder = dict.fromkeys(TEXT_FEATURES, target_length or length)
        return of_decoder | dict.fromkeys(SOURCE_FEATURES, length)

    def document_rows(
        self, corpus: Corpus, span: range, corruption: SpanCorruption | None, row_format: RowFormat
    ) -> Rows:
        """Rows of the pairs that span corruption makes of documents. Without it, an error.

        `span` is the range of the corpus's tokens to use. Span corruption is T5's task of restoring
        the parts cut out of a text.
        """
        if corruption is None:
            raise documents_refused(corpus, ", or set Data.corruption = @SpanCorruption()")
        return super().document_rows(corpus, span, corruption, row_format)

    def kept_sizes(self, inputs: Sizes, targets: Sizes, row: RowFormat) -> tuple[Sizes, Sizes]:
        """The token counts of pairs once cut to fit the encoder's row and the decoder's.

        `inputs` and `targets` are the counts before that. An input leaves one position free for its
        end of sequence.
        """
        target_room = row.target_length or row.length
        return np.minimum(inputs, row.length - 1), np.minimum(targets, target_room)

    def space(self, inputs: Sizes, targets: Sizes, vocabulary: Vocabulary) -> dict[str, Sizes]:
        """How many positions each pair takes in the encoder's row and the decoder's, for packing.

        `inputs` and `targets` are token counts, one for each input-target pair. An input needs one
        more for its end of sequence.
        """
        return {"source": inputs + 1, "targets": targets}

    def _arrange(
        self, prompt: np.ndarray, targets: np.ndarray, kept: slice, vocabulary: Vocabulary
    ) -> Example:
        """An example's arrays: the encoder's `source`, and the decoder's `inputs` and `targets`.

        The decoder's inputs are the targets shifted right, after a start token. `kept`, the slice
        of the input that survived truncation, is unused.
        """
        shifted = np.append(vocabulary.start_id, targets[:-1])
        return {"source": prompt, "inputs": shifted, "targets": targets}
