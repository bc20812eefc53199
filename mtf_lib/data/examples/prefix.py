"""The examples of a prefix language model."""

from dataclasses import dataclass

from mtf_lib.data.examples.text import TextExamples


@dataclass(frozen=True)
class PrefixExamples(TextExamples):
    """A pair stands in one row, where an end of sequence parts the input from the target."""

    stored_name = "PREFIXED"
    description = "the input, an end of sequence, and then the target"
