"""Documents in windows that overlap, so that every token is scored with a long context."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from mtf_lib.data.corpus import Corpus
from mtf_lib.data.features import UNSCORED, Example
from mtf_lib.data.pair_rows import row_bounds
from mtf_lib.data.rows import DocumentRows


class WindowRows(DocumentRows):
    """Each token of `span` is a target once. A document's later windows each add `stride`."""

    def __init__(self, corpus: Corpus, length: int, span: range, stride: int) -> None:
        super().__init__(corpus, length, span)
        self.fingerprint = f"windows-{corpus.fingerprint}-{span}-{length}-{stride}"
        windows = []
        for document in self._documents():
            stops = [*document[length::stride], document.stop]
            for first_scored, stop in itertools.pairwise([document.start, *stops]):
                start = max(stop - length, document.start)
                windows.append((start, first_scored, stop, start == document.start))
        self._windows = np.array(windows)
        self._bounds = row_bounds([self._windows[:, 2] - self._windows[:, 0]], [length])

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def examples(self, row: int, draw: Sequence[int] = ()) -> Iterator[Example]:
        """An example for each window in the row. Short documents share one. `draw` is not used."""
        for start, first_scored, stop, is_first in self._windows[
            slice(*self._bounds[row : row + 2])
        ]:
            example = self._example(start, stop)
            if not is_first:
                example["inputs"][0] = self._corpus.tokens(start - 1, start)[0]
            targets = example["targets"].astype(np.int32)
            targets[: first_scored - start] = UNSCORED
            yield example | {"targets": targets}
