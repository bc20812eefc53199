"""Examples that a program has in memory, packed into rows."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from mtf_lib.data.features import Example
from mtf_lib.data.pair_rows import row_bounds
from mtf_lib.data.rows import Rows


class ListedRows(Rows):
    """Rows that hold some examples in order. Unless they are `packed`, each row holds one."""

    def __init__(
        self, examples: Sequence[Example], lengths: Mapping[str, int], packed: bool
    ) -> None:
        self._examples = examples
        self.lengths = lengths
        names = [name for name in ("targets", "source") if name in lengths]
        sizes = [np.array([len(example[name]) for example in examples]) for name in names]
        room = [lengths[name] for name in names]
        self._bounds = row_bounds(sizes, room) if packed else np.arange(len(examples) + 1)
        digest = hashlib.sha256()
        for example in examples:
            digest.update(np.asarray(example["inputs"], np.int32).tobytes())
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def examples(self, row: int, draw: Sequence[int] = ()) -> Iterable[Example]:
        """The examples in a row. `draw` would seed random changes to them, and is not used."""
        return self._examples[self._bounds[row] : self._bounds[row + 1]]

    def unpacked(self, batches: Iterable[np.ndarray]) -> np.ndarray:
        """Each example's value, from a step's results of [batch, _examples] for all the batches."""
        rows = (row for batch in batches for row in batch)
        counts = np.diff(self._bounds)
        return np.concatenate([row[:count] for count, row in zip(counts, rows, strict=False)])
