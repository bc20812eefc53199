"""The examples of a masked language model: texts between a start and an end token."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mtf_lib.data import token_ids
from mtf_lib.data.corpus import Corpus
from mtf_lib.data.examples.denoising import DenoisingExamples
from mtf_lib.data.examples.text import Prompt
from mtf_lib.data.features import UNSCORED, Example
from mtf_lib.data.row_format import RowFormat
from mtf_lib.data.rows import DocumentRows, Rows
from mtf_lib.data.span_corruption import SpanCorruption
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.system.errors import UserError


class _BracketedRows(DocumentRows):
    """Rows in which each piece of a document stands between a start and an end token."""

    margin = 2

    @cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        """A text that differs if any row does, by which a resumed run can tell changed data."""
        return f"bracketed-{self._packing.key}"

    def _example(self, start: int, stop: int) -> Example:
        """These tokens of the corpus as `inputs`, in their brackets, and bare as `targets`."""
        vocabulary = self._corpus.vocabulary
        ids = token_ids.without_end(self._corpus.tokens(start, stop), vocabulary).tolist()
        return {
            "inputs": np.array([vocabulary.start_id, *ids, vocabulary.eos_id]),
            "targets": np.array([UNSCORED, *ids, UNSCORED]),
        }


@dataclass(frozen=True)
class MaskedExamples(DenoisingExamples):
    """Documents, in which the model hides tokens itself. A prompt shows `mask_id` for each gap."""

    stored_name = "MASKED"
    description = "documents only, each between a start and an end token"
    preview_note = "The model hides some of these tokens anew in each step, and only those count"
    prompt_shares_row = False

    mask_id: int = 0

    def check_reads_pairs(self, name: str) -> None:
        """Refuses the data called `name`, which has been found to hold pairs."""
        raise UserError(
            f"{name} holds pairs, but a MaskedLanguageModel reads documents. To learn labels, add "
            "--gin_file parts/encoder.gin and set Encoder.classes."
        )

    def document_rows(
        self, corpus: Corpus, span: range, corruption: SpanCorruption | None, row_format: RowFormat
    ) -> Rows:
        """Packs the corpus's tokens at the positions `span` into rows. `corruption` is unused."""
        vocabulary = corpus.vocabulary
        is_special = self.mask_id in (*vocabulary.special_names, *vocabulary.sentinels)
        if not is_special and self.mask_id < vocabulary.usable and vocabulary.kind != "ids":
            raise UserError(
                f"The mask would have the id {self.mask_id}, which is an ordinary token's. Set "
                "Data.extra_ids = 1, or MaskedLanguageModel.mask_id."
            )
        if row_format.length <= _BracketedRows.margin:
            raise UserError("A MaskedLanguageModel needs a sequence_length of 3 or more.")
        return _BracketedRows(corpus, row_format.length, span)

    def unframed(self, ids: np.ndarray, vocabulary: Vocabulary) -> np.ndarray:
        """A text's ids without a start or an end token of its own, which `framed` will add."""
        return token_ids.without_start(super().unframed(ids, vocabulary), vocabulary)

    def framed(self, ids: list[int], vocabulary: Vocabulary) -> list[int]:
        """A text's ids between a start and an end token, as the model reads them."""
        return [vocabulary.start_id, *ids, vocabulary.eos_id]

    def decode(self, prompt: Prompt, output: list[int], vocabulary: Vocabulary) -> str:
        """The prompt with its gaps filled from `output`, which has an id for each framed token."""
        pairs = zip(prompt.ids, output[1:], strict=False)
        return vocabulary.decode([new if old == self.mask_id else old for old, new in pairs])

    def shown_tokens(self, example: Example) -> tuple[list[int], list[bool]]:
        """For a preview of the data: an example's tokens, and which of them may be hidden."""
        return example["inputs"].tolist(), (example["targets"] != UNSCORED).tolist()
