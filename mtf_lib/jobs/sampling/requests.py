"""One prompt on its way through decoding: what the model reads of it, and what comes back."""

import bisect
import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

import numpy as np

from mtf_lib.data.chat.template import ChatTemplate
from mtf_lib.data.examples.text import Prompt, TextExamples
from mtf_lib.data.settings import TRUNCATIONS
from mtf_lib.data.token_ids import TokenizedText
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.decoding.beam_search import EMPTY, BeamSearch
from mtf_lib.decoding.choice import Sampling
from mtf_lib.decoding.rules import TokenRules
from mtf_lib.decoding.steps import Strategy, checked_decoder, decodes_at_once
from mtf_lib.interfaces.model import TokenModel
from mtf_lib.runners.base import Arrays
from mtf_lib.system.checks import as_list
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import KnownAs, OneOf, Settings, Whole

MAX_NEW_TOKENS = 2**20
DEFAULT_NEW_TOKENS = 128
MAX_STOPS = 256


def token_rules(vocabulary: Vocabulary, generation: "Generation | None" = None) -> TokenRules:
    """Which ids decoding may generate, and which start and end a text.

    Control tokens are banned, except for those that end a sequence. A token that holds a whole stop
    string of `generation` ends a text too, which saves generating what would be cut off.
    """
    ends = vocabulary.end_ids + (generation.end_ids if generation else ())
    banned = tuple(token for token in vocabulary.control_ids if token not in ends)
    if generation and generation.stop and not isinstance(generation.strategy, BeamSearch):
        texts = ((token, vocabulary.decode([token])) for token in range(vocabulary.usable))
        # A part of a character decodes as U+FFFD by itself, but not in its place.
        stops = [stop for stop in generation.stop if "\ufffd" not in stop]
        ends += tuple(token for token, text in texts if any(stop in text for stop in stops))
    return TokenRules(vocabulary.usable, vocabulary.start_id, ends, banned)


def stop_strings(stop: str | Sequence[str] | None) -> tuple[str, ...]:
    """A user's stop string, or several, checked."""
    listed = as_list("stop", stop or ())
    if "" in listed or len(listed) > MAX_STOPS:
        raise UserError(f"stop takes up to {MAX_STOPS} strings, none of which may be empty.")
    return tuple(listed)


def room_for_output(model: TokenModel, prompt_length: Any) -> Any:
    """How many tokens can be generated after a prompt, within the model's maximum length.

    `prompt_length` is a number, or a tensor of them. In an encoder-decoder it takes no room.
    """
    taken = prompt_length if model.example_format.prompt_shares_row else 1
    return model.max_length + 1 - taken


@dataclass(frozen=True)
class Generation(Settings):
    """The settings of decoding. `for_model` fills in those that are None.

    Attributes:
        max_new_tokens: With None it is 128, or follows the input's length in a model of pairs.
        truncate: Which end of a prompt to cut if the model cannot read it all: 'start' or
            'end'. With 'error' such a prompt is refused.
        stop: An output ends before the first of these strings.
        end_ids: Tokens that end an output, beside the vocabulary's own.
    """

    max_new_tokens: Annotated[int, Whole(0, MAX_NEW_TOKENS), KnownAs("max_new_tokens")] | None = (
        None
    )
    strategy: Strategy | None = None
    truncate: Annotated[str, OneOf(*TRUNCATIONS), KnownAs("truncate")] | None = None
    stop: tuple[str, ...] = ()
    end_ids: tuple[int, ...] = ()

    def for_replies(self, template: ChatTemplate) -> "Generation":
        """These settings, with an output ending where the chat template ends a turn."""
        text, token = template.turn_end
        if token is None:
            return replace(self, stop=(*self.stop, text))
        return self if token in template.vocabulary.end_ids else replace(self, end_ids=(token,))

    def for_model(self, model: TokenModel, truncate: str = "end") -> "Generation":
        """These decoding settings, with those that are None filled in to suit `model`.

        A language model samples, and cuts a long prompt's start. Other models decode greedily, and
        cut the end that `truncate` names.
        """
        continues = model.example_format.continues_prompt
        return replace(
            self,
            strategy=self.strategy or Sampling(1.0 if continues else 0.0),
            truncate=self.truncate or ("start" if continues else truncate),
        )

    def new_tokens(self, examples: TextExamples, prompt_length: int) -> int:
        """The most tokens to generate for a prompt of that length.

        `examples` is the model's example format, which says whether an output continues its prompt.
        """
        if self.max_new_tokens is not None:
            return self.max_new_tokens
        if examples.continues_prompt:
            return DEFAULT_NEW_TOKENS
        by_input = prompt_length * 3 // 2 + 10
        if isinstance(self.strategy, BeamSearch):
            return by_input
        return max(by_input, DEFAULT_NEW_TOKENS)


