"""Which fields of a record hold a document, or the input and the target of a pair."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

# Each list of names is in order of preference.
INPUT_NAMES = ("inputs", "input", "prompt", "question", "text", "sentence", "source", "src")
_PLAIN_TARGET_NAMES = ("targets", "target", "tgt")
# A label comes last, since it often stands beside a better target.
_TEXT_TARGET_NAMES = (*_PLAIN_TARGET_NAMES, "output", "completion", "answer", "summary")
TARGET_NAMES = (*_TEXT_TARGET_NAMES, "label")
_INSTRUCTION = "instruction"
_RESPONSE = "response"
# What may follow an instruction in a prompt.
_DETAILS = ("input", "context")
# Beside one of these, an instruction is taken to be in the prompt already.
_WHOLE_PROMPTS = ("inputs", "prompt", "question", "text", "sentence")
# A 'source' often says where a record came from, so it only comes early beside a 'target'.
_PLAIN_INPUT_NAMES = ("inputs", "input", "source", "src")
MESSAGES_NAMES = ("messages", "conversations", "conversation")
# What a chat template is given beside the messages.
TOOLS = "tools"
TEMPLATE_VARIABLES = "chat_template_kwargs"
KNOWN_NAMES = (*INPUT_NAMES, *TARGET_NAMES, *_DETAILS, _INSTRUCTION, _RESPONSE, *MESSAGES_NAMES)
_EXAMPLE_FIELD_NAMES = {*KNOWN_NAMES, "system"} - {"source", "src"}


@dataclass(frozen=True)
class Fields:
    """The names of the fields that make an example.

    Attributes:
        text: The field of a document, or of a pair's input.
        target: The field of a pair's target.
        detail: What follows `text` on a new line, unless it is empty.
    """

    text: str
    target: str | None = None
    detail: str | None = None

    @property
    def names(self) -> list[str]:
        """The names that are set, in the order in which their texts are read."""
        return [name for name in (self.text, self.detail, self.target) if name is not None]


def find_name(names: Iterable[str], wanted: Sequence[str]) -> str | None:
    """The entry of `names` that matches the earliest of `wanted`, or None.

    Letter case and outer spaces are ignored, unless several entries would then match.
    """
    names = list(names)
    for name in wanted:
        if name in names:
            return name
        same_but_for_case = [key for key in names if str(key).strip().lower() == name.lower()]
        if len(same_but_for_case) == 1:
            return same_but_for_case[0]
    return None


def _find_single(names: Sequence[str], choices: Sequence[str]) -> Fields | None:
    """The field of a document or a prompt, if `names` has one of `choices`."""
    text = find_name(names, choices)
    return None if text is None else Fields(text)


def _find_pair(
    names: Sequence[str], input_choices: Sequence[str], target_choices: Sequence[str]
) -> Fields | None:
    """The fields of a pair, if `names` has one of the choices for each side."""
    text = find_name(names, input_choices)
    target = find_name(names, target_choices)
    return None if text is None or target is None else Fields(text, target)


def messages_field(names: Sequence[str]) -> Fields | None:
    """The field of a whole conversation, if `names` has a usual name for that."""
    return _find_single(names, MESSAGES_NAMES)


def without_provenance(names: Iterable[str]) -> list[str]:
    """A record's field names, without a 'source' that has no target and so tells its origin."""
    names = list(names)
    if find_name(names, _PLAIN_TARGET_NAMES):
        return names
    return [name for name in names if str(name).strip().lower() not in ("source", "src")]


def plain_prompt_field(names: Iterable[str]) -> Fields | None:
    """The field called 'prompt', if there is one. In post-training it comes before any guess."""
    return _find_single(list(names), ["prompt"])


def is_example_field(name: str) -> bool:
    """Whether a field of this name usually holds a part of an example."""
    return str(name).strip().lower() in _EXAMPLE_FIELD_NAMES


