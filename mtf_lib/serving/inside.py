"""The page's views into the model. Each has one shape, and is compiled when it is first opened."""

import functools
import threading
from collections.abc import Sequence

import numpy as np

from mtf_lib.core.step import Step
from mtf_lib.decoding.beam_search import BeamSearch
from mtf_lib.decoding.rules import GenerationShape
from mtf_lib.decoding.steps import decoding_step
from mtf_lib.engine.base import left_padded
from mtf_lib.jobs.sampling.requests import Generation, room_for_output, token_rules
from mtf_lib.serving.bodies import InsideBody
from mtf_lib.serving.errors import ApiError
from mtf_lib.serving.served import Served
from mtf_lib.tools import inside_page
from mtf_lib.tools.attention_maps import MapReader, row_of_ids, token_label
from mtf_lib.tools.beam_tree import beam_tree

_SEARCH = BeamSearch(beam_size=4, n_best=4)
_SEARCH_PROMPT = 256
_SEARCH_TOKENS = 16


class Inside:
    """Makes the HTML of a view, for one request at a time."""

    def __init__(self, served: Served) -> None:
        self._served = served
        self._run = served.run
        self._model = served.model
        self._map_length = min(inside_page.MOST_LABELLED, self._model.max_length)
        self._one_at_a_time = threading.Lock()

    @functools.cached_property
    def _map_reader(self) -> MapReader:
        lengths = self._map_length, self._map_length
        return MapReader(self._run.runner.placement, self._model, self._run.vocabulary, lengths)

    def _check_fits(self, prompt: Sequence[int], most: int) -> None:
        if len(prompt) > most:
            message = f"This view takes a prompt of up to {most} tokens, and not {len(prompt):,}."
            raise ApiError(message, "prompt_token_ids")

    def _maps(self, body: InsideBody) -> str:
        """The attention or the experts, for as much of the text as the view has room for."""
        examples = self._model.example_format
        prompt, source = body.prompt_token_ids, []
        if not examples.continues_prompt:
            self._check_fits(prompt, self._map_length)
        if not examples.prompt_shares_row:
            prompt, source = [self._run.vocabulary.start_id], prompt
        ids = [*prompt, *body.token_ids]
        row = row_of_ids(ids[: self._map_length], source, unscored=len(prompt) - 1)
        reader = self._map_reader
        maps = reader.maps(row, self._run.runner.call_keeping(reader.step, reader.batch(row), {}))
        note = ""
        if len(ids) > self._map_length:
            note = f"<p>These are the first {self._map_length} of {len(ids):,} tokens.</p>"
        if body.view == "experts":
            return note + inside_page.experts_section(maps.experts, open_layers=2)
        return note + inside_page.attention_section(maps.attention, open_layers=1)

    def _search_step(self, is_chat: bool) -> Step:
        """The step that searches. In a chat, a text also ends with its turn."""
        generation = Generation(strategy=_SEARCH)
        generation = self._run.chat(generation).generation if is_chat else generation
        rules = token_rules(self._run.vocabulary, generation)
        model, placement = self._model, self._run.runner.placement
        length = (
            model.max_length if model.depends_on_padding else min(_SEARCH_PROMPT, model.max_length)
        )
        shape = GenerationShape(
            placement.ways("batch"), length, min(_SEARCH_TOKENS, model.max_length)
        )
        return self._run.built_once(
            ("traced search", rules),
            lambda: decoding_step(model, placement, shape, _SEARCH, rules, traced=True),
        )

    def _beam(self, body: InsideBody) -> str:
        """The tree of a short beam search from the prompt."""
        prompt = body.prompt_token_ids
        step = self._search_step(body.is_chat)
        rows, length = step.inputs["prompts"].shape.to_integer_list
        self._check_fits(prompt, length)
        budget = min(_SEARCH_TOKENS, room_for_output(self._model, len(prompt)))
        batch = left_padded([prompt] * rows, length) | {"budget": np.full(rows, budget)}
        outputs = self._run.runner.call_keeping(step, batch, {})
        label = functools.partial(token_label, self._run.vocabulary)
        tree = beam_tree({name: x[0] for name, x in outputs.items()}, _SEARCH, label)
        return inside_page.beam_section(tree)

    def __call__(self, content: bytes) -> str:
        """The view that a request's body asks for."""
        body = InsideBody.parse(content)
        self._served.text_of_ids(body.prompt_token_ids, "prompt_token_ids")
        if body.token_ids:
            self._served.text_of_ids(body.token_ids, "token_ids")
        if not self._one_at_a_time.acquire(blocking=False):
            raise ApiError("Another view is being made. Try again soon.", status=429)
        try:
            return self._beam(body) if body.view == "beam" else self._maps(body)
        finally:
            self._one_at_a_time.release()
