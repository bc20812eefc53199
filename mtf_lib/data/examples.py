"""What data is made of: records as files hold them, and the documents and pairs in those."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mtf_lib.system.errors import UserError

# A document's text in blocks, since one may be larger than memory.
Document = Iterable[str]


@dataclass(frozen=True)
class Pair:
    inputs: str
    targets: str
    where: str = ""


Example = Document | Pair
Preprocessor = Callable[[dict[str, Any]], Any]

INPUT_NAMES = ("inputs", "input", "prompt", "question", "text", "sentence", "source", "src")
TARGET_NAMES = ("targets", "target", "tgt", "output", "completion", "answer", "summary", "label")
# A 'source' often says where a record came from, so it only comes early beside a 'target'.
_PAIRS = (("inputs", "input", "source", "src"), TARGET_NAMES[:3]), (INPUT_NAMES, TARGET_NAMES)
# A corpus of documents often has a label or a source beside its text, so 'text' wins over those.
_USUAL = (INPUT_NAMES[:2], TARGET_NAMES[:2]), (["text"],), *_PAIRS
_EXPECTED = "one field 'text', or 'inputs' and 'targets'"


def _matching(names: Iterable[str], wanted: Sequence[str]) -> str | None:
    """The name that is the first of `wanted`, in any letter case if that is not ambiguous."""
    names = list(names)
    for name in wanted:
        alike = [key for key in names if str(key).strip().lower() == name.lower()]
        if name in names or len(alike) == 1:
            return name if name in names else alike[0]
    return None


def _first_set(names: Iterable[str], sets: Iterable[Sequence[Sequence[str]]]) -> list[str] | None:
    names = list(names)
    for wanted in sets:
        found = [_matching(names, choices) for choices in wanted]
        if None not in found:
            return list(filter(None, found))
    return None


def chosen_fields(names: Iterable[str], fields: Sequence[str] = ()) -> list[str] | None:
    """Which of `names` hold a document, or a pair. With no `fields`, the usual names do."""
    return _first_set(names, [[[name] for name in fields]] if fields else _USUAL)


def pair_fields(names: Iterable[str]) -> list[str] | None:
    return _first_set(names, _PAIRS)


def prompt_field(names: Iterable[str], fields: Sequence[str] = ()) -> list[str] | None:
    """The first of `fields`, or else what would be the input of a pair."""
    found = _first_set(names, [[fields[:1]], *_PAIRS, [INPUT_NAMES]])
    return found and found[:1]


@dataclass(frozen=True)
class Record:
    """A line of JSON, a row of a table, or an example of a data set."""

    where: str
    values: Mapping[str, Any]

    def _text(self, name: str, number_too: bool) -> str:
        value = self.values[name]
        if number_too and isinstance(value, int):
            return json.dumps(value)
        if not isinstance(value, str):
            shown = json.dumps(value, default=repr)[:40]
            raise UserError(f"{self.where}: '{name}' must be a string, not {shown}.")
        try:
            value.encode()
        except UnicodeEncodeError:
            raise UserError(f"{self.where}: '{name}' holds half of a surrogate pair.") from None
        return value

    def example(self, fields: Sequence[str] = ()) -> Example:
        names = chosen_fields(self.values, fields)
        if names is None:
            wanted = f"the fields {list(fields)}" if fields else _EXPECTED
            raise UserError(
                f"{self.where}: expected {wanted}, but the fields are {list(self.values)[:20]}. "
                "See --fields."
            )
        if len(names) == 1:
            return [self._text(names[0], False)]
        return Pair(self._text(names[0], False), self._text(names[1], True), self.where)

    def prompt(self, fields: Sequence[str] = ()) -> str:
        names = prompt_field(self.values, fields)
        if names is None:
            raise UserError(
                f"{self.where}: expected a field 'input', 'prompt' or 'text', but the fields are "
                f"{list(self.values)[:20]}."
            )
        return self._text(names[0], False)

    def preprocessed(self, preprocessor: Preprocessor) -> Iterator[Example]:
        try:
            result = preprocessor(dict(self.values))
            several = isinstance(result, list | tuple | Iterator)
            results = list(result) if several else [] if result is None else [result]
        except Exception as error:  # It is the user's code, and may raise anything.
            cause = f"{type(error).__name__}: {str(error).splitlines()[0] if str(error) else ''}"
            raise UserError(f"{self.where}: the preprocessor failed with {cause}") from error
        for values in results:
            if not isinstance(values, Mapping):
                raise UserError(
                    f"{self.where}: the preprocessor must give a dict, several or None, not "
                    f"{type(values).__name__}."
                )
            yield Record(f"{self.where}, once preprocessed", values).example()
