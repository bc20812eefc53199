"""The records that `--data` names, with all their fields, for examples that are no plain texts."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from mtf_lib.data.readers import aligned, formats, generated, hf_datasets, tfds
from mtf_lib.data.readers.listing import file_identities, paths_of
from mtf_lib.data.readers.tables import Columns
from mtf_lib.data.reading import Notes
from mtf_lib.data.records import Preprocessor, Record
from mtf_lib.system.errors import UserError

Records = Callable[[], Iterable[Record]]


@dataclass(frozen=True)
class RecordSource:
    """Records that can be read again and again.

    Attributes:
        name: What messages call the data.
        identity: A text that changes whenever the records may have.
        records: Starts a new pass over them.
    """

    name: str
    identity: str
    records: Records
    notes: Notes = field(default_factory=Notes)

    @classmethod
    def of_list(cls, name: str, records: Sequence[Record]) -> "RecordSource":
        """A source of records that are in memory."""
        return cls(name, _digest(records), lambda: records)


def _digest(records: Iterable[Record]) -> str:
    """A hash of the records' values."""
    digest = hashlib.sha256()
    for record in records:
        digest.update(ascii(record.values).encode())
    return digest.hexdigest()


def _open(pattern: str, split: str, columns: Columns, notes: Notes) -> tuple[str, Records]:
    """The identity and the records of one pattern. `split` is a data set's default."""
    if pattern.startswith((tfds.PREFIX, hf_datasets.PREFIX)) and "#" in pattern:
        raise UserError(f"{pattern}: here, name the fields with --fields, and not after a '#'.")
    if pattern.startswith(tfds.PREFIX):
        dataset = tfds.Dataset(pattern, split)
        return dataset.identity, dataset.records
    if pattern.startswith(hf_datasets.PREFIX):
        hub_dataset = hf_datasets.HubDataset(pattern, split)
        return hub_dataset.identity, lambda: hub_dataset.records(None)
    if pattern.startswith(generated.PREFIX):
        return f"{pattern} {split}", generated.generated_records(pattern, split)
    if pattern.startswith(aligned.PREFIX):
        pairs = aligned.aligned_paths(pattern, notes)
        return repr(file_identities(path for pair in pairs for path in pair)), lambda: (
            x for pair in pairs for x in aligned.aligned_records(*pair, columns.reading, notes)
        )
    paths = paths_of(pattern, notes)
    return repr(file_identities(paths)), lambda: (
        record for path in paths for record in formats.records_in(path, columns, notes)
    )


def open_records(
    patterns: Sequence[str], split: str, columns: Columns, preprocessor: Preprocessor | None = None
) -> RecordSource:
    """The records of all `patterns`, in order, or what the user's `preprocessor` makes of them.

    `columns` holds the settings for reading, and the names by which a table's header is known.
    """
    notes = Notes()
    name = patterns[0] + (f" and {len(patterns) - 1} more" if len(patterns) > 1 else "")
    opened = [_open(pattern, split, columns, notes) for pattern in patterns]

    def as_stored() -> Iterator[Record]:
        for _, records in opened:
            yield from itertools.islice(records(), columns.reading.limit)

    if preprocessor is None:
        identity = repr(([identity for identity, _ in opened], columns.reading.identity))
        return RecordSource(name, identity, as_stored, notes)

    def preprocessed() -> Iterator[Record]:
        left_out = 0
        for record in as_stored():
            results = list(record.preprocessed_records(preprocessor))
            left_out += not results
            yield from results
        if left_out:
            notes.warning(f"The preprocessor left out {left_out} record(s) of {name}.")

    # Nothing tells whether code has changed, so the identity is a digest of all that it gives.
    return RecordSource(name, _digest(preprocessed()), preprocessed, notes)