def named_fields(find: Callable[[str], str | None], wanted: Sequence[str]) -> Fields | None:
    """The fields that `--fields` asks for, or None unless all are there.

    Args:
        find: Gives a field's name as the record spells it, or None if it has no such field.
        wanted: A document's field, or a pair's two. The first may join two with a plus, as in
            `instruction+input`.
    """
    text_name = wanted[0]
    detail = target = None
    if not find(text_name) and "+" in text_name:
        text_name, detail_name = text_name.split("+", 1)
        detail = find(detail_name)
        if detail is None:
            return None
    if len(wanted) > 1:
        target = find(wanted[1])
        if target is None:
            return None
    text = find(text_name)
    return None if text is None else Fields(text, target, detail)


def named_among(names: Iterable[str], wanted: Sequence[str]) -> Fields | None:
    """The fields that `--fields` asks for in `wanted`, as `names` spells them, or None.

    `names` are a table's columns or a record's keys. It is None unless all are found.
    """
    names = list(names)
    return named_fields(lambda name: find_name(names, [name]), wanted)


def _instruction_fields(names: Sequence[str], target: str | None) -> Fields | None:
    """The fields of a record whose input is an 'instruction', perhaps with details after it.

    `names` are the record's fields, and `target` the one chosen as its target, if any. It is None
    with no instruction, or if another field holds the whole prompt.
    """
    instruction = find_name(names, [_INSTRUCTION])
    has_prompt = find_name(names, _WHOLE_PROMPTS) and not find_name(names, ["input"])
    if instruction is None or has_prompt:
        return None
    is_translation = target is not None and target.strip().lower() in _PLAIN_TARGET_NAMES
    details = (*_DETAILS, "source", "src") if is_translation else _DETAILS
    return Fields(instruction, target, find_name(names, details))


def pair_fields(names: Iterable[str], rules: int) -> Fields | None:
    """Guesses which of a record's field `names` hold an input and its target. None if none do.

    `rules` is the version of the reading rules. Version 1 does not know the fields 'instruction'
    and 'response'.
    """
    names = list(names)
    pair = _find_pair(names, _PLAIN_INPUT_NAMES, _PLAIN_TARGET_NAMES)
    pair = pair or _find_pair(names, INPUT_NAMES, TARGET_NAMES)
    if rules == 1:
        return pair
    target = find_name(names, [*_TEXT_TARGET_NAMES, _RESPONSE, "label"])
    instructed = _instruction_fields(names, target) if target else None
    return instructed or pair or _find_pair(names, INPUT_NAMES, [_RESPONSE])


@functools.lru_cache(256)  # The records of a file mostly have the same names.
def guess_fields(names: tuple[str, ...], rules: int) -> Fields | None:
    """The fields of a document or of a pair, guessed from their names.

    It is None if no name is recognized. `rules` is the version of the rules by which files become
    tokens; an older run keeps its own.
    """
    pair = _find_pair(names, ("inputs", "input"), ("targets", "target"))
    if pair is None:
        # A corpus of documents often has a label or a source beside its text, so 'text' wins.
        return _find_single(names, ["text"]) or pair_fields(names, rules) or messages_field(names)
    if rules == 1:
        return pair
    return _instruction_fields(names, pair.target) or pair


def prompt_fields(names: Iterable[str], wanted: Sequence[str], rules: int) -> Fields | None:
    """The fields of a prompt: the first of `wanted`, or else what would be a pair's input.

    `names` are the record's fields, `wanted` those given by `--fields`, and `rules` the version of
    the rules for guessing. It is None if no field fits.
    """
    names = list(names)
    fields = (
        (named_among(names, wanted[:1]) if wanted else None)
        or pair_fields(names, rules)
        or _instruction_fields(names, None)
        or _find_single(names, INPUT_NAMES)
        or messages_field(names)
    )
    return fields and Fields(fields.text, detail=fields.detail)
