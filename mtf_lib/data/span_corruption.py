"""T5's pre-training task (Raffel et al., 2020): restore the spans that were cut out of a text."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import numpy as np

from mtf_lib.data.corpus import Corpus
from mtf_lib.data.features import Example
from mtf_lib.data.row_format import RowFormat
from mtf_lib.data.rows import Rows
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Number, Positive, Settings

if TYPE_CHECKING:
    from mtf_lib.data.examples.text import TextExamples

# A change to the examples that a corpus gives must raise this, since runs resume by row number.
VERSION = 1


def _split(total: int, parts: int, draws: np.random.RandomState) -> np.ndarray:
    """`parts` random sizes of 1 or more that add up to `total`. All such are equally likely."""
    cuts = np.sort(draws.permutation(total - 1)[: parts - 1]) + 1
    return np.diff(cuts, prepend=0, append=total)


@dataclass(frozen=True)
class SpanCorruption(Settings):
    """Turns a text into a pair, by cutting random spans out of it.

    The input has a sentinel in the place of each span. The target has it and then the span.

    Attributes:
        noise_density: The share of the tokens that are cut out.
        mean_span_length: The mean number of tokens in one cut.
    """

    noise_density: Annotated[float, Number(below=1, positive=True)] = 0.15
    mean_span_length: Positive = 3.0

    def counts(self, size: int) -> tuple[int, int]:
        """How many tokens a text of `size` loses, and in how many spans."""
        noise = max(round(size * self.noise_density), 1)
        return noise, max(min(round(noise / self.mean_span_length), noise, size - noise), 1)

    def __call__(
        self, ids: np.ndarray, sentinels: Sequence[int], draws: np.random.RandomState
    ) -> tuple[np.ndarray, np.ndarray]:
        """Cuts random spans out of a text's `ids`, and gives the input and the target, as in T5.

        In the input, the next id of `sentinels` stands for each span. The target has each of those
        ids followed by its span. `draws` is the random generator.
        """
        if not len(ids):
            return ids, ids
        noise, spans = self.counts(len(ids))
        sizes = np.empty(2 * spans + 1, int)
        sizes[1::2] = _split(noise, spans, draws)
        sizes[0::2] = _split(len(ids) - noise + 2, spans + 1, draws)
        sizes[[0, -1]] -= 1  # A span may open or close the text.
        parts = np.split(ids, np.cumsum(sizes)[:-1])
        inputs = [
            np.append(kept, mark) for kept, mark in zip(parts[:-1:2], sentinels, strict=False)
        ]
        targets = [
            np.append(mark, lost) for lost, mark in zip(parts[1::2], sentinels, strict=False)
        ]
        return np.concatenate([*inputs, parts[-1]]), np.concatenate(targets)


class CorruptedRows(Rows):
    """The documents are joined, and cut into texts that just fill a row once corrupted."""

    def __init__(
        self,
        corpus: Corpus,
        examples: "TextExamples",
        row_format: RowFormat,
        corruption: SpanCorruption,
        span: range,
    ) -> None:
        """Finds the longest text that still fits a row once corrupted, to cut `span` into those.

        It refuses rows that are too short, and a vocabulary with too few sentinels. `span` is the
        range of the corpus's tokens to use, and `examples` the model's example format. Sentinels
        are the tokens that stand for the parts that `corruption` cuts out.
        """
        self._corpus = corpus
        self._examples = examples
        self._row_format = row_format
        self._corruption = corruption
        self._span = span
        self.lengths = examples.row_lengths(row_format.length, row_format.target_length)
        self.is_remote = corpus.is_remote
        sizes = range(1, sum(self.lengths.values()))
        self._text_size = bisect.bisect(sizes, False, key=self._overflows)
        if self._text_size < 2:
            raise UserError("Span corruption needs a larger sequence_length or target_length.")
        _, needed = corruption.counts(self._text_size)
        sentinels = len(row_format.vocabulary.sentinels)
        if needed > sentinels:
            raise UserError(
                f"Span corruption of rows this long needs {needed} sentinels, and the vocabulary "
                f"has {sentinels}. For a new model, set Data.extra_ids."
            )
        self.fingerprint = (
            f"spans{VERSION}-{corpus.fingerprint}-{corruption.noise_density}-"
            f"{corruption.mean_span_length}-{self._text_size}-{span.start}-{span.stop}"
        )

    def _overflows(self, size: int) -> bool:
        """Whether a text of `size` tokens would, once corrupted, be too long for a row."""
        noise, spans = self._corruption.counts(size)
        input_size = np.asarray(size - noise + spans)
        target_size = np.asarray(noise + spans + 1)
        space = self._examples.space(input_size, target_size, self._row_format.vocabulary)
        return any(needed > self.lengths[name] for name, needed in space.items())

    def __len__(self) -> int:
        return -(-len(self._span) // self._text_size)

    def examples(self, row: int, draw: Sequence[int] = ()) -> Iterator[Example]:
        """The one example of a row: its text with spans dropped, as `row` and `draw` seed it."""
        vocabulary = self._row_format.vocabulary
        part = self._span[row * self._text_size :][: self._text_size]
        ids = self._corpus.tokens(part.start, part.stop).astype(np.int32)
        # An end of sequence inside a target would teach the model to stop there.
        ids = ids[ids != vocabulary.eos_id]
        draws = np.random.RandomState([number % 2**32 for number in (row, *draw)])
        inputs, targets = self._corruption(ids, vocabulary.sentinels, draws)
        yield self._examples.encode(inputs, np.append(targets, vocabulary.eos_id), self._row_format)
