"""The rows that share some devices: who has a slot and pages, and what the next step reads."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mtf_lib.core.paged_attention import PAGE
from mtf_lib.engine.pages import PagePool, extend_keys, pages_for
from mtf_lib.engine.rows import Row


@dataclass(eq=False)
class Slot:
    """A running row, and its part of the cache.

    Attributes:
        keys: For each full page of its ids, the key by which other rows find it.
        read: How many of its ids are in the cache.
        offered: How many of its pages the pool knows by their keys.
        guesses: The tokens that may follow its newest one.
        drafted: How many of its ids a draft model has read.
        is_encoded: Its source is in `source_pages`.
    """

    row: Row
    pages: list[int] = field(default_factory=list)
    source_pages: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)
    read: int = 0
    offered: int = 0
    guesses: list[int] = field(default_factory=list)
    drafted: int = 0
    is_encoded: bool = False

    @property
    def unread(self) -> int:
        return len(self.row.ids) - self.read

    def update_keys(self) -> None:
        """Finds the keys of its new pages. With a source, equal ids need not mean equal pages."""
        if not self.row.source:
            extend_keys(self.keys, self.row.ids)

    @property
    def next_key(self) -> bytes | None:
        """The key of its next page, if another row's copy of that would spare it the reading."""
        page, within = divmod(self.read, PAGE)
        needs_no_logits = self.read + PAGE <= self.row.first_wanted
        return self.keys[page] if self.keys and not within and needs_no_logits else None


class Piece(NamedTuple):
    """Consecutive `ids` of one row that a step reads, from the position `start` on."""

    slot: Slot
    start: int
    ids: Sequence[int]


class Lane:
    """Gives slots and pages to rows. If pages run out, the youngest row gives up its own."""

    def __init__(self, slots: int, pages: int) -> None:
        self._most_slots = slots
        self._pages = pages
        self.pool = PagePool(pages)
        # The oldest comes first.
        self.slots: dict[Row, Slot] = {}

    def forget(self) -> None:
        """Empties the cache. No row may be running."""
        self.pool = PagePool(self._pages)

    def share_prefix(self, slot: Slot) -> int:
        """Moves a row past the pages that the cache has already. Returns how many tokens."""
        start = slot.read
        while (key := slot.next_key) and self.pool.has(key):
            place = slice(slot.read // PAGE, slot.read // PAGE + 1)
            shared = self.pool.share(key)
            self.pool.release(slot.pages[place])
            slot.pages[place] = [shared]
            slot.read += PAGE
        return slot.read - start

    def reserve(self, slot: Slot, tokens: int) -> bool:
        """Gives a row the pages for that many tokens, if there are enough."""
        missing = max(pages_for(tokens) - len(slot.pages), 0)
        if missing > self.pool.available:
            return False
        slot.pages += self.pool.take(missing)
        return True

    def admit(self, row: Row) -> Slot | None:
        """Gives a row a slot, and pages for all its ids, if there is room."""
        if len(self.slots) == self._most_slots:
            return None
        slot = self.slots[row] = Slot(row)
        slot.update_keys()
        self.share_prefix(slot)
        source_pages = pages_for(len(row.source))
        # With a spare page for each other row, it is not turned out again at once.
        needed = pages_for(len(row.ids)) - len(slot.pages) + source_pages + len(self.slots) - 1
        if needed > self.pool.available:
            self.release(row)
            return None
        slot.source_pages = self.pool.take(source_pages)
        self.reserve(slot, len(row.ids))
        return slot

    def release(self, row: Row) -> None:
        """Frees a row's slot and pages."""
        slot = self.slots.pop(row)
        self.pool.release(slot.pages + slot.source_pages)

    def make_room(self) -> list[Row]:
        """Gives each row the pages for its newest token. Returns any that lose their slot."""
        turned_out = []
        for row, slot in list(self.slots.items()):
            while row in self.slots and not self.reserve(slot, len(row.ids)):
                turned_out.append(next(reversed(self.slots)))
                self.release(turned_out[-1])
        return turned_out

    def note_read(self, slot: Slot, count: int) -> None:
        """Notes that the first `count` ids of a row are in the cache, for others to share."""
        slot.read = count
        slot.update_keys()
        for page in range(slot.offered, min(count // PAGE, len(slot.keys))):
            self.pool.offer(slot.keys[page], slot.pages[page])
        slot.offered = count // PAGE

    def generating(self) -> list[Piece]:
        """For each row that has only its newest token to read: that token, and its guesses."""
        ready = [x for x in self.slots.values() if x.unread == 1 and x.is_encoded]
        return [Piece(x, x.read, [x.row.ids[-1], *x.guesses]) for x in ready]

    def reading(self) -> list[Slot]:
        """The rows that have more to read, unless an older one is about to read the same."""
        slots = []
        coming: set[bytes] = set()
        for slot in self.slots.values():
            if slot.unread > 1 and slot.is_encoded and slot.next_key not in coming:
                slots.append(slot)
                coming.update(slot.keys[slot.read // PAGE :])
        return slots


def prompt_pieces(slots: Sequence[Slot], room: int) -> list[Piece]:
    """Shares `room` tokens among rows that are reading their prompts, the oldest of them first.

    That one gets at least half, so it is never starved. The rest goes to the shortest, so that they
    need not wait for a long one.
    """
    if not slots:
        return []
    counts = dict.fromkeys(slots, 0)
    counts[slots[0]] = min(slots[0].unread, -(-room // 2))
    room -= counts[slots[0]]
    for slot in sorted(slots, key=lambda x: x.unread - counts[x]):
        more = min(slot.unread - counts[slot], room)
        counts[slot] += more
        room -= more
    return [Piece(x, x.read, x.row.ids[x.read : x.read + n]) for x, n in counts.items() if n]
