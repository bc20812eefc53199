"""What data is made of: records as files hold them, and the documents and pairs in those."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mtf_lib.data.chat.messages import (
    ASSISTANT,
    Conversation,
    Message,
    as_messages,
    is_messages,
    is_written_messages,
    parsed,
    without_nulls,
)
from mtf_lib.data.fields import (
    MESSAGES_NAMES,
    TEMPLATE_VARIABLES,
    TOOLS,
    Fields,
    find_name,
    guess_fields,
    named_fields,
    pair_fields,
    prompt_fields,
)
from mtf_lib.data.reading import RULES, Reading
from mtf_lib.system.errors import UserError

# A document's text in blocks, since one may be larger than memory.
Document = Iterable[str]


@dataclass(frozen=True)
class Pair:
    """An input text and its target. `where` says for messages where the pair stands."""

    inputs: str
    targets: str
    where: str = ""


RawExample = Document | Pair | Conversation
Preprocessor = Callable[[dict[str, Any]], Any]

_ABSENT: Any = object()
_MOST_LISTED = 20


def _follow_path(value: Any, path: str) -> Any:
    """The value at a path such as `answers.text.0`, or `_ABSENT`. A key may hold dots itself."""
    if isinstance(value, list):
        head, dot, rest = path.partition(".")
        if not (head.isdecimal() and int(head) < len(value)):
            return _ABSENT
        return _follow_path(value[int(head)], rest) if dot else value[int(head)]
    if not isinstance(value, Mapping):
        return _ABSENT
    key = find_name(value, [path])
    if key is not None:
        return value[key]
    dots = [index for index, character in enumerate(path) if character == "."]
    for cut in dots:
        key = find_name(value, [path[:cut]])
        if key is not None:
            return _follow_path(value[key], path[cut + 1 :])
    return _ABSENT


def _paths(value: Any, path: str = "") -> Iterator[str]:
    """The dotted path to each leaf of nested dicts and lists. A list shows its first entry."""
    if isinstance(value, Mapping) and value:
        for key, inner in value.items():
            yield from _paths(inner, f"{path}.{key}" if path else str(key))
    elif isinstance(value, list) and value:
        yield from _paths(value[0], f"{path}.0")
    else:
        yield path


def _as_result_list(result: Any) -> list[Any]:
    """What a preprocessor returned, as a list. It may return one result, several, or None."""
    if isinstance(result, list | tuple | Iterator):
        return list(result)
    return [] if result is None else [result]


@dataclass(frozen=True)
class Record:
    """A line of JSON, a row of a table, or an example of a data set.

    Attributes:
        where: The file and line, or the like, for messages.
        chosen: The fields to read, if the file has chosen them for all its records.
        nulls_are_empty: Its format stores an empty cell as a null.
        is_table_row: Its format has no lists, so a list is written out as text.
    """

    where: str
    values: Mapping[str, Any]
    chosen: Fields | None = None
    nulls_are_empty: bool = False
    is_table_row: bool = False

    @property
    def paths(self) -> list[str]:
        """The names of its fields as `--fields` takes them, nested ones too."""
        return list(_paths(self.values))

    def _value(self, name: str) -> Any:
        """The value of a field or of a nested path, or `_ABSENT`."""
        return self.values[name] if name in self.values else _follow_path(self.values, name)

    def text(self, name: str, numbers_too: bool = False, optional: bool = False) -> str:
        """The value of a field, checked to be text.

        With `numbers_too`, a number is written out. With `optional`, a null counts as empty.
        """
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

    def _find_field(self, name: str) -> str | None:
        """A field's name as this record spells it, or the path of a nested one, if it has that."""
        if self._value(name) is _ABSENT:
            return None
        return find_name(self.values, [name]) or name

    def fields(self, reading: Reading) -> Fields:
        """The fields that make its document or pair: the file's choice, the user's, or a guess.

        `reading` holds the user's `--fields`, if any. It raises if no fields fit.
        """
        if self.chosen:
            return self.chosen
        if reading.fields:
            fields = named_fields(self._find_field, reading.fields)
        else:
            fields = guess_fields(tuple(self.values), reading.rules)
        if fields:
            return fields
        paths = self.paths[:_MOST_LISTED]
        advice = "See --fields."
        if reading.fields:
            wanted = f"the fields {list(reading.fields)}"
        else:
            wanted = "one field 'text', or 'inputs' and 'targets', or 'messages'"
            if find_name(self.values, ["rejected"]):
                advice = "For preferences, give --objective dpo or --objective reward."
            elif len(paths) == 2:
                advice = f"Give --fields {paths[0]},{paths[1]} or --fields {paths[1]},{paths[0]}."
        raise UserError(f"{self.where}: expected {wanted}, but the fields are {paths}. {advice}")

    def prompt_fields(self, wanted: Sequence[str] = ()) -> Fields:
        """The fields that make its prompt: the first of `wanted` if it has that, or a guess.

        `wanted` are the names given by `--fields`.
        """
        fields = (
            self.chosen
            or (named_fields(self._find_field, wanted[:1]) if wanted else None)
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

    def _has_messages_in(self, name: str) -> bool:
        """Whether a field holds messages. Text that looks like them may be meant as text."""
        value = self._value(name)
        is_named_so = name.lower() in MESSAGES_NAMES
        if isinstance(value, str):
            return (is_named_so or self.is_table_row) and is_written_messages(value)
        return is_messages(value) or (is_named_so and isinstance(value, list))

    def holds_messages(self, fields: Fields) -> bool:
        """Whether `fields` make a conversation, and not a document or a pair of plain texts."""
        return any(map(self._has_messages_in, fields.names))

    def _nested_value(self, name: str) -> Any:
        """The value of a field of lists and dicts, without the nulls that its format has added."""
        value = self._value(name)
        return without_nulls(value) if self.nulls_are_empty else value

    def messages(self, name: str, role: str | None = None) -> list[Message]:
        """The messages in a field. With a `role`, plain text is one message of that role."""
        role = None if self._has_messages_in(name) else role
        return as_messages(self._nested_value(name), f"{self.where}: '{name}'", role)

    @property
    def template_variables(self) -> dict[str, Any]:
        """What a chat template is given beside the messages: tools, and variables of its own."""
        found: dict[str, Any] = {}
        for name, kind in (TOOLS, list), (TEMPLATE_VARIABLES, dict):
            value = self._nested_value(name)
            what = f"{self.where}: '{name}'"
            found[name] = (None if value is _ABSENT else parsed(value, what)) or kind()
            if not isinstance(found[name], kind):
                raise UserError(f"{what} must be a {kind.__name__}, not {str(value)[:40]!r}.")
        return ({TOOLS: found[TOOLS]} if found[TOOLS] else {}) | found[TEMPLATE_VARIABLES]

    def prompt_messages(self, fields: Fields) -> list[Message]:
        """The messages of its prompt. Plain text is one message of the user's."""
        if self.holds_messages(Fields(fields.text)):
            return self.messages(fields.text)
        prompt = Fields(fields.text, detail=fields.detail)
        return [{"role": "user", "content": input_text(prompt, self.texts(prompt))}]

    def conversation(self, fields: Fields) -> Conversation:
        """The conversation in `fields`: all in one, or a prompt's messages and a completion's."""
        prompt = self.prompt_messages(fields)
        if fields.target is None:
            return Conversation(prompt, self.where, self.template_variables)
        messages = prompt + self.messages(fields.target, ASSISTANT)
        return Conversation(messages, self.where, self.template_variables, len(prompt))

    def _preprocessor_input(self) -> dict[str, Any]:
        """Its values as a preprocessor gets them: a table's pair as `inputs` and `targets`."""
        renamed = {}
        if self.chosen and self.chosen.target:
            pair = pair_fields(self.values, rules=1) or self.chosen
            renamed = {pair.text: "inputs", pair.target: "targets"}
        return {renamed.get(name, name): value for name, value in self.values.items()}

    def preprocessed_records(self, preprocessor: Preprocessor) -> Iterator["Record"]:
        """The records that the user's `preprocessor` makes of this one, if any."""
        try:
            results = _as_result_list(preprocessor(self._preprocessor_input()))
        except Exception as error:  # It is the user's code, and may raise anything.
            cause = f"{type(error).__name__}: {str(error).splitlines()[0] if str(error) else ''}"
            raise UserError(f"{self.where}: the preprocessor failed with {cause}") from error
        for values in results:
            if not isinstance(values, Mapping):
                raise UserError(
                    f"{self.where}: the preprocessor must give a dict, several or None, not "
                    f"{type(values).__name__}."
                )
            yield Record(f"{self.where}, once preprocessed", values, None, self.nulls_are_empty)

    def preprocessed(self, preprocessor: Preprocessor) -> Iterator[RawExample]:
        """The examples that the user's `preprocessor` makes of this record, if any."""
        for result in self.preprocessed_records(preprocessor):
            # Version 1 of the rules knows no instructions. That is right here, since an input
            # from a preprocessor is whole, even if it has passed an instruction on beside it.
            chosen = guess_fields(tuple(result.values), rules=1)
            record = Record(result.where, result.values, chosen)
            fields = record.fields(Reading())
            if record.holds_messages(fields):
                yield result.conversation(fields)
            else:
                yield as_example(fields, record.texts(fields), record.where)


def input_text(fields: Fields, texts: Mapping[str, str]) -> str:
    """A document or a prompt, from the `texts` of a record's fields.

    It is the main field's text, and on a new line that of `fields.detail`, such as an instruction's
    context, unless that is blank.
    """
    if fields.detail is None or not texts[fields.detail].strip():
        return texts[fields.text]
    return "\n".join(filter(None, (texts[fields.text], texts[fields.detail])))


def as_example(fields: Fields, texts: Mapping[str, str], where: str) -> RawExample:
    """A document, or if `fields` has a target a pair, from the `texts` of a record's fields.

    `where` is the record's file and line, for messages.
    """
    text = input_text(fields, texts)
    return [text] if fields.target is None else Pair(text, texts[fields.target], where)
