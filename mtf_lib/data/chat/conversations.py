"""Data of conversations, as tokens of which the assistant's count."""

from collections.abc import Iterator

from mtf_lib.data.chat.doubts import Doubts
from mtf_lib.data.chat.messages import Conversation
from mtf_lib.data.chat.template import ChatTemplate
from mtf_lib.data.chat.turns import conversation_ids
from mtf_lib.data.marked_rows import MarkedRecord, MarkedSource
from mtf_lib.data.readers.sources import Source, mixed_with_conversations
from mtf_lib.data.row_format import RowFormat


def marked_conversations(source: Source, row_format: RowFormat) -> MarkedSource:
    """The conversations of `source`, to be rendered by the template of the run's vocabulary."""
    template = ChatTemplate(row_format.vocabulary)
    loss = row_format.chat_loss

    def records() -> Iterator[MarkedRecord]:
        doubts = Doubts()
        for example in source.examples():
            if not isinstance(example, Conversation):
                raise mixed_with_conversations(source.name)
            doubts.add(example, template)
            yield MarkedRecord(example.where, [conversation_ids(template, example, loss)])
        doubts.report(source.notes)

    identity = repr((source.identity, template.identity, loss))
    return MarkedSource(source.name, "conversation", identity, records, source.notes)
