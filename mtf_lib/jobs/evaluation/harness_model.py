"""A loaded run as a model of lm-evaluation-harness. Importing this needs that library."""

import itertools
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from mtf_lib.data.chat.encoding import marked_ids
from mtf_lib.data.chat.messages import Conversation
from mtf_lib.data.chat.sources import named_tokens
from mtf_lib.data.features import UNSCORED, Example
from mtf_lib.data.token_ids import TokenizedText
from mtf_lib.decoding.steps import choose_strategy
from mtf_lib.jobs.evaluation.scoring import example_scores
from mtf_lib.jobs.loaded_run import LoadedRun
from mtf_lib.jobs.sampling.requests import Generation, stop_strings
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

_NEW_TOKENS = 256
_SAMPLING_OPTIONS = ("temperature", "top_k", "top_p")

# The texts of a request, and the ids of its context and of its continuation.
TokenizedRequest = tuple[Any, list[int], list[int]]


class HarnessModel(TemplateLM):
    """Answers the harness's three kinds of request, as its Hugging Face backend would."""

    def __init__(self, run: LoadedRun) -> None:
        super().__init__()
        self._run = run
        self._model = run.model.as_token_model("run a benchmark's tasks")
        self._examples = self._model.example_format
        self._vocabulary = run.vocabulary
        self.max_length = self._model.max_length
        self._has_encoder = not self._examples.prompt_shares_row
        if not (self._examples.continues_prompt or self._has_encoder):
            raise UserError(
                "A benchmark's tasks are for a language model or an encoder-decoder, unlike this "
                f"{type(self._model).__name__}."
            )
        self.backend = "seq2seq" if self._has_encoder else "causal"
        self._uses_template = False

    @property
    def eot_token_id(self) -> int:
        """The end of a text."""
        return self._vocabulary.eos_id

    @property
    def prefix_token_id(self) -> int:
        """What stands in for an empty context: the start of a text, or failing that the end."""
        ids = {name: token for token, name in self._vocabulary.chat_names.items()}
        start = None if self._has_encoder else named_tokens(self._vocabulary).get("bos_token")
        return ids.get(start or "", self.eot_token_id)

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        """A text's ids, by default with the start or end token that the model expects."""
        vocabulary = self._vocabulary
        if self._uses_template:
            ids = marked_ids(string, (), vocabulary).ids.tolist()
        else:
            ids = vocabulary.encode(string)
        if add_special_tokens is False:
            return ids
        if self._has_encoder:
            return self._examples.framed(ids, vocabulary)
        needs_start = vocabulary.adds_start and ids[:1] != [vocabulary.start_id]
        return [vocabulary.start_id, *ids] if needs_start else ids

    # Chat.

    @property
    def tokenizer_name(self) -> str:
        """What the harness keeps its rendered requests under."""
        return "".join(filter(str.isalnum, self._vocabulary.fingerprint))

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """The template's text, for the harness's record of the run."""
        return self._run.chat_template.source(Conversation([])) if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """The text of some messages: up to a new reply, or else to the last one's last word."""
        self._uses_template = True
        conversation = Conversation(chat_history, "A request of the task")
        text = self._run.chat_template.text(conversation, add_generation_prompt)
        if add_generation_prompt:
            return text
        last = chat_history[-1]["content"]
        last = last if last in text else last.strip()
        return text[: text.rindex(last) + len(last)]

    # Scoring.

    def _example(self, context: list[int], continuation: list[int]) -> Example:
        """The arrays that score a continuation. A long context loses its start."""
        if len(continuation) > self.max_length:
            raise UserError(
                f"A task scores {len(continuation):,} tokens at once, and the model reads at most "
                f"{self.max_length:,}."
            )
        if self._has_encoder:
            inputs = [self._vocabulary.start_id, *continuation][:-1]
            arrays = {"source": context[-self.max_length :], "inputs": inputs}
            return {
                k: np.array(x, np.int32) for k, x in (arrays | {"targets": continuation}).items()
            }
        inputs = (context + continuation)[:-1][-self.max_length :]
        targets = [UNSCORED] * (len(inputs) - len(continuation)) + continuation
        return {"inputs": np.array(inputs, np.int32), "targets": np.array(targets, np.int32)}

    def _loglikelihood_tokens(
        self, requests: Sequence[TokenizedRequest], **_: Any
    ) -> list[tuple[float, bool]]:
        """Each continuation's log-probability, and whether greedy decoding would give it."""
        shared = 0 if self._has_encoder else 1
        cut = sum(len(a) + shared * (len(b) - 1) > self.max_length for _, a, b in requests)
        if cut:
            log.warning("Cut the start of %d context(s) to fit the model.", cut)
        examples = [self._example(context, continuation) for _, context, continuation in requests]
        nats, mistakes = example_scores(self._run, examples)
        return [(-float(x), bool(count == 0)) for x, count in zip(nats, mistakes, strict=True)]

    def loglikelihood_rolling(
        self, requests: Sequence[Any], disable_tqdm: bool = False
    ) -> list[float]:
        """Each text's log-probability, in windows that score each of its tokens once."""
        by_text: list[list[Any]] = []
        for request in requests:
            ids = self.tok_encode(request.args[0])
            windows = get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1)
            by_text.append([(None, *make_disjoint_window(window)) for window in windows])
        scores = iter(self._loglikelihood_tokens(list(itertools.chain(*by_text))))
        return [sum(x for x, _ in itertools.islice(scores, len(windows))) for windows in by_text]

    # Generating.

    def _generation(self, options: Mapping[str, Any]) -> Generation:
        """The settings of decoding for a task's `generation_kwargs`."""
        rest = dict(normalize_gen_kwargs(dict(options), _NEW_TOKENS))
        stop = stop_strings([text for text in rest.pop("until") if text])
        new_tokens = rest.pop("max_gen_toks")
        sampling = {name: rest.pop(name) for name in _SAMPLING_OPTIONS if name in rest}
        if not rest.pop("do_sample"):
            sampling = {"temperature": 0}
        strategy = choose_strategy(
            **{"temperature": 1.0, **sampling}, beam_size=rest.pop("num_beams", 1)
        )
        if rest.get("repetition_penalty") == 1:
            del rest["repetition_penalty"]
        if rest:
            raise UserError(f"A task generates with '{min(rest)}', which mtf_lib does not have.")
        generation = Generation(new_tokens, strategy, stop=stop)
        return (
            generation.for_replies(self._run.chat_template) if self._uses_template else generation
        )

    def _prompts(self, contexts: Sequence[str], new_tokens: int) -> list[TokenizedText]:
        """The contexts as ids, without the start of those that leave no room for the output."""
        room = self.max_length - (0 if self._has_encoder else new_tokens)
        if room < 1:
            raise UserError(
                f"A task generates up to {new_tokens} tokens, and the model reads at most "
                f"{self.max_length}. Lower its max_gen_toks."
            )
        encoded = [self.tok_encode(text) or [self.prefix_token_id] for text in contexts]
        cut = sum(len(ids) > room for ids in encoded)
        if cut:
            log.warning("Cut the start of %d context(s) to leave room for the output.", cut)
        # The harness decodes an output apart from its context, as a reply is.
        pairs = zip(contexts, encoded, strict=True)
        return [TokenizedText(text, ids[-room:], is_chat=True) for text, ids in pairs]

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        """Each context's output, up to the first of its stop strings."""
        by_options: dict[str, list[int]] = defaultdict(list)
        for number, request in enumerate(requests):
            by_options[json.dumps(request.args[1], sort_keys=True)].append(number)
        outputs: dict[int, str] = {}
        for options, numbers in by_options.items():
            generation = self._generation(json.loads(options))
            contexts = [requests[number].args[0] for number in numbers]
            prompts = self._prompts(contexts, generation.max_new_tokens or 0)
            texts = self._run.sampler(generation)(prompts, self._run.seed)
            outputs |= zip(numbers, texts, strict=True)
        return [outputs[number] for number in range(len(requests))]
