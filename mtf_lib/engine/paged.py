"""The engine that reads the tokens of all its rows in one step."""

from collections.abc import Collection, Iterator, Sequence

from mtf_lib.core.step import Step
from mtf_lib.engine.base import Engine
from mtf_lib.engine.guessers import Guess, Guesser
from mtf_lib.engine.lanes import Lane, Piece, Slot, prompt_pieces
from mtf_lib.engine.paged_model import PagedModel, Pick, first_places
from mtf_lib.engine.rows import Row
from mtf_lib.layers.attention.paged import CacheShape
from mtf_lib.runners.base import Arrays, Runner

# Whatever its size, a step costs about as much as this share of a full chunk's tokens.
_FIXED_COST = 0.1
# The most tokens that a CPU reads in one step, by default. No full chunk is taken to be smaller.
CPU_CHUNK = 128


def _wanted(piece: Piece) -> range:
    """The positions of a piece after which a token is to be scored, chosen or confirmed."""
    return range(max(piece.start, piece.slot.row.first_wanted), piece.start + len(piece.ids))


class PagedEngine(Engine):
    """Each step gives every generating row a token, and fills up with pieces of prompts."""

    batches_rows = True

    def __init__(
        self, runner: Runner, model: PagedModel, cache: CacheShape, guesser: Guesser | None = None
    ) -> None:
        lanes = runner.placement.ways("batch")
        super().__init__(runner, cache.length, cache.texts * lanes)
        self._model = model
        self._guesser = guesser
        self._lanes = [Lane(cache.texts, cache.pages) for _ in range(lanes)]
        self._lane_of: dict[Row, Lane] = {}

    def all_steps(self) -> Iterator[Step]:
        yield from self._model.all_steps()
        if self._guesser:
            yield from self._guesser.all_steps()

    def _warm_up(self) -> None:
        self._model.warm_up()

    @property
    def running(self) -> Collection[Row]:
        return self._lane_of.keys()

    def _release(self, row: Row) -> None:
        self._lane_of.pop(row).release(row)

    def forget(self) -> None:
        """Frees the cache, and so forgets the starts of texts that it held."""
        for part in [*self._lanes, self._model, self._guesser]:
            if part:
                part.forget()

    def _note_reused(self, slot: Slot, count: int) -> None:
        """Counts tokens that a row has found in the cache, unless it had put them there itself."""
        if not slot.row.output:
            slot.row.reused = min(slot.row.reused + count, slot.read)
            self.counts.reused += count

    def _admit(self, row: Row) -> bool:
        """Gives a row a slot in the least busy lane that has room, if any has."""
        for lane in sorted(self._lanes, key=lambda lane: len(lane.slots)):
            if slot := lane.admit(row):
                self._lane_of[row] = lane
                slot.is_encoded = not row.source
                self._note_reused(slot, slot.read)
                return True
        return False

    def _arrange(self) -> None:
        """Finds pages for the running rows, and then slots for waiting ones, in order."""
        for lane in self._lanes:
            for row in lane.make_room():
                del self._lane_of[row]
                self._waiting.appendleft(row)
                self.counts.restarts += 1
            for slot in lane.slots.values():
                self._note_reused(slot, lane.share_prefix(slot))
        while self._waiting and self._admit(self._waiting[0]):
            self._waiting.popleft()

    def _encode(self) -> None:
        """Encodes the oldest source that is waiting in each lane."""
        slots = [next((x for x in y.slots.values() if not x.is_encoded), None) for y in self._lanes]
        if any(slots):
            self._model.encode(slots)
        for slot in filter(None, slots):
            slot.is_encoded = True

    def _plan(self) -> list[list[Piece]]:
        """What each lane reads, in the size of step that gets the most done for its cost."""
        generating = [lane.generating() for lane in self._lanes]
        reading = [lane.reading() for lane in self._lanes]
        musts = [sum(len(piece.ids) for piece in pieces) for pieces in generating]
        mays = [sum(slot.unread for slot in slots) for slots in reading]
        sizes = self._model.sizes

        def worth(size: int) -> float:
            tokens = sum(min(size, must + may) for must, may in zip(musts, mays, strict=True))
            return tokens / (size + _FIXED_COST * max(sizes[-1], CPU_CHUNK))

        least = max(must + bool(may) for must, may in zip(musts, mays, strict=True))
        size = max((size for size in sizes if size >= least), key=worth)
        return [
            pieces + prompt_pieces(slots, size - must)
            for pieces, slots, must in zip(generating, reading, musts, strict=True)
        ]

    def _choose(self, plan: Sequence[Sequence[Piece]]) -> Arrays:
        """The choices after each wanted position of the pieces that were just read, in order."""
        picks = [
            [
                Pick(first + position - piece.start, piece.slot.row.inputs_after(position))
                for first, piece in zip(first_places(pieces), pieces, strict=True)
                for position in _wanted(piece)
            ]
            for pieces in plan
        ]
        return self._model.choose(picks) if any(picks) else {}

    def _take(self, piece: Piece, choices: Arrays, lane: int, first_pick: int) -> None:
        """Gives a row the choices for its piece, up to the first that differs from its guess."""
        slot, start, ids = piece
        row = slot.row
        read = start + len(ids)
        for pick, position in enumerate(_wanted(piece), first_pick):
            row.take(position, choices, (lane, pick))
            following = ids[position + 1 - start : position + 2 - start]
            if row.is_done or row.ids[position + 1 : position + 2] != following:
                read = position + 1
                break
        if slot.guesses:
            self.counts.guessed += len(slot.guesses)
            self.counts.accepted += read - start - 1
        slot.guesses = []
        slot.drafted = min(slot.drafted, read)
        self._lanes[lane].note_read(slot, read)

    def _to_guess(self, guesser: Guesser, lane: Lane, pieces: Sequence[Piece]) -> list[Guess]:
        """The greedy rows of a lane that have just got a token, unless the lane is busy."""
        if len(lane.slots) > guesser.rows:
            return []
        guesses = []
        for first, (slot, start, _) in zip(first_places(pieces), pieces, strict=True):
            row = slot.row
            count = min(guesser.count, row.budget - len(row.output) - 1)
            goes_on = row.output and slot.unread == 1 and not row.is_done and count > 0
            if (
                goes_on
                and not row.sampling.temperature
                and lane.reserve(slot, len(row.ids) + count)
            ):
                guesses.append(Guess(slot, first + slot.read - 1 - start, count))
        return guesses

    def _advance(self) -> None:
        self._arrange()
        self._encode()
        plan = self._plan()
        self._model.read(plan)
        choices = self._choose(plan)
        for lane, pieces in enumerate(plan):
            first_pick = 0
            for piece in pieces:
                picks = len(_wanted(piece))
                self._take(piece, choices, lane, first_pick)
                first_pick += picks
                self.counts.read += len(piece.ids)
        if guesser := self._guesser:
            lanes = zip(self._lanes, plan, strict=True)
            guesses = [self._to_guess(guesser, lane, pieces) for lane, pieces in lanes]
            if any(guesses):
                guesser.guess(guesses)
