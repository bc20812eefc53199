"""What data is made of: records as files hold them, and the documents and pairs in those."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mtf_lib.data.fields import (
    Fields,
    matching,
    named_fields,
    pair_fields,
    prompt_fields,
    usual_fields,
)
from mtf_lib.data.reading import RULES, Reading
from mtf_lib.system.errors import UserError

# A document's text in blocks, since one may be larger than memory.
Document = Iterable[str]


@dataclass(frozen=True)
class Pair:
    inputs: str
    targets: str
    where: str = ""


RawExample = Document | Pair
Preprocessor = Callable[[dict[str, Any]], Any]

_ABSENT: Any = object()
_MOST_LISTED = 20


def _nested(value: Any, path: str) -> Any:
    """What a path such as `answers.text.0` leads to. A key may have dots of its own."""
    if isinstance(value, list):
        head, dot, rest = path.partition(".")
        if not (head.isdecimal() and int(head) < len(value)):
            return _ABSENT
        return _nested(value[int(head)], rest) if dot else value[int(head)]
    if not isinstance(value, Mapping):
        return _ABSENT
    if (key := matching(value, [path])) is not None:
        return value[key]
    for cut in (place for place, letter in enumerate(path) if letter == "."):
        if (key := matching(value, [path[:cut]])) is not None:
            return _nested(value[key], path[cut + 1 :])
    return _ABSENT


def _paths(value: Any, path: str = "") -> Iterator[str]:
    """The paths to the plain values in a nest. A list is shown by its first entry."""
    if isinstance(value, Mapping) and value:
        for key, inner in value.items():
            yield from _paths(inner, f"{path}.{key}" if path else str(key))
    elif isinstance(value, list) and value:
        yield from _paths(value[0], f"{path}.0")
    else:
        yield path


@dataclass(frozen=True)
class Record:
    """A line of JSON, a row of a table, or an example of a data set.

    Attributes:
        chosen: Its fields, if the file has chosen them for all its records.
        nulls_are_empty: It is of a format in which an empty cell is a null.
    """

    where: str
    values: Mapping[str, Any]
    chosen: Fields | None = None
    nulls_are_empty: bool = False

    @property
    def paths(self) -> list[str]:
        """The names of its fields as `--fields` takes them, nested ones too."""
        return list(_paths(self.values))

    def _value(self, name: str) -> Any:
        return self.values[name] if name in self.values else _nested(self.values, name)

    def text(self, name: str, numbers_too: bool = False, optional: bool = False) -> str:
        """The value of a field, checked to be text."""
        value = self._value(name)
        is_missing = value is None or (isinstance(value, float) and math.isnan(value))
        if is_missing and (optional or self.nulls_are_empty):
            return ""
        if numbers_too and isinstance(value, int | float) and not is_missing:
            return json.dumps(value)
        if not isinstance(value, str):
            shown = json.dumps(value, default=repr, ensure_ascii=False)[:40]
            inner = list(_paths(value, name))[:_MOST_LISTED]
            advice = f" With --fields, name one of {inner}." if inner != [name] else ""
            raise UserError(f"{self.where}: '{name}' must be a string, not {shown}.{advice}")
        try:
            value.encode()
        except UnicodeEncodeError:
            raise UserError(f"{self.where}: '{name}' holds half of a surrogate pair.") from None
        return value

    def _find(self, name: str) -> str | None:
        """A field's name as this record spells it, or the path of a nested one, if it has that."""
        return None if self._value(name) is _ABSENT else matching(self.values, [name]) or name

    def fields(self, reading: Reading) -> Fields:
        """Those that make its document or its pair."""
        if self.chosen:
            return self.chosen
        if reading.fields:
            fields = named_fields(self._find, reading.fields)
        else:
            fields = usual_fields(tuple(self.values), reading.rules)
        if fields:
            return fields
        paths, advice = self.paths[:_MOST_LISTED], "See --fields."
        if reading.fields:
            wanted = f"the fields {list(reading.fields)}"
        else:
            wanted = "one field 'text', or 'inputs' and 'targets'"
            if len(paths) == 2:
                advice = f"Give --fields {paths[0]},{paths[1]} or --fields {paths[1]},{paths[0]}."
        raise UserError(f"{self.where}: expected {wanted}, but the fields are {paths}. {advice}")

    def prompt_fields(self, wanted: Sequence[str] = ()) -> Fields:
        """Those that make its prompt: the first of `wanted`, if it has that."""
        fields = (
            self.chosen
            or (named_fields(self._find, wanted[:1]) if wanted else None)
            or prompt_fields(self.values, wanted, RULES)
        )
        if fields is None:
            raise UserError(
                f"{self.where}: expected a field 'input', 'prompt' or 'text', but the fields are "
                f"{self.paths[:_MOST_LISTED]}. See --fields."
            )
        return fields

    def texts(self, fields: Fields) -> dict[str, str]:
        """The text of each of `fields`, by its name."""
        texts = {fields.text: self.text(fields.text)}
        if fields.detail is not None:
            texts[fields.detail] = self.text(fields.detail, numbers_too=True, optional=True)
        if fields.target is not None:
            texts[fields.target] = self.text(fields.target, numbers_too=True)
        return texts

    def _for_a_preprocessor(self) -> dict[str, Any]:
        """The columns of a table's pair are called `inputs` and `targets`."""
        renamed = {}
        if self.chosen and self.chosen.target:
            plain = pair_fields(self.values, rules=1) or self.chosen
            renamed = {plain.text: "inputs", plain.target: "targets"}
        return {renamed.get(name, name): value for name, value in self.values.items()}

    def preprocessed(self, preprocessor: Preprocessor) -> Iterator[RawExample]:
        try:
            result = preprocessor(self._for_a_preprocessor())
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
            # An input that it gives is whole, even if it has passed an instruction on beside it.
            plain = usual_fields(tuple(values), rules=1)
            record = Record(f"{self.where}, once preprocessed", values, plain)
            fields = record.fields(Reading())
            yield as_example(fields, record.texts(fields), record.where)


def input_text(fields: Fields, texts: Mapping[str, str]) -> str:
    """A document or a prompt, from the `texts` of a record's fields."""
    if fields.detail is None or not texts[fields.detail].strip():
        return texts[fields.text]
    return "\n".join(filter(None, (texts[fields.text], texts[fields.detail])))


def as_example(fields: Fields, texts: Mapping[str, str], where: str) -> RawExample:
    text = input_text(fields, texts)
    return [text] if fields.target is None else Pair(text, texts[fields.target], where)
