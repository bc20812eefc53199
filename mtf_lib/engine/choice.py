"""The sizes of an engine, and making the one that suits a model."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Annotated

from mtf_lib.core.paged_attention import PAGE
from mtf_lib.decoding.lone_steps import LoneSteps
from mtf_lib.decoding.paged_steps import PagedSteps
from mtf_lib.decoding.rules import TokenRules
from mtf_lib.engine.base import Engine
from mtf_lib.engine.guessers import DraftGuesser, Guesser, HeadsGuesser
from mtf_lib.engine.lone import LoneEngine
from mtf_lib.engine.paged import CPU_CHUNK, PagedEngine
from mtf_lib.engine.paged_model import PagedModel
from mtf_lib.engine.pages import pages_for
from mtf_lib.interfaces.frozen import FrozenRun
from mtf_lib.interfaces.model import TokenModel
from mtf_lib.layers.attention.paged import CacheShape
from mtf_lib.layers.guess_heads import MAX_GUESSES, GuessHeads
from mtf_lib.runners.base import Runner
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log
from mtf_lib.system.settings import KnownAs, Settings, Whole

MAX_SLOTS = 4096
MAX_CHUNK = 2**14
MAX_CACHE_TOKENS = 2**26
# By default the cache has room for this many tokens of each slot.
_USUAL_TEXT = 1024
_USUAL_GUESSES = 3


@dataclass(frozen=True)
class EngineSettings(Settings):
    """The sizes of an engine. Those that are None follow from the others, and from the devices.

    Attributes:
        slots: The most rows that run at once.
        length: The most tokens of a row, if that is less than the model's own limit.
        cache_tokens: The room in the cache, for all the rows together.
        chunk_size: The most tokens that a lane reads in one step.
        guesses: The tokens to guess ahead, where there is a draft model or the run has heads.
        fine_sizes: Have steps of more sizes, which waste less but take longer to compile.
    """

    slots: Annotated[int, Whole(most=MAX_SLOTS), KnownAs("batch_size")]
    length: Annotated[int, Whole(), KnownAs("context_length")]
    cache_tokens: Annotated[int, Whole(most=MAX_CACHE_TOKENS), KnownAs("cache_tokens")] | None = (
        None
    )
    chunk_size: Annotated[int, Whole(most=MAX_CHUNK), KnownAs("chunk_size")] | None = None
    guesses: Annotated[int, Whole(0, MAX_GUESSES), KnownAs("guesses")] | None = None
    fine_sizes: bool = False


@dataclass(frozen=True)
class Guessing:
    """What may guess a run's tokens: a `draft` model, or else its own `heads`."""

    draft: FrozenRun | None = None
    heads: GuessHeads | None = None


@dataclass(frozen=True)
class EngineMaker:
    """Makes an engine for a model. Its weights must be on the devices before that runs.

    Attributes:
        recipe: All that the model was made from, if that is known. Its programs are then kept.
        around_building: Gives a context in which each step is built.
    """

    runner: Runner
    model: TokenModel
    rules: TokenRules
    settings: EngineSettings
    guessing: Guessing = Guessing()
    recipe: str | None = None
    around_building: Callable[[], AbstractContextManager[object]] = nullcontext

    @property
    def _length(self) -> int:
        return min(self.settings.length, self.model.max_length)

    @property
    def _cache(self) -> CacheShape:
        """The sizes of each lane's cache, in which the longest row must fit."""
        lanes = self.runner.placement.ways("batch")
        texts = -(-self.settings.slots // lanes)
        # An encoder's input takes pages too.
        parts = 1 if self.model.example_format.prompt_shares_row else 2
        least = parts * pages_for(self._length)
        if self.settings.cache_tokens is None:
            pages = max(least, texts * min(least + 1, pages_for(_USUAL_TEXT)))
        else:
            pages = pages_for(self.settings.cache_tokens // lanes)
        if pages < least:
            raise UserError(
                f"cache_tokens must be at least {lanes * least * PAGE:,}, to hold the longest "
                "text. Raise it, or lower context_length."
            )
        return CacheShape(texts, self._length, pages + 1)

    @property
    def _guesses(self) -> int:
        """How many tokens to guess ahead. Heads guess no more than there are of them."""
        wanted = self.settings.guesses
        if self.guessing.draft:
            return _USUAL_GUESSES if wanted is None else wanted
        if self.guessing.heads:
            return min(self.guessing.heads.count, MAX_GUESSES if wanted is None else wanted)
        if wanted:
            raise UserError("Guesses need a --draft model, or a run that was trained to guess.")
        return 0

    @property
    def _sizes(self) -> list[int]:
        """The numbers of tokens that a lane's steps are compiled for."""
        texts = self._cache.texts
        usual = CPU_CHUNK if self.runner.device_kind == "cpu" else 512
        chunk = self.settings.chunk_size or min(usual, texts * self._length)
        # Beside a token for each row and any guesses, there must be room for part of a prompt.
        chunk = max(chunk, texts + self._guessing_rows * self._guesses + 1)
        sizes = {texts, chunk}
        if self._guesses:
            sizes |= {1, self._guesses + 1}
        if self.settings.fine_sizes:
            sizes |= {1, 4, chunk // 8, chunk // 4, chunk // 2}
        return sorted(size for size in sizes if 0 < size <= chunk)

    @property
    def _guessing_rows(self) -> int:
        """The most rows of a lane to guess for: as many as a step reads nearly as fast as one."""
        cheap_tokens = 16 if self.runner.device_kind == "cpu" else 128
        return max(min(cheap_tokens // (self._guesses + 1), self._cache.texts), 1)

    def _guesser(self, model: PagedModel, steps: PagedSteps) -> Guesser | None:
        """What guesses for `model`, whose own `steps` give a draft's their sizes."""
        draft, heads = self.guessing.draft, self.guessing.heads
        if not self._guesses:
            return None
        if draft is None:
            assert heads
            return HeadsGuesser(model, heads, self._guesses, self._guessing_rows)
        small = draft.model.as_token_model("be a draft")
        if small.max_length < self._length:
            raise UserError(
                f"The draft reads at most {small.max_length} tokens, so set context_length to that."
            )
        rows = self._guessing_rows
        sizes = sorted({1, 2 * rows, max(steps.most_tokens, 2 * rows)})
        own = replace(steps, model=small, most_tokens=sizes[-1], frozen=draft)
        return DraftGuesser(PagedModel(self.runner, own, sizes), self._guesses, rows)

    def paged(self) -> PagedEngine | None:
        """The engine that batches all its rows, if the model can be paged."""
        cache, sizes = self._cache, self._sizes
        placement = self.runner.placement
        steps = PagedSteps(
            self.model, placement, cache, sizes[-1], self.rules, None, self.around_building
        )
        try:
            model = PagedModel(self.runner, steps, sizes, self.recipe)
        except Exception as error:
            # A layer that expects whole rows or a state of its own may fail in any way.
            if self.guessing.draft:
                raise UserError(f"This model cannot confirm a draft's guesses. {error}") from error
            log.debug("This model cannot be paged. %s", error)
            return None
        return PagedEngine(self.runner, model, cache, self._guesser(model, steps))

    def lone(self) -> LoneEngine:
        """The engine in which rows take turns."""
        placement = self.runner.placement
        steps = LoneSteps(self.model, placement, self._length, self.rules, self.around_building)
        return LoneEngine(self.runner, steps, self.settings.slots)

    def any(self) -> Engine:
        """The engine that batches its rows, or else the one in which they take turns."""
        return self.paged() or self.lone()
