"""Telling the user which fields were read, which were left, and how many were empty."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from mtf_lib.data.fields import Fields, is_telling, pair_fields
from mtf_lib.data.reading import RULES, Notes, Reading
from mtf_lib.data.records import RawExample, Record, as_example

_MOST_LISTED, _MOST_KEPT = 12, 1000


@dataclass
class _Counts:
    """Of the records that were read by the same fields. `unread` is an ordered set."""

    records: int = 0
    empty: Counter[str] = field(default_factory=Counter)
    unread: dict[str, None] = field(default_factory=dict)


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_LISTED
    shown = ", ".join(f"'{name}'" for name in names[:_MOST_LISTED])
    return f"{shown} and {more} more" if more > 0 else shown


def _unread(record: Record, read: list[str]) -> list[str]:
    """The fields that are left. Of a nest that is partly read, those are its other paths."""
    if all(name in record.values for name in read):
        return [name for name in record.values if name and name not in read]
    lowered = {name.lower() for name in read}
    return [path for path in record.paths if path.lower() not in lowered]


class FieldCounts:
    """Follows one pass over some records. `what` names one that has no target: 'document'."""

    def __init__(self, name: str, what: str, is_users_choice: bool) -> None:
        self._name, self._what, self._is_users_choice = name, what, is_users_choice
        self._counts: dict[Fields, _Counts] = {}

    def add(self, record: Record, fields: Fields, texts: Mapping[str, str]) -> None:
        if fields not in self._counts:
            self._counts[fields] = _Counts()
        counts = self._counts[fields]
        counts.records += 1
        for name, text in texts.items():
            if not text or text.isspace():
                counts.empty[name] += 1
        if len(counts.unread) < _MOST_KEPT:
            counts.unread |= dict.fromkeys(_unread(record, fields.names))

    def _roles(self, fields: Fields) -> str:
        text = f"'{fields.text}'" + (f" and then '{fields.detail}'" if fields.detail else "")
        if fields.target is None:
            return f"{text} as the {self._what}"
        return f"{text} as the input, and '{fields.target}' as the target"

    def _doubt(self, fields: Fields, unread: list[str]) -> str:
        """How to choose another reading, if an unread field suggests one."""
        if self._is_users_choice or self._what == "prompt" or not any(map(is_telling, unread)):
            return ""
        pair = pair_fields([*fields.names, *unread], RULES) if fields.target is None else None
        if pair is None:
            return " To read others, name them with --fields."
        inputs = "+".join(pair.names[:-1])
        return (
            f" For pairs, give --fields {inputs},{pair.target}. For documents, --fields "
            f"{fields.text} ends this warning."
        )

    def report(self, notes: Notes) -> None:
        for fields, counts in self._counts.items():
            unread = list(counts.unread)
            empty = ", ".join(f"'{name}' in {count:,}" for name, count in counts.empty.items())
            doubt = self._doubt(fields, unread)
            message = (
                f"Read {counts.records:,} record(s) of {self._name}, with {self._roles(fields)}. "
                f"Empty: {empty or 'none'}. Left unread: {_listed(unread) or 'none'}.{doubt}"
            )
            is_half_a_pair = fields.target is not None and counts.empty.keys() - {fields.detail}
            (notes.warning if doubt or is_half_a_pair else notes.info)(message)

    def example(self, record: Record, reading: Reading) -> RawExample:
        """Counts a record, and gives its document or pair."""
        fields = record.fields(reading)
        texts = record.texts(fields)
        self.add(record, fields, texts)
        return as_example(fields, texts, record.where)


def counted_examples(
    name: str, records: Iterable[Record], reading: Reading, notes: Notes
) -> Iterator[RawExample]:
    """The example of each record. After the last, it notes how they were read."""
    counts = FieldCounts(name, "document", bool(reading.fields))
    for record in records:
        yield counts.example(record, reading)
    counts.report(notes)
