"""Targets that are written as edits of their inputs (Stahlberg and Kumar, 2020).

An edit is three ids: a tag, the end of a span of the input, and a token. The span starts where the
one before it has ended. It is kept, deleted, or replaced by the token, and only then does the token
matter. Replacing an empty span inserts.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from rapidfuzz.distance import Levenshtein

from mtf_lib.data.examples.lone_pairs import LonePairExamples
from mtf_lib.data.examples.text import Prompt, Sizes
from mtf_lib.data.records import Pair
from mtf_lib.data.row_format import RowFormat
from mtf_lib.data.shard_text import TokenizedPairs
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.system.errors import UserError

# Tags and ends count from here, to leave out the ids that end a text or are never generated.
FIRST_ID = 3
KEEP, DELETE, REPLACE = range(FIRST_ID, FIRST_ID + 3)


def edits(source: Sequence[int], target: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """The ids of each edit that turns `source` into `target`, by the fewest changed tokens."""
    for kind, start, end, first, last in Levenshtein.opcodes(source, target).as_list():
        if kind in ("equal", "delete"):
            yield KEEP if kind == "equal" else DELETE, FIRST_ID + end, FIRST_ID
            continue
        for taken, token in enumerate(target[first:last], 1):
            yield REPLACE, FIRST_ID + min(start + taken, end), token


def edited(source: Sequence[int], ids: Sequence[int]) -> list[int]:
    """What some edits make of `source`. An end that lies behind makes an empty span."""
    result: list[int] = []
    start = 0
    for tag, pointer, token in zip(ids[0::3], ids[1::3], ids[2::3], strict=False):
        end = max(pointer - FIRST_ID, start)
        if tag == KEEP:
            result += source[start:end]
        elif tag == REPLACE:
            result.append(token)
        start = end
    return result


@dataclass(frozen=True)
class EditExamples(LonePairExamples):
    """One pair in a row, whose target is the edits that make it."""

    stored_name = "EDITS"
    description = "each target is written as edits of its input"
    reads_prepared = False
    output_is_ids = False
    preview_note = "A target's ids are edits: a tag, a span's end and a token, in turn."

    def tokenize_pairs(
        self, pairs: Sequence[Pair], vocabulary: Vocabulary, rules: int, threads: int
    ) -> TokenizedPairs:
        """The ids of each pair's input, and those of its edits."""
        if max((*vocabulary.end_ids, *vocabulary.control_ids)) >= FIRST_ID:
            raise UserError(f"Edits need a vocabulary whose special ids are below {FIRST_ID}.")
        inputs, texts, *_ = super().tokenize_pairs(pairs, vocabulary, rules, threads)
        longest = vocabulary.usable - FIRST_ID - 1
        targets = []
        for pair, source, text in zip(pairs, inputs, texts, strict=True):
            if len(source) > longest:
                raise UserError(
                    f"{pair.where}: the input has {len(source)} tokens, and with this vocabulary "
                    f"an edit can point to at most {longest}. Use a larger one."
                )
            targets.append(np.array([*edits(source.tolist(), text.tolist())], np.int32).ravel())
        return TokenizedPairs(inputs, targets, targets_are_tokens=False)

    def kept_sizes(self, inputs: Sizes, targets: Sizes, row: RowFormat) -> tuple[Sizes, Sizes]:
        """The token counts of pairs once cut. Edits point into their input, so none is cut."""
        if inputs.max() >= row.length:
            raise UserError(
                f"The longest input has {inputs.max()} tokens and an end, and edits need it whole. "
                f"Raise sequence_length from {row.length}."
            )
        return super().kept_sizes(inputs, targets, row)

    def decode(self, prompt: Prompt, output: list[int], vocabulary: Vocabulary) -> str:
        """The text that the edits in `output` make of the prompt."""
        return vocabulary.decode(edited(prompt.ids, output))
