"""Pairs whose target is written over the places of their input."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mtf_lib.data.corpus import Corpus
from mtf_lib.data.examples.text import Prompt, Sizes, TextExamples, documents_refused
from mtf_lib.data.features import UNSCORED, Example
from mtf_lib.data.records import Pair
from mtf_lib.data.row_format import RowFormat
from mtf_lib.data.rows import Rows
from mtf_lib.data.shard_text import TokenizedPairs
from mtf_lib.data.span_corruption import SpanCorruption
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.system.errors import UserError


@dataclass(frozen=True)
class AlignedExamples(TextExamples):
    """One pair in a row. Target i stands at input i, and nothing after the target's end counts."""

    stored_name = "ALIGNED"
    description = "each input has a row of its own, and its target stands at the same places"
    prompt_shares_row = False
    reads_prepared = False
    packs = False

    def document_rows(
        self, corpus: Corpus, span: range, corruption: SpanCorruption | None, row_format: RowFormat
    ) -> Rows:
        """Refuses a corpus of documents."""
        raise documents_refused(corpus)

    def tokenize_pairs(
        self, pairs: Sequence[Pair], vocabulary: Vocabulary, rules: int, threads: int
    ) -> TokenizedPairs:
        """The ids of each input and target. A target that is longer than its input is refused."""
        tokenized = super().tokenize_pairs(pairs, vocabulary, rules, threads)
        for pair, inputs, targets in zip(pairs, tokenized.inputs, tokenized.targets, strict=True):
            if len(targets) > len(inputs):
                raise UserError(
                    f"{pair.where}: the target has {len(targets)} tokens, and this model gives at "
                    f"most the input's {len(inputs)}. Fill the input up, as with spaces."
                )
        return tokenized

    def kept_sizes(self, inputs: Sizes, targets: Sizes, row: RowFormat) -> tuple[Sizes, Sizes]:
        """The token counts of pairs once cut to a row. An input leaves room for its end."""
        if row.truncate == "start" and np.any(inputs >= row.length):
            raise UserError(
                "--truncate start would move an input away from its target, which stands at the "
                "same places. Cut the end, or raise sequence_length."
            )
        return np.minimum(inputs, row.length - 1), np.minimum(targets, row.length)

    def space(self, inputs: Sizes, targets: Sizes, vocabulary: Vocabulary) -> dict[str, Sizes]:
        """The places that each pair takes: those of its input, with its end of sequence."""
        return {"inputs": inputs + 1}

    def _arrange(
        self, prompt: np.ndarray, targets: np.ndarray, kept: slice, vocabulary: Vocabulary
    ) -> Example:
        """An example's arrays: `prompt` as `inputs`, and `targets` filled up to its length."""
        unscored = np.full(len(prompt) - len(targets), UNSCORED)
        return {"inputs": prompt, "targets": np.append(targets, unscored)}

    def decode(self, prompt: Prompt, output: list[int], vocabulary: Vocabulary) -> str:
        """The text of the ids before the first end of sequence."""
        end = [*output, vocabulary.eos_id].index(vocabulary.eos_id)
        return vocabulary.decode([token for token in output[:end] if token < vocabulary.usable])

    def shown_tokens(self, example: Example) -> tuple[list[int], list[bool]]:
        """For a preview of the data: the input's tokens, and which have a target."""
        return example["inputs"].tolist(), (example["targets"] != UNSCORED).tolist()

    def shown_labels(self, example: Example, vocabulary: Vocabulary) -> str:
        """The example's target, as text."""
        targets = example["targets"]
        return vocabulary.decode(targets[targets != UNSCORED][:-1].tolist())
