"""Data of conversations, as tokens of which the assistant's count."""

from collections import Counter
from collections.abc import Iterator

from mtf_lib.data.chat.messages import ASSISTANT, Conversation
from mtf_lib.data.chat.template import ChatTemplate
from mtf_lib.data.chat.turns import conversation_ids
from mtf_lib.data.marked_rows import MarkedRecord, MarkedSource
from mtf_lib.data.readers.sources import Source, mixed_with_conversations
from mtf_lib.data.row_format import RowFormat

_USUAL_ROLES = {"system", "developer", "user", ASSISTANT, "tool", "function", "ipython"}


def _doubts(conversation: Conversation, template: ChatTemplate) -> Iterator[str]:
    """Each way in which a model may learn less from a conversation than its author has meant."""
    source = template.source(conversation)
    if conversation.variables.get("tools") and "tools" not in source:
        yield "have tools, which the chat template does not write"
    if any(x.get("tool_calls") for x in conversation.messages) and "tool_calls" not in source:
        yield "have tool_calls, which the chat template does not write"
    if any(x["role"] not in _USUAL_ROLES for x in conversation.messages):
        yield "have an unusual role, which is not taken for the assistant's"


def marked_conversations(source: Source, row_format: RowFormat) -> MarkedSource:
    """The conversations of `source`, to be rendered by the template of the run's vocabulary."""
    template = ChatTemplate(row_format.vocabulary)
    loss = row_format.chat_loss

    def records() -> Iterator[MarkedRecord]:
        counts = Counter[str]()
        first_places: dict[str, str] = {}
        for example in source.examples():
            if not isinstance(example, Conversation):
                raise mixed_with_conversations(source.name)
            for doubt in _doubts(example, template):
                counts[doubt] += 1
                first_places.setdefault(doubt, example.where)
            yield MarkedRecord(example.where, [conversation_ids(template, example, loss)])
        for doubt, count in counts.items():
            source.notes.warning(
                f"{count:,} conversation(s) {doubt}. First: {first_places[doubt]}."
            )

    identity = repr((source.identity, template.identity, loss))
    return MarkedSource(source.name, "conversation", identity, records, source.notes)
