"""What a run's settings say about the rows that its examples go into."""

from dataclasses import dataclass

from mtf_lib.data.reading import RULES
from mtf_lib.data.vocabulary.kinds import Vocabulary


@dataclass(frozen=True)
class RowFormat:
    """The vocabulary and the lengths of rows of text.

    Attributes:
        target_length: That of an encoder-decoder's rows of targets, if it is not `length`.
        truncate: Which end of an input is cut. A target only ever loses its end.
        rules: The version of the rules by which files become tokens.
        chat_loss: Which tokens of a conversation count in the loss. See `Data`.
        stride: If set, documents are read in windows that move on by this many tokens.
    """

    vocabulary: Vocabulary
    length: int
    target_length: int | None = None
    truncate: str = "end"
    rules: int = RULES
    chat_loss: str = "assistant"
    stride: int | None = None
