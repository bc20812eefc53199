"""Telling the user which fields were read, which were left, and how many were empty."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from mtf_lib.data.fields import TEMPLATE_VARIABLES, TOOLS, Fields, is_example_field, pair_fields
from mtf_lib.data.reading import RULES, Notes, Reading
from mtf_lib.data.records import RawExample, Record, as_example

_MOST_LISTED = 12
_MOST_UNREAD_KEPT = 1000


@dataclass
class _Counts:
    """A tally of the records that were read by the same fields.

    Attributes:
        empty: For each field that was read, in how many records it was blank.
        unread: The names of their other fields, as an ordered set.
    """

    records: int = 0
    empty: Counter[str] = field(default_factory=Counter)
    unread: dict[str, None] = field(default_factory=dict)


def _quote_names(names: list[str]) -> str:
    """The first few names in quotes, and a count of the rest."""
    more = len(names) - _MOST_LISTED
    shown = ", ".join(f"'{name}'" for name in names[:_MOST_LISTED])
    return f"{shown} and {more} more" if more > 0 else shown


def _unread_fields(record: Record, read: list[str]) -> list[str]:
    """A record's fields other than those in `read`. If one of those is nested, it gives paths."""
    if all(name in record.values for name in read):
        return [name for name in record.values if name and name not in read]
    lowered = {name.lower() for name in read}
    return [path for path in record.paths if path.lower() not in lowered]


class FieldCounts:
    """Tallies which fields one pass over some records reads, in order to tell the user.

    `name` is what messages call the data, and `noun` what they call a record with no target:
    such as 'document'. `is_users_choice` says that `--fields` chose the fields.
    """

    def __init__(self, name: str, noun: str, is_users_choice: bool) -> None:
        """Starts with no counts. The arguments only decide the wording of its messages.

        `name` is the data's, `noun` is 'document' or 'prompt', and `is_users_choice` says that
        `--fields` chose the fields.
        """
        self._name = name
        self._noun = noun
        self._is_users_choice = is_users_choice
        self._counts: dict[Fields, _Counts] = {}

    def add(self, record: Record, fields: Fields, texts: Mapping[str, str]) -> None:
        """Counts a record, of which `fields` were read and gave `texts`."""
        if fields not in self._counts:
            self._counts[fields] = _Counts()
        counts = self._counts[fields]
        counts.records += 1
        for name, text in texts.items():
            if not text or text.isspace():
                counts.empty[name] += 1
        if len(counts.unread) < _MOST_UNREAD_KEPT:
            counts.unread |= dict.fromkeys(_unread_fields(record, fields.names))

    def _describe_roles(self, fields: Fields) -> str:
        """A phrase that says what each field was read as."""
        text = f"'{fields.text}'" + (f" and then '{fields.detail}'" if fields.detail else "")
        if fields.target is None:
            return f"{text} as the {self._noun}"
        return f"{text} as the input, and '{fields.target}' as the target"

    def _advice(self, fields: Fields, unread: list[str]) -> str:
        """A hint to add to the log on `--fields`, if a field in `unread` looks like training data.

        `fields` are those that were read. It is '' if the user chose them, or if they are prompts.
        """
        if (
            self._is_users_choice
            or self._noun != "document"
            or not any(map(is_example_field, unread))
        ):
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
        """Logs which fields of the records were read, which were empty and which were left unread.

        There is a line through `notes` for each choice of fields: a warning if that looks wrong.
        """
        given_to_template = (TOOLS, TEMPLATE_VARIABLES) if self._noun == "conversation" else ()
        for fields, counts in self._counts.items():
            unread = [name for name in counts.unread if name not in given_to_template]
            empty = ", ".join(f"'{name}' in {count:,}" for name, count in counts.empty.items())
            advice = self._advice(fields, unread)
            roles = self._describe_roles(fields)
            message = (
                f"Read {counts.records:,} record(s) of {self._name}, with {roles}. "
                f"Empty: {empty or 'none'}. Left unread: {_quote_names(unread) or 'none'}.{advice}"
            )
            is_half_a_pair = fields.target is not None and counts.empty.keys() - {fields.detail}
            note = notes.warning if advice or is_half_a_pair else notes.info
            note(message)

    def example(self, record: Record, reading: Reading) -> RawExample:
        """A record's document, pair or conversation. It tallies the fields read, for `report`.

        `reading` holds the user's settings, such as which fields to read.
        """
        fields = record.fields(reading)
        if reading.rules > 1 and record.holds_messages(fields):
            self._noun = "conversation"
            self.add(record, fields, {})
            return record.conversation(fields)
        texts = record.texts(fields)
        self.add(record, fields, texts)
        return as_example(fields, texts, record.where)


def counted_examples(
    name: str, records: Iterable[Record], reading: Reading, notes: Notes
) -> Iterator[RawExample]:
    """Yields each record's document or input-target pair, then logs which fields were read.

    `name` is what messages call the data, and `reading` holds the user's choice of fields.
    """
    counts = FieldCounts(name, "document", bool(reading.fields))
    for record in records:
        yield counts.example(record, reading)
    counts.report(notes)
