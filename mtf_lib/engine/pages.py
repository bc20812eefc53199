"""Which of a lane's pages are in use, and which hold the start of a text that may come again."""

import hashlib
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np

from mtf_lib.core.paged_attention import PAGE, SPARE_PAGE


def pages_for(tokens: int) -> int:
    """How many pages that many tokens need."""
    return -(-tokens // PAGE)


def extend_keys(keys: list[bytes], ids: Sequence[int]) -> None:
    """Appends to `keys` until each full page of `ids` has one: a hash of the ids up to its end."""
    for start in range(len(keys) * PAGE, len(ids) - PAGE + 1, PAGE):
        page = np.array(ids[start : start + PAGE], np.int32).tobytes()
        keys.append(hashlib.sha256(b"".join([*keys[-1:], page])).digest())


class PagePool:
    """Hands out pages. One that nobody uses keeps its tokens until its room is needed."""

    def __init__(self, pages: int) -> None:
        # Those that nobody uses, in the order in which they will be taken.
        self._unused = OrderedDict.fromkeys(x for x in range(pages) if x != SPARE_PAGE)
        self._users: Counter[int] = Counter()
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._unused)

    def take(self, count: int) -> list[int]:
        """That many pages to write to. They must be `available`."""
        pages = [self._unused.popitem(last=False)[0] for _ in range(count)]
        for page in pages:
            self._users[page] = 1
            if page in self._key_of:
                del self._page_of[self._key_of.pop(page)]
        return pages

    def release(self, pages: Iterable[int]) -> None:
        """Gives pages back. A text's start is kept longest, since others may share it."""
        for page in reversed(list(pages)):
            self._users[page] -= 1
            if not self._users[page]:
                self._unused[page] = None
                self._unused.move_to_end(page, last=page in self._key_of)

    def offer(self, key: bytes, page: int) -> None:
        """Notes that `page` is full, and holds the end of the tokens that `key` stands for."""
        if key not in self._page_of:
            self._page_of[key] = page
            self._key_of[page] = key

    def has(self, key: bytes) -> bool:
        return key in self._page_of

    def share(self, key: bytes) -> int:
        """The page that was offered under `key`, now with one more user."""
        page = self._page_of[key]
        self._users[page] += 1
        self._unused.pop(page, None)
        return page
