"""A run's chat template: from a conversation to text, and to ids."""

import functools
import re
from collections.abc import Sequence
from datetime import date
from typing import Any, NamedTuple

from mtf_lib.data.chat.encoding import marked_ids
from mtf_lib.data.chat.messages import ASSISTANT, Conversation, Message
from mtf_lib.data.chat.rendering import Renderer
from mtf_lib.data.chat.sources import DEFAULT, named_tokens, templates_of
from mtf_lib.data.token_ids import TokenizedText, shared_start
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.system.errors import UserError

# Stands in for what the assistant says, to see where a template puts that.
PROBE = "\ue000probe\ue001"
PROBE_MESSAGE: Message = {"role": ASSISTANT, "content": PROBE}
_QUESTION: Message = {"role": "user", "content": "Why?"}


class TurnEnd(NamedTuple):
    """What ends an assistant's turn. `token` is its id, if it is one special token."""

    text: str
    token: int | None = None


class ChatTemplate:
    """The template that goes with a vocabulary. It is an error if there is none."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._sources = templates_of(vocabulary)
        if DEFAULT not in self._sources:
            raise UserError(
                "This model has no chat template, which conversations need. Give --chat_template "
                "a file of Jinja, or the word plain."
            )
        self._tokens = named_tokens(vocabulary)
        self._date = vocabulary.chat_date or date.today().isoformat()
        self._render = Renderer()
        self._special_ids = {name: token for token, name in vocabulary.chat_names.items()}
        # Some tokenizers have added tokens for runs of spaces, which end nothing.
        names = sorted(filter(str.strip, self._special_ids), key=len, reverse=True)
        self.special_token = re.compile("|".join(map(re.escape, names)) or "(?!)")

    @property
    def identity(self) -> tuple[object, ...]:
        """All that decides a conversation's text, for the key of a cache."""
        reads_date = any("strftime_now" in source for source in self._sources.values())
        return self._sources, self._tokens, self._date if reads_date else None

    def source(self, conversation: Conversation) -> str:
        """The template's text. A model may have another one for a conversation with tools."""
        name = "tool_use" if conversation.variables.get("tools") else DEFAULT
        return self._sources.get(name, self._sources[DEFAULT])

    def text(self, conversation: Conversation, for_reply: bool = False, **more: Any) -> str:
        """A conversation as the model reads it. `for_reply` opens a turn of the assistant's."""
        variables = {"tools": None, "documents": None, **self._tokens, **conversation.variables}
        variables |= {"messages": conversation.messages, "add_generation_prompt": for_reply, **more}
        text = self._render(self.source(conversation), variables, self._date, conversation.where)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UserError(f"{conversation.where} holds half of a surrogate pair.") from None
        return text

    def prompt(self, conversation: Conversation) -> TokenizedText:
        """The text and the ids after which the model gives its reply to a conversation."""
        text = self.text(conversation, for_reply=True)
        ids, _ = marked_ids(text, (), self.vocabulary)
        if not len(ids):
            raise UserError(f"{conversation.where}: the chat template writes nothing for it.")
        return TokenizedText(text, ids.tolist(), is_chat=True)

    def _sample_text(self, messages: Sequence[Message], for_reply: bool = False) -> str:
        """The text of some made-up messages, which shows the template's habits."""
        return self.text(Conversation(messages, "In a conversation made to try it"), for_reply)

    @functools.cached_property
    def reply_opening(self) -> str:
        """What the template writes to open a turn of the assistant's. Some write nothing."""
        texts = [self._sample_text([_QUESTION], for_reply) for for_reply in (False, True)]
        return texts[1][len(shared_start(*texts)) :]

    @functools.cached_property
    def turn_end(self) -> TurnEnd:
        """What the template writes after a reply. It is an error if that is nothing."""
        _, _, after = self._sample_text([_QUESTION, PROBE_MESSAGE]).partition(PROBE)
        special = self.special_token.match(after.lstrip())
        if special:
            return TurnEnd(special[0], self._special_ids[special[0]])
        going_on = self._sample_text([_QUESTION, PROBE_MESSAGE, _QUESTION]).partition(PROBE)[2]
        text = shared_start(after, going_on).strip()
        if not text:
            raise UserError(
                "The chat template ends an assistant's turn with nothing, so a model could not "
                "learn where to stop. Give a --chat_template that writes {{ eos_token }} there."
            )
        return TurnEnd(text)
