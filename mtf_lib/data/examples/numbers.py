"""Texts that each have a number as their target."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mtf_lib.data.examples.labels import LabelExamples, StartedLabelExamples
from mtf_lib.data.features import UNSCORED, Example
from mtf_lib.data.records import Pair
from mtf_lib.data.shard_text import TokenizedPairs
from mtf_lib.data.token_ids import encode_texts
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.system.errors import UserError


def _bytes_of_target(pair: Pair) -> np.ndarray:
    """The four bytes of a pair's target as a float32."""
    try:
        number = float(pair.targets)
    except ValueError:
        number = np.nan
    if not abs(number) <= float(np.finfo(np.float32).max):
        raise UserError(
            f"{pair.where}: the target must be a number such as 2.5, not '{pair.targets[:40]}'."
        )
    return np.array([number], "<f4").view(np.uint8).astype(np.int32)


@dataclass(frozen=True)
class NumberExamples(LabelExamples):
    """The target at an input's last token is the bits of a float32. `UNSCORED` is those of a NaN.

    A corpus holds only small whole numbers, so there it is four bytes.
    """

    stored_name = "NUMBERED"
    description = "each input has a number as its target"
    output_is_ids = False

    label_each: str = "sequence"

    def tokenize_pairs(
        self, pairs: Sequence[Pair], vocabulary: Vocabulary, rules: int, threads: int
    ) -> TokenizedPairs:
        """Each input's token ids, and the bytes of its target."""
        inputs = encode_texts([pair.inputs for pair in pairs], vocabulary, threads)
        return TokenizedPairs(inputs, list(map(_bytes_of_target, pairs)), targets_are_tokens=False)

    def _arrange(
        self, prompt: np.ndarray, targets: np.ndarray, kept: slice, vocabulary: Vocabulary
    ) -> Example:
        """An example's arrays: `prompt` as `inputs`, and the number's bits at its last token."""
        bits = targets[:-1].astype(np.uint8).view("<i4")
        return {"inputs": prompt, "targets": np.append(np.full(len(prompt) - 1, UNSCORED), bits)}

    def _in_words(self, classes: Sequence[int], vocabulary: Vocabulary) -> str:
        """The number that has these bits."""
        return " ".join(map(str, np.array(classes, np.int32).view(np.float32)))


@dataclass(frozen=True)
class StartedNumberExamples(NumberExamples, StartedLabelExamples):
    """The same with a start token before each input."""

    stored_name = "NUMBERED_AFTER_START"
    description = "each input, after a start token, has a number as its target"
