"""A model's paged steps on the devices, with the cache that they share."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mtf_lib.core.paged_attention import SPARE_PAGE
from mtf_lib.core.step import Step
from mtf_lib.decoding.paged_steps import HIDDEN, PagedSteps
from mtf_lib.engine.base import least_holding, left_padded, prompt_sizes
from mtf_lib.engine.lanes import Piece, Slot
from mtf_lib.engine.rows import unused_rows
from mtf_lib.layers.attention.paged import FEWEST_IN_A_WIDE_TILE, tilings
from mtf_lib.layers.guess_heads import GuessHeads
from mtf_lib.runners.base import Arrays, Runner


class Pick(NamedTuple):
    """The `place` of a token among those that a lane has just read, and its `ROW_INPUTS`."""

    place: int
    inputs: Mapping[str, Any] = {}


def first_places(pieces: Sequence[Piece]) -> list[int]:
    """Where each of a lane's pieces begins among the tokens of its step."""
    return [0, *itertools.accumulate(len(piece.ids) for piece in pieces)][:-1]


def _tiles(pieces: Sequence[Piece], size: int) -> list[np.ndarray]:
    """The arrays of `tilings(size)`, which put one lane's tokens into tiles."""
    arrays = [np.full(tiling, -1, np.int32) for tiling in tilings(size)]
    narrow, wide = arrays[0].reshape(-1), arrays[-1].reshape(-1, arrays[-1].shape[-1])
    lone = []
    wide_count = 0
    for first, piece in zip(first_places(pieces), pieces, strict=True):
        places = range(first, first + len(piece.ids))
        while len(arrays) > 1 and len(places) >= FEWEST_IN_A_WIDE_TILE:
            tile, places = places[: wide.shape[1]], places[wide.shape[1] :]
            wide[wide_count, : len(tile)] = tile
            wide_count += 1
        lone += [(piece.start, place) for place in places]
    # A round lasts as long as its longest text, so those of like length go together.
    narrow[: len(lone)] = [place for _, place in sorted(lone, reverse=True)]
    return arrays


class PagedModel:
    """Runs a model's steps, each in the least of a few `sizes` that holds its tokens.

    Its methods take a list for each lane.

    Args:
        recipe: All that the model was made from, if that is known. Its programs are then kept.
    """

    def __init__(
        self, runner: Runner, steps: PagedSteps, sizes: Sequence[int], recipe: str | None = None
    ) -> None:
        self._runner = runner
        self._builder = steps
        self.sizes = sizes
        self._recipe = recipe and repr((recipe, steps.model, steps.cache, sizes, steps.rules))
        self._lanes = runner.placement.ways("batch")
        self._kept: dict[str, Any] = {}
        has_encoder = not steps.model.example_format.prompt_shares_row
        self._source_sizes = prompt_sizes(steps.model, steps.cache.length) if has_encoder else []
        self._step = functools.cache(self._build)
        # Building one shows at once whether the model can be paged.
        self._hidden = self._step("reading", sizes[0]).updates[HIDDEN]

    def _build(self, kind: str, size: int, *more: Any) -> Step:
        """The step that the method `kind` of `PagedSteps` builds for that size."""
        picks_from = [self._hidden] if kind in ("choosing", "guessing") else []
        step = getattr(self._builder, kind)(*picks_from, size, *more)
        return replace(step, recipe=self._recipe and f"{self._recipe} {more}")

    def all_steps(self) -> Iterator[Step]:
        """Builds each step that reads, encodes or chooses."""
        for size in self.sizes:
            yield self._step("reading", size)
            yield self._step("choosing", size)
        for size in self._source_sizes:
            yield self._step("encoding", size)

    def guessing_step(self, size: int, heads: GuessHeads) -> Step:
        return self._step("guessing", size, heads)

    def forget(self) -> None:
        """Frees the cache. The next step starts a new one."""
        self._kept.clear()

    def _inputs(self, lanes: Sequence[Sequence[Piece]], size: int) -> dict[str, np.ndarray]:
        """The inputs of a `PagedCache` for these pieces, and their `ids`."""
        cache = self._builder.cache
        per_token = self._lanes, size
        per_text = self._lanes, cache.texts
        inputs = {
            "ids": np.zeros(per_token, np.int32),
            "position": np.zeros(per_token, np.int32),
            "text": np.full(per_token, -1, np.int32),
            "pages": np.full((*per_text, cache.table_width), SPARE_PAGE, np.int32),
            "source_pages": np.full((*per_text, cache.table_width), SPARE_PAGE, np.int32),
            "source_length": np.ones(per_text, np.int32),
        }
        for lane, pieces in enumerate(lanes):
            for text, (first, piece) in enumerate(zip(first_places(pieces), pieces, strict=True)):
                slot, start, ids = piece
                places = lane, slice(first, first + len(ids))
                inputs["ids"][places] = ids
                inputs["position"][places] = range(start, start + len(ids))
                inputs["text"][places] = text
                inputs["pages"][lane, text, : len(slot.pages)] = slot.pages
                inputs["source_pages"][lane, text, : len(slot.source_pages)] = slot.source_pages
                inputs["source_length"][lane, text] = len(slot.row.source)
        by_tiling = zip(*(_tiles(pieces, size) for pieces in lanes), strict=True)
        return inputs | {f"tiling_{n}": np.stack(arrays) for n, arrays in enumerate(by_tiling)}

    def read(self, lanes: Sequence[Sequence[Piece]]) -> None:
        """Adds pieces to the cache, and keeps their hidden states for `choose` and `guess`."""
        size = least_holding(self.sizes, max(sum(len(x.ids) for x in pieces) for pieces in lanes))
        self._runner.call_keeping(
            self._step("reading", size), self._inputs(lanes, size), self._kept
        )

    def warm_up(self) -> None:
        """Reads padding in each size, since a step's first run is slow."""
        for size in self.sizes:
            inputs = self._inputs([[]] * self._lanes, size)
            self._runner.call_keeping(self._step("reading", size), inputs, self._kept)

    def encode(self, slots: Sequence[Slot | None]) -> None:
        """Encodes the source of one row in each lane that has one."""
        sources = [slot.row.source if slot else () for slot in slots]
        size = least_holding(self._source_sizes, max(map(len, sources)))
        inputs = self._inputs([[Piece(slot, 0, [])] if slot else [] for slot in slots], 1)
        inputs |= left_padded(sources, size)
        self._runner.call_keeping(self._step("encoding", size), inputs, self._kept)

    def _after(self, step: Step, lanes: Sequence[Sequence[Pick]]) -> Arrays:
        """Runs a step that takes `picks`."""
        shape = step.inputs["picks"].shape.to_integer_list
        inputs = unused_rows(*shape) | {"picks": np.zeros(shape, np.int32)}
        for lane, picks in enumerate(lanes):
            for number, pick in enumerate(picks):
                for name, value in [("picks", pick.place), *pick.inputs.items()]:
                    inputs[name][lane, number] = value
        return self._runner.call_keeping(step, inputs, self._kept)

    def choose(self, lanes: Sequence[Sequence[Pick]]) -> Arrays:
        """The `row_choices` after the picked tokens, as [lane, pick, ...]."""
        size = least_holding(self.sizes, max(map(len, lanes)))
        return self._after(self._step("choosing", size), lanes)

    def guess(self, lanes: Sequence[Sequence[Pick]], size: int, heads: GuessHeads) -> np.ndarray:
        """What `heads` guess after up to `size` picked tokens, as [lane, pick, guess]."""
        return self._after(self.guessing_step(size, heads), lanes)["guesses"]
