"""Warnings of conversations from which a model may learn less than their author has meant."""

from collections import Counter
from collections.abc import Iterator

from mtf_lib.data.chat.messages import ASSISTANT, Conversation, Message
from mtf_lib.data.chat.template import ChatTemplate
from mtf_lib.data.reading import Notes

_USUAL_ROLES = {"system", "developer", "user", ASSISTANT, "tool", "function", "ipython"}


def _is_empty_reply(message: Message) -> bool:
    return message["role"] == ASSISTANT and not (message["content"] or message.get("tool_calls"))


def _doubts(conversation: Conversation, source: str) -> Iterator[str]:
    """What is doubtful in a conversation, under the template whose text is `source`."""
    messages = conversation.messages
    if conversation.variables.get("tools") and "tools" not in source:
        yield "tools, which the chat template does not write"
    if any(message.get("tool_calls") for message in messages) and "tool_calls" not in source:
        yield "tool_calls, which the chat template does not write"
    if any(message["role"] not in _USUAL_ROLES for message in messages):
        yield "an unusual role, which is not taken for the assistant's"
    if any(map(_is_empty_reply, messages)):
        yield "an empty reply"


class Doubts:
    """Counts the doubtful conversations of some data, by their kind."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._first_places: dict[str, str] = {}

    def add(self, conversation: Conversation, template: ChatTemplate) -> None:
        """Looks at one conversation."""
        for doubt in _doubts(conversation, template.source(conversation)):
            self._counts[doubt] += 1
            self._first_places.setdefault(doubt, conversation.where)

    def report(self, notes: Notes) -> None:
        """Gives a warning for each kind."""
        for doubt, count in self._counts.items():
            first = self._first_places[doubt]
            notes.warning(f"{count:,} conversation(s) have {doubt}. First: {first}.")
