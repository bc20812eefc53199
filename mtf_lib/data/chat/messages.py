"""Conversations, and how the values of a record become one."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mtf_lib.system.errors import UserError

Message = dict[str, Any]

ASSISTANT = "assistant"
MAX_MESSAGES = 2**14
# How a table's cell begins if it holds a list of messages, in JSON or as pandas writes one.
_LISTED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_A_SPEAKER = re.compile(
    r"""["'](role|from)["']\s*:\s*["'](system|user|assistant|human|gpt|model)["']""", re.IGNORECASE
)
_OTHER_ROLE_NAMES = {"human": "user", "gpt": ASSISTANT, "model": ASSISTANT}


@dataclass(frozen=True)
class Conversation:
    """Messages in turn, with what else a chat template is given.

    Attributes:
        where: The file and line, or the like, for errors.
        variables: Further ones for the template, such as `tools`.
        prompt_length: How many of the messages are a prompt, from which nothing is learned.
    """

    messages: Sequence[Message]
    where: str = "The conversation"
    variables: Mapping[str, Any] = field(default_factory=dict)
    prompt_length: int = 0

    def with_messages(self, messages: Sequence[Message]) -> "Conversation":
        """A conversation of other messages, with the same tools and variables."""
        return replace(self, messages=messages)

    def before_last_reply(self) -> "Conversation":
        """This conversation as a prompt: without its last message, if that is the assistant's."""
        ends_with_reply = len(self.messages) > 1 and self.messages[-1]["role"] == ASSISTANT
        return self.with_messages(self.messages[:-1]) if ends_with_reply else self

    @property
    def assistant_turns(self) -> list[int]:
        """The index of each message of the assistant's."""
        return [n for n, message in enumerate(self.messages) if message["role"] == ASSISTANT]

    @property
    def texts(self) -> list[str]:
        """What each message says."""
        return [message["content"] for message in self.messages]


def is_messages(value: Any) -> bool:
    """Whether a field's value is a list of messages."""
    is_list = isinstance(value, list | tuple | np.ndarray)
    return is_list and any(isinstance(item, Mapping) for item in value)


def is_written_messages(value: Any) -> bool:
    """Whether a value is such a list written out as text, as a table's cell must hold it."""
    return bool(
        isinstance(value, str) and _LISTED_MESSAGES.match(value) and _A_SPEAKER.search(value)
    )


def parsed(value: Any, what: str) -> Any:
    """A value that a table holds as text, in JSON or in Python's notation. Others stay as they are.

    Blank text gives None. `what` names the value in an error.
    """
    if not isinstance(value, str):
        return value.tolist() if isinstance(value, np.ndarray) else value
    if not value.strip():
        return None
    for parse in json.loads, ast.literal_eval:
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return parse(value.strip())
    raise UserError(f"{what} must be a list, or one written in JSON, not {value[:40]!r}.")


def without_nulls(value: Any) -> Any:
    """A value without the null entries of its dicts.

    Parquet and Arrow give every dict of a column the keys of all the others, as nulls.
    """
    if isinstance(value, Mapping):
        return {key: without_nulls(x) for key, x in value.items() if x is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def _content(value: Any, what: str) -> str:
    """A message's text, which OpenAI's format may also give in parts, or as null."""
    if value is None or isinstance(value, str):
        return value or ""
    are_parts = isinstance(value, list) and all(isinstance(part, Mapping) for part in value)
    if are_parts and all(isinstance(part.get("text"), str) for part in value):
        return "".join(part["text"] for part in value)
    raise UserError(f"{what} must have text as its content, not {str(value)[:60]}.")


def _message(value: Any, what: str) -> Message:
    """One message, checked, with `role` and `content`. ShareGPT's names for those are accepted."""
    if not isinstance(value, Mapping):
        raise UserError(f"{what} must have a 'role' and a 'content', and is {str(value)[:40]!r}.")
    names = {"role": "role", "content": "content", "from": "role", "value": "content"}
    message = {
        names.get(str(key).lower(), str(key)): x for key, x in value.items() if x is not None
    }
    role = message.get("role")
    has_content = any(str(key).lower() in ("content", "value", "tool_calls") for key in value)
    if not (isinstance(role, str) and has_content):
        raise UserError(f"{what} must have a 'role' and a 'content', and has {list(value)[:8]}.")
    role = role.strip().lower()
    content = _content(message.get("content"), what)
    return message | {"role": _OTHER_ROLE_NAMES.get(role, role), "content": content}


def as_messages(value: Any, what: str, role: str | None = None) -> list[Message]:
    """The checked messages in a field's value. `what` names that in errors.

    With a `role`, any text is taken as one message of that role.
    """
    if role and isinstance(value, str):
        return [{"role": role, "content": value}]
    listed = parsed(value, what)
    if not (isinstance(listed, list | tuple) and listed):
        raise UserError(f"{what} must be a list of one or more messages, not {str(value)[:40]!r}.")
    if len(listed) > MAX_MESSAGES:
        raise UserError(f"{what} has {len(listed):,} messages. The limit is {MAX_MESSAGES:,}.")
    return [_message(item, f"{what}, message {n}") for n, item in enumerate(listed, 1)]