@dataclass(frozen=True)
class Candidate:
    """One output for a prompt. Its `ids` include any end of sequence. Beam search gives a score."""

    text: str
    ids: list[int]
    score: float | None = None


class _Output(NamedTuple):
    """Generated ids, the end of sequence that followed them if one did, and their score."""

    ids: list[int]
    end: tuple[int, ...] = ()
    score: float | None = None


class Request:
    """A prompt, and its outputs once a decoding step has given them.

    Attributes:
        number: The prompt's place among all prompts, which seeds its sampling.
        wanted: How many more tokens to generate. 0 once it is done.
        generated: How many tokens earlier steps have given.
        cut: The prompt has lost tokens.
        unknown: How many of its tokens the vocabulary has no id for.
        unfinished: The output has reached its limit, and not its end.
        filled_row: The output has filled the model's row before either.
    """

    def __init__(
        self,
        number: int,
        text: str,
        model: TokenModel,
        vocabulary: Vocabulary,
        generation: Generation,
    ) -> None:
        """Tokenizes the prompt `text`, decides how many tokens to generate, and cuts it to fit.

        `number` is its place among all prompts, which seeds its sampling.
        """
        self.number = number
        self.text = text
        self.generated = 0
        self.unfinished = False
        self.filled_row = False
        self._model = model
        self._examples = model.example_format
        self.vocabulary = vocabulary
        self.generation = generation
        self._outputs = [_Output([])]
        if isinstance(text, TokenizedText):
            self._prompt = Prompt(text, text.ids)
        else:
            self._prompt = Prompt(text, self._examples.encode_prompt(text, vocabulary))
        self.unknown = sum(token == vocabulary.unknown_id for token in self._prompt.ids)
        self.wanted = self._token_limit()
        self.cut = self._cut_to_fit()

    def numbered(self, number: int) -> "Request":
        """Another request for this prompt, with no output yet. It is not tokenized again."""
        other = copy.copy(self)
        other.number = number
        other._outputs = [_Output([])]  # noqa: SLF001
        return other

    def _token_limit(self) -> int:
        """The most tokens to generate in all."""
        length = min(len(self._prompt.ids) + 1, self._model.max_length)
        return self.generation.new_tokens(self._examples, length)

    def _tokens_to_keep(self) -> int:
        """How many tokens to read of a text that is too long, which leaves room for new ones."""
        room = self._model.max_length
        if self._examples.prompt_shares_row:
            return max(room // 2, room - max(self.wanted, 1))
        special_tokens = len(self.window()) - len(self._prompt.ids)
        return room - special_tokens

    def _cut_to_fit(self) -> bool:
        """Shortens a prompt that exceeds the model's maximum length, and says whether it did."""
        ids = self._prompt.ids
        excess = len(self.window()) - self._model.max_length
        if excess <= 0:
            return False
        if self.generation.truncate == "error":
            raise UserError(
                f"Prompt {self.number + 1} has {len(ids)} tokens, and the model reads at "
                f"most {len(ids) - excess}."
            )
        kept = self._tokens_to_keep()
        first = len(ids) - kept if self.generation.truncate == "start" else 0
        self._prompt = Prompt(self.text, ids[first : first + kept], first)
        return True

    def _framed(self, ids: list[int]) -> list[int]:
        """Some ids with the special tokens around them, unless the prompt has brought its own."""
        if isinstance(self.text, TokenizedText):
            return ids
        return self._examples.framed(ids, self.vocabulary)

    def window(self) -> list[int]:
        """The ids that the model reads in its next decoding step."""
        return self._framed(self._prompt.ids)

    def _text_of(self, ids: list[int]) -> str:
        """The text of some generated ids."""
        if isinstance(self.text, TokenizedText) and self.text.is_chat:
            return self.vocabulary.decode(ids)
        return self._examples.decode(self._prompt, ids, self.vocabulary)

    def text_after(self, earlier: list[int], ids: list[int]) -> str:
        """The text that generated `ids` add to those just `earlier`, if there are any."""
        if not earlier:
            return self._text_of(ids)
        if self._examples.continues_prompt:
            return self.vocabulary.continuation(earlier, ids)
        return self._text_of(earlier + ids)[len(self._text_of(earlier)) :]

    @property
    def output_is_whole(self) -> bool:
        """Whether `text_after` needs all the earlier ids, and not just the last few."""
        return not self._examples.output_is_ids

    @property
    def end_ids(self) -> tuple[int, ...]:
        """The tokens that end its output."""
        return self.vocabulary.end_ids + self.generation.end_ids

    @property
    def has_source(self) -> bool:
        """Whether an encoder reads its prompt, and the output begins with just a start token."""
        return not self._examples.prompt_shares_row

    def _first_stop(self, ids: list[int]) -> int | None:
        """Where the first stop string begins in the text of some generated ids, if it has one."""
        text = self._text_of(ids) if self.generation.stop else ""
        return min((text.index(x) for x in self.generation.stop if x in text), default=None)

    def budget(self) -> int:
        """How many tokens the next decoding step may generate."""
        return min(self.wanted, room_for_output(self._model, len(self.window())))

    def _output(self, tokens: np.ndarray, count: int, score: float | None = None) -> _Output:
        """The first `count` generated `tokens`, with any end of sequence set apart.

        `score` is beam search's score for them, if any.
        """
        ids = tokens[:count].tolist()
        if ids[-1] in self.end_ids:
            return _Output(ids[:-1], (ids[-1],), score)
        return _Output(ids, (), score)

    def take(self, row: Arrays) -> None:
        """Stores this prompt's generated tokens, or its beams, and marks the request as done.

        `row` is this prompt's part of the decoding step's batched outputs.
        """
        if "score" in row:
            beams = zip(row["tokens"], row["count"], row["score"].tolist(), strict=True)
            self._outputs = [
                self._output(tokens, count, score)
                for tokens, count, score in beams
                if score > EMPTY / 2
            ]
        else:
            self._outputs = [self._output(row["tokens"], int(row["count"]))]
        best = self._outputs[0]
        ended = bool(best.end) or self._first_stop(best.ids) is not None
        self.filled_row = not ended and self.budget() < self.wanted
        self.unfinished = not (ended or self.filled_row)
        self.wanted = 0

    def _candidate(self, output: _Output) -> Candidate:
        """An output as a text. At a stop string its text ends before that, and its ids after."""
        ids, end, score = output
        if self._first_stop(ids) is None:
            return Candidate(self._text_of(ids), [*ids, *end], score)
        count = bisect.bisect_left(
            range(len(ids)), True, key=lambda n: self._first_stop(ids[:n]) is not None
        )
        kept = ids[:count]
        return Candidate(self._text_of(kept)[: self._first_stop(kept)], kept, score)

    def candidates(self) -> list[Candidate]:
        """The outputs as texts, the best first."""
        return list(map(self._candidate, self._outputs))


class SlidingRequest(Request):
    """A language model's sample, which goes on past the model's row by reading its own end."""

    def window(self) -> list[int]:
        """The ids that the model reads next: first the prompt, later the last tokens so far.

        This sliding window lets a sample grow past the model's maximum length.
        """
        if not self.generated:
            return super().window()
        room = self._model.max_length
        text = self._prompt.ids[-room:] + self._outputs[0].ids[-room:]
        return self._framed(text[len(text) - self._tokens_to_keep() :])

    def take(self, row: Arrays) -> None:
        """Appends the tokens in `row`, this prompt's part of a decoding step's outputs.

        Until the text ends or reaches its limit, the request stays open for another step.
        """
        more = self._output(row["tokens"], int(row["count"]))
        self._outputs[0].ids.extend(more.ids)
        self._outputs = [self._outputs[0]._replace(end=more.end)]
        self.generated += len(more.ids)
        ended = bool(more.end) or self._first_stop(self._outputs[0].ids) is not None
        self.wanted = 0 if ended else self.wanted - len(more.ids)
        self.unfinished = not ended


class AlignedRequest(Request):
    """A prompt for a parallel decoder, whose output has an id for each token of the prompt."""

    _logits: np.ndarray | None = None

    def _token_limit(self) -> int:
        """Always 1, since a parallel decoder gives all its output tokens in a single pass."""
        return 1

    def take(self, row: Arrays) -> None:
        """Stores an output id for each prompt token, and marks the request as done.

        `row` is this prompt's part of the step's outputs, and is padded on the left.
        """
        self._outputs = [_Output(row["tokens"][-len(self.window()) :].tolist())]
        if "logits" in row:
            places = [place for _, place in self._labelled_places()]
            self._logits = row["logits"][places]
        self.wanted = 0

    def _labelled_places(self) -> list[tuple[str, int]]:
        return self._examples.labelled_places(self._prompt, self.vocabulary)

    def class_logits(self) -> list[tuple[str, np.ndarray]]:
        """From a classifier: the prompt's text, or each of its words, with its class logits."""
        assert self._logits is not None
        texts = [text for text, _ in self._labelled_places()]
        return list(zip(texts, self._logits, strict=True))


def request_class(model: TokenModel, strategy: Strategy) -> type[Request]:
    """The class that tracks one prompt's decoding, for this model and strategy.

    A parallel decoder gives an id for each input token, and a sampled language model slides its
    window past its maximum length. A strategy that the model cannot use is an error.
    """
    if decodes_at_once(checked_decoder(model, strategy)):
        return AlignedRequest
    if model.example_format.continues_prompt and isinstance(strategy, Sampling):
        return SlidingRequest
    return Request
