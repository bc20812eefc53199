"""Counting what decoding has had to cut or leave unfinished, to say so once at the end."""

from mtf_lib.data.token_ids import LostCharacters, warn_of_lost_characters
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.interfaces.model import TokenModel
from mtf_lib.jobs.sampling.requests import Request
from mtf_lib.system.progress import log


class Shortfalls:
    """Adds up, over finished requests, each way in which one fell short of what was asked."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        """Starts a count of each way in which decoding can fall short, for one warning each.

        Prompts can have characters that `vocabulary` loses, have unknown tokens, or be cut to fit.
        Outputs can fill the model's row, or reach their limit of tokens, before their end.
        """
        self._lost = LostCharacters(vocabulary)
        self._unknown_tokens = 0
        self._cut_prompts = 0
        self._filled_rows = 0
        self._unfinished = 0

    def add(self, request: Request) -> None:
        """Counts what a finished request lost: characters, unknown or cut tokens, or its end."""
        self._lost.add(request.text)
        self._unknown_tokens += request.unknown
        self._cut_prompts += request.cut
        self._filled_rows += request.filled_row
        self._unfinished += request.unfinished

    def warn(self, model: TokenModel, truncate: str | None) -> None:
        """Warns once for each way in which prompts were altered or outputs were cut short.

        `truncate` is the end from which long prompts were cut: 'start' or 'end'.
        """
        warn_of_lost_characters(self._lost.counts, "the prompts")
        if self._unknown_tokens:
            log.warning(
                "%d token(s) of the prompts are unknown to the vocabulary.", self._unknown_tokens
            )
        if self._cut_prompts:
            log.warning(
                "Cut the %s of %d prompt(s) to fit the model's %d tokens. See --truncate.",
                truncate,
                self._cut_prompts,
                model.max_length,
            )
        if self._filled_rows:
            log.warning(
                "%d output(s) filled the model's %d tokens before their end.",
                self._filled_rows,
                model.max_length,
            )
        if self._unfinished and not model.example_format.continues_prompt:
            log.warning(
                "%d output(s) reached the limit before their end. See --max_new_tokens.",
                self._unfinished,
            )
