"""The model that is served, and turning a request's prompts into its rows within the limits."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from mtf_lib.data.token_ids import TokenizedText
from mtf_lib.decoding.choice import Sampling
from mtf_lib.interfaces.model import TokenModel
from mtf_lib.jobs.loaded_run import LoadedRun
from mtf_lib.jobs.sampling.requests import Generation, Request
from mtf_lib.serving.bodies import GenerationBody
from mtf_lib.serving.errors import ApiError
from mtf_lib.serving.worker import Worker
from mtf_lib.system.errors import UserError

# OpenAI allows a top_p of 0, which keeps just the likeliest token.
_LEAST_TOP_P = 1e-9
# Texts with more characters for each token of the context are seldom short enough.
_CHARACTERS_A_TOKEN = 8


def seed_of(body: GenerationBody) -> int:
    """The request's seed as an int32, or a new one if it has none."""
    seed = secrets.randbits(31) if body.seed is None else body.seed
    return (seed + 2**31) % 2**32 - 2**31


@dataclass(frozen=True)
class Served:
    """A run behind its engine.

    Attributes:
        checks_name: A request for any other model is refused.
        max_new_tokens: The most that a request may ask for, beside the limit of the context.
    """

    run: LoadedRun
    worker: Worker
    name: str
    checks_name: bool = False
    max_new_tokens: int | None = None
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def model(self) -> TokenModel:
        return self.run.model.as_token_model("be served")

    @property
    def context_length(self) -> int:
        return self.worker.engine.length

    def check_name(self, name: str | None) -> None:
        """Refuses a request for another model, if this one has been given a name."""
        if self.checks_name and name not in (None, self.name):
            message = f"There is no model '{name[:80] if name else ''}'. This is '{self.name}'."
            raise ApiError(message, "model", "model_not_found", 404)

    def check_count(self, texts: int) -> None:
        """Refuses a request for more texts than the queue could ever hold."""
        if texts > self.worker.capacity:
            raise ApiError(
                f"That is {texts:,} texts, and a request may ask for {self.worker.capacity:,}.", "n"
            )

    def text_of_ids(self, ids: Sequence[int], param: str) -> TokenizedText:
        """A prompt that was given as token ids, which the model reads just as they are."""
        usable = self.run.vocabulary.usable
        if not ids or max(ids) >= usable:
            raise ApiError(f"'{param}' needs one or more token ids, all below {usable}.", param)
        self._check_fits(len(ids), param)
        return TokenizedText(self.run.vocabulary.decode(ids), list(ids))

    def may_be_too_long(self, characters: int) -> bool:
        return characters > _CHARACTERS_A_TOKEN * self.context_length

    def check_start_fits(self, text: str, param: str) -> None:
        """Refuses a text that is far too long, without the memory to tokenize all of it."""
        size = _CHARACTERS_A_TOKEN * self.context_length
        while size < len(text):
            if len(self.run.vocabulary.encode(text[:size])) > 2 * self.context_length:
                message = (
                    f"The prompt is far longer than the context, of {self.context_length:,} tokens."
                )
                raise ApiError(message, param, "context_length_exceeded")
            size *= 2

    def _check_fits(self, tokens: int, param: str) -> None:
        if tokens > self.context_length:
            raise ApiError(
                f"The prompt has {tokens:,} tokens, and the model's context has room for "
                f"{self.context_length:,}.",
                param,
                "context_length_exceeded",
            )

    def generation(self, body: GenerationBody) -> Generation:
        """A request's settings but its length, with the defaults of `mtf sample`."""
        top_k = max(body.top_k, 0)
        strategy = None
        if body.temperature is not None or top_k or body.top_p != 1:
            temperature = 1.0 if body.temperature is None else body.temperature
            strategy = Sampling(temperature, top_k, max(body.top_p, _LEAST_TOP_P))
        stops = [body.stop] if isinstance(body.stop, str) else body.stop
        generation = Generation(None, strategy, "error", tuple(filter(None, stops)))
        return generation.for_model(self.model)

    def _new_tokens(self, prompt_tokens: int, asked: int | None, usual: int | None) -> int:
        """How many tokens to generate: those `asked` for, or else as many of the `usual` as fit."""
        shares_row = self.model.example_format.prompt_shares_row
        room = self.context_length + 1 - (prompt_tokens if shares_row else 1)
        if asked is None:
            return min(filter(None, [room, usual, self.max_new_tokens]))
        if self.max_new_tokens is not None and asked > self.max_new_tokens:
            raise ApiError(f"max_tokens may be at most {self.max_new_tokens:,}.", "max_tokens")
        if asked > room:
            raise ApiError(
                f"After this prompt of {prompt_tokens:,} tokens, the model's context of "
                f"{self.context_length:,} has room for {room:,} more, and not for {asked:,}.",
                "max_tokens",
                "context_length_exceeded",
            )
        return asked

    def requests(
        self,
        text: str,
        generation: Generation,
        numbers: range,
        param: str,
        max_tokens: tuple[int | None, int | None],
    ) -> list[Request]:
        """Requests for a prompt, which sample as the prompts of `mtf sample` with these `numbers`.

        Args:
            param: The field that the prompt has come from.
            max_tokens: Those that were asked for, and the default.
        """
        examples, vocabulary = self.model.example_format, self.run.vocabulary
        try:
            if isinstance(text, TokenizedText):
                length = len(text.ids)
            else:
                self.check_start_fits(text, param)
                length = len(examples.framed(examples.encode_prompt(text, vocabulary), vocabulary))
        except UserError as error:
            raise ApiError(str(error), param) from None
        self._check_fits(length, param)
        generation = replace(generation, max_new_tokens=self._new_tokens(length, *max_tokens))
        first = Request(0, text, self.model, vocabulary, generation)
        return [first.numbered(number) for number in numbers]
