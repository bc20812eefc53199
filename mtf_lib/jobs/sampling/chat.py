"""Talking to a model through its chat template."""

from collections.abc import Iterator

from mtf_lib.data.chat.messages import Conversation
from mtf_lib.data.chat.template import ChatTemplate
from mtf_lib.data.token_ids import TokenizedText
from mtf_lib.interfaces.model import TokenModel
from mtf_lib.jobs.sampling.requests import Generation
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log


def _with_shorter_histories(conversation: Conversation) -> Iterator[Conversation]:
    """The conversation from each later message of the user's on, after any system messages."""
    messages = conversation.messages
    starts = [n for n, message in enumerate(messages) if message["role"] == "user"]
    for start in starts[1:]:
        yield conversation.with_messages([*messages[: starts[0]], *messages[start:]])


class Chat:
    """Turns conversations into a model's prompts.

    Attributes:
        generation: The settings to decode with, under which an output ends with its turn.
    """

    def __init__(self, model: TokenModel, template: ChatTemplate, generation: Generation) -> None:
        if not model.example_format.continues_prompt:
            raise UserError(f"Chat is for a language model, unlike this {type(model).__name__}.")
        self._template = template
        self.generation = generation.for_replies(template)
        wanted = generation.new_tokens(model.example_format, 0)
        self._room = max(model.max_length + 1 - wanted, model.max_length // 2)

    def prompt(self, conversation: Conversation) -> TokenizedText:
        """The prompt for a reply. To leave room for that, the oldest turns may be left out."""
        prompt = self._template.prompt(conversation)
        if len(prompt.ids) <= self._room or self.generation.truncate == "error":
            return prompt
        kept = conversation
        for kept in _with_shorter_histories(conversation):
            prompt = self._template.prompt(kept)
            if len(prompt.ids) <= self._room:
                break
        dropped = len(conversation.messages) - len(kept.messages)
        if dropped:
            log.warning(
                "%s is too long for the model, so its %d oldest message(s) are left out.",
                conversation.where,
                dropped,
            )
        return prompt
