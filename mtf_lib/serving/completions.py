"""/v1/completions."""

from collections.abc import Iterator, Sequence
from typing import Any

from mtf_lib.data.token_ids import TokenizedText
from mtf_lib.engine.rows import Token
from mtf_lib.jobs.sampling.requests import Request
from mtf_lib.serving.answer import Answer, Choice, Json, Part
from mtf_lib.serving.bodies import CompletionBody, unsupported
from mtf_lib.serving.errors import ApiError
from mtf_lib.serving.log_probs import TokenWriter
from mtf_lib.serving.served import Served, seed_of

# OpenAI's default.
_USUAL_TOKENS = 16


def _prompts(body: CompletionBody) -> Sequence[Any]:
    """A request's prompts, each a text or a list of ids."""
    if body.prompt == []:
        raise ApiError("'prompt' is an empty list.", "prompt")
    is_lone = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
    return [body.prompt] if is_lone else body.prompt


class Completion(Answer):
    """The texts that continue a request's prompts, or that an encoder-decoder gives for them."""

    id_prefix = "cmpl"
    kinds = "text_completion", "text_completion"
    body: CompletionBody

    def __init__(self, served: Served, writer: TokenWriter, content: bytes) -> None:
        """Checks a request's body, and tokenizes its prompts."""
        body = CompletionBody.parse(content)
        served.check_name(body.model)
        continues = served.model.example_format.continues_prompt
        if body.best_of not in (None, body.n):
            raise unsupported("best_of", "a best_of other than n")
        if body.echo and not continues:
            raise ApiError("This model does not continue its prompt, so it has no echo.", "echo")
        prompts = _prompts(body)
        served.check_count(len(prompts) * body.n)
        generation = served.generation(body)
        # A translation is of no use in part.
        max_tokens = body.max_tokens, _USUAL_TOKENS if continues else None
        requests: list[Request] = []
        for prompt in prompts:
            text = prompt if isinstance(prompt, str) else served.text_of_ids(prompt, "prompt")
            numbers = range(len(requests), len(requests) + body.n)
            requests += served.requests(text, generation, numbers, "prompt", max_tokens)
        seed = seed_of(body)
        scoring = {
            "rivals": body.logprobs,
            "scores_prompt": body.echo and body.logprobs is not None,
        }
        choices = [Choice(request, body, seed, **scoring) for request in requests]
        super().__init__(served.name, body, choices)
        self._writer = writer

    def _echoed_tokens(self, choice: Choice) -> list[Token]:
        """The prompt's scored tokens, without a start token that was added to its text."""
        row, request = choice.row, choice.request
        tokens = [Token(row.prompt[0]), *row.prompt_scores]
        is_ids = isinstance(request.text, TokenizedText)
        has_start = request.vocabulary.adds_start or not request.text
        return tokens[1:] if has_start and not is_ids else tokens

    def _log_probs(self, choice: Choice, part: Part) -> Json | None:
        """The `logprobs` of a part. Offsets count from the start of the prompt, as OpenAI's do."""
        if self.body.logprobs is None:
            return None
        prompt = choice.request.text
        echoed = self._echoed_tokens(choice) if self.body.echo and part.is_first else []
        offsets = self._writer.offsets_in(prompt, [token.id for token in echoed])
        offsets += [len(prompt) + offset for offset in part.offsets]
        return self._writer.for_completion([*echoed, *part.tokens], offsets)

    def whole_choice(self, part: Part) -> Json:
        choice = self.choices[part.number]
        echo = choice.request.text if self.body.echo and part.is_first else ""
        return {
            "index": part.number,
            "text": echo + part.text,
            "logprobs": self._log_probs(choice, part),
            "finish_reason": part.finish_reason,
            **self.token_ids(part),
        }

    def streamed_choices(self, part: Part) -> Iterator[Json]:
        yield self.whole_choice(part)
