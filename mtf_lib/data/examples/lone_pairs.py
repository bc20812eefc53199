"""Pairs that each have a row to themselves, for models that cannot keep packed ones apart."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mtf_lib.data.examples.seq2seq import Seq2SeqExamples
from mtf_lib.data.records import Pair
from mtf_lib.data.shard_text import TokenizedPairs
from mtf_lib.data.vocabulary.kinds import Vocabulary


@dataclass(frozen=True)
class LonePairExamples(Seq2SeqExamples):
    """The arrays of an encoder-decoder, with one pair in a row."""

    stored_name = "SEPARATE_UNPACKED"
    description = "each input and each target has a row of its own"
    packs = False


@dataclass(frozen=True)
class LineExamples(LonePairExamples):
    """The same, with an end of sequence after each line of an input. Blank lines do not count."""

    stored_name = "LINES"
    description = "each input has a row of its own, in which every line has an end"
    reads_prepared = False

    def encode_prompt(self, text: str, vocabulary: Vocabulary) -> list[int]:
        """The ids of an input's lines, with an end of sequence between them."""
        lines = vocabulary.encode_all([line for line in text.splitlines() if line.strip()])
        return [token for ids in lines for token in self.framed(ids.tolist(), vocabulary)][:-1]

    def tokenize_pairs(
        self, pairs: Sequence[Pair], vocabulary: Vocabulary, rules: int, threads: int
    ) -> TokenizedPairs:
        """The ids of each pair's input, line by line, and those of its target."""
        only_targets = [replace(pair, inputs="") for pair in pairs]
        targets = super().tokenize_pairs(only_targets, vocabulary, rules, threads).targets
        inputs = [np.array(self.encode_prompt(x.inputs, vocabulary), np.int32) for x in pairs]
        return TokenizedPairs(inputs, targets)
