"""Finding the assistant's turns in the text that a chat template writes.

Few templates mark them. Nor does a conversation's text always begin with that of a shorter one:
Qwen3 drops old reasoning, and Mistral moves the system message. So each way here checks what it
assumes, and a conversation that none of them fits is refused.
"""

import re
from contextlib import suppress

from mtf_lib.data.chat.encoding import MarkedIds, Span, marked_ids
from mtf_lib.data.chat.messages import ASSISTANT, Conversation
from mtf_lib.data.chat.rendering import TemplateError
from mtf_lib.data.chat.template import PROBE, PROBE_MESSAGE, ChatTemplate
from mtf_lib.system.errors import UserError

_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_MARKS = ("\ue002opens\ue003", "\ue002closes\ue003")


class _Turns:
    """Looks for the span of each assistant turn of one conversation, with its end of turn.

    Each way gives None if it does not fit.
    """

    def __init__(self, template: ChatTemplate, conversation: Conversation) -> None:
        self._template = template
        self._conversation = conversation
        self._count = len(conversation.assistant_turns)
        self.text = template.text(conversation)

    def _end_length(self, following: str) -> int | None:
        """How much of the text that is `following` a reply ends its turn. None if nothing does."""
        rest = following.lstrip()
        end = self._template.turn_end
        if end.token is None:
            found = end.text if rest.startswith(end.text) else None
        else:  # A template may have another token for a turn that is not the last.
            special = self._template.special_token.match(rest)
            found = special[0] if special else None
        return None if found is None else len(following) - len(rest) + len(found)

    def _is_ended(self, start: int, stop: int) -> bool:
        """Whether that span of the text closes with an end of turn."""
        turn = self.text[start:stop]
        specials = list(self._template.special_token.finditer(turn))
        is_special = bool(specials) and specials[-1].end() == len(turn)
        return is_special or turn.endswith(self._template.turn_end.text)

    def _without_trailing_space(self, start: int, stop: int) -> Span:
        return start, start + len(self.text[start:stop].rstrip())

    def by_marks(self) -> list[Span] | None:
        """The spans that the template's `{% generation %}` blocks mark."""
        if not _GENERATION_TAG.search(self._template.source(self._conversation)):
            return None
        marked = self._template.text(self._conversation, generation_marks=_MARKS)
        pieces = re.split("|".join(_MARKS), marked)
        if "".join(pieces) != self.text or len(pieces) != 2 * self._count + 1:
            return None
        spans = []
        stop = 0
        for outside, inside in zip(pieces[:-1:2], pieces[1::2], strict=True):
            start = stop + len(outside)
            stop = start + len(inside)
            span = self._without_trailing_space(start, stop)
            if not self._is_ended(*span):
                span = start, stop + (self._end_length(self.text[stop:]) or 0)
            spans.append(span)
        return spans

    def _split_before_reply(self, text: str) -> tuple[str, str]:
        """Cuts the text before a reply into what is always there, and what the template may add.

        The latter follows the turn's opening: a space, or Qwen3's empty reasoning.
        """
        opening = self._template.reply_opening
        head, found, added = text.rpartition(opening) if opening.strip() else ("", "", "")
        if found:
            return head + found, added
        return text.rstrip(" "), ""

    def _places(self, fixed: list[str]) -> list[int] | None:
        """Where each of the `fixed` texts starts, if they lie in the whole in just one way.

        The first must be at its very start, and the last at its very end.
        """
        first, *middle, last = fixed
        if not (self.text.startswith(first) and self.text.endswith(last)):
            return None
        end = len(self.text) - len(last)
        from_left = [0]
        place = len(first)
        for piece in middle:
            from_left.append(self.text.find(piece, place, end))
            if from_left[-1] < 0:
                return None
            place = from_left[-1] + len(piece)
        from_right = [end]
        for piece in reversed(middle):
            from_right.append(self.text.rfind(piece, len(first), from_right[-1]))
        return [*from_left, end] if from_left[1:] == from_right[:0:-1] and place <= end else None

    def by_stand_ins(self) -> list[Span] | None:
        """Renders the conversation with a stand-in for each reply. What stays is no reply."""
        messages = self._conversation.messages
        probed = [PROBE_MESSAGE if x["role"] == ASSISTANT else x for x in messages]
        around = self._template.text(self._conversation.with_messages(probed)).split(PROBE)
        end_lengths = [self._end_length(text) for text in around[1:]]
        if len(around) != self._count + 1 or None in end_lengths:
            return None
        around[1:] = [text[length:] for text, length in zip(around[1:], end_lengths, strict=True)]
        before_replies = [self._split_before_reply(text) for text in around[:-1]]
        places = self._places([*(fixed for fixed, _ in before_replies), around[-1]])
        if places is None:
            return None
        spans = []
        for (fixed, added), place, stop in zip(before_replies, places, places[1:], strict=False):
            start = place + len(fixed)
            is_added = added.strip() and self.text.startswith(added, start)
            spans.append((start + len(added) if is_added else start, stop))
        return spans

    def by_prefixes(self) -> list[Span] | None:
        """Renders the conversation up to each reply, and with it. What that adds is the reply."""
        messages = self._conversation.messages
        spans = []
        for turn in self._conversation.assistant_turns:
            before = self._template.text(self._conversation.with_messages(messages[:turn]), True)
            after = self._template.text(self._conversation.with_messages(messages[: turn + 1]))
            if not (self.text.startswith(after) and after.startswith(before)):
                return None
            spans.append(self._without_trailing_space(len(before), len(after)))
        return spans

    def find(self) -> list[Span]:
        """The spans, by the first way that fits and ends each with an end of turn."""
        for way in self.by_marks, self.by_stand_ins, self.by_prefixes:
            with suppress(TemplateError):  # It may refuse the conversations that we make up.
                spans = way()
                if spans is not None and all(self._is_ended(*span) for span in spans):
                    return spans
        raise UserError(
            f"{self._conversation.where}: the assistant's turns cannot be found safely in what the "
            "chat template writes. Give a --chat_template that marks them with {% generation %}, "
            "or --chat_loss all."
        )


def conversation_ids(template: ChatTemplate, conversation: Conversation, loss: str) -> MarkedIds:
    """A conversation's ids, and which count in the loss.

    `loss` is 'assistant' for each reply and its end of turn, 'last' for the last one's, or 'all'.
    A reply in the prompt, or with the `weight` 0, does not count as one.
    """
    turns = _Turns(template, conversation)
    spans = []
    if loss == "all":
        spans = [(0, len(turns.text))]
    elif conversation.assistant_turns:
        for turn, span in zip(conversation.assistant_turns, turns.find(), strict=True):
            if (
                turn >= conversation.prompt_length
                and conversation.messages[turn].get("weight") != 0
            ):
                spans.append(span)
    return marked_ids(turns.text, spans[-1:] if loss == "last" else spans, template.vocabulary)
