"""An output's text while its tokens are still coming."""

import itertools
from collections import deque

from mtf_lib.jobs.sampling.requests import Request

# New tokens are decoded after this many earlier runs of them, which decide their spaces.
_RUNS_OF_CONTEXT = 4
# After so many, a text is settled at its next whole character, and after twice as many anyhow.
_MOST_OPEN_TOKENS = 64


class GrowingText:
    """Turns a request's tokens into text one by one, and watches for its stop strings."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._stops = request.generation.stop
        self._longest_stop = max(map(len, self._stops), default=0)
        runs = None if request.output_is_whole else _RUNS_OF_CONTEXT
        self._context: deque[list[int]] = deque(maxlen=runs)
        # The latest tokens, whose text more tokens may still change.
        self._open: list[int] = []
        # Settled text that `take` has not given out.
        self._held = ""
        self._given = 0
        self._is_stopped = False

    @property
    def length(self) -> int:
        """The number of characters that are settled."""
        return self._given + len(self._held)

    def add(self, token: int) -> bool:
        """Appends a token, and says whether the text has reached a stop string."""
        if token in self._request.end_ids:
            return False
        self._open.append(token)
        new = self._request.text_after(list(itertools.chain(*self._context)), self._open)
        end = self._held[max(len(self._held) - self._longest_stop, 0) :] + new
        self._is_stopped = any(stop in end for stop in self._stops)
        is_settled = new and not self._request.vocabulary.may_change(new, token)
        most_open = _MOST_OPEN_TOKENS * (2 if new.endswith("\ufffd") else 1)
        if is_settled or len(self._open) >= most_open:
            self._held += new
            self._context.append(self._open)
            self._open = []
        return self._is_stopped

    def _start_of_a_stop(self) -> int:
        """Where the held text begins to look like a stop string, or else its length."""
        for start in range(max(len(self._held) - self._longest_stop, 0), len(self._held)):
            end = self._held[start:]
            if any(stop.startswith(end) for stop in self._stops):
                return start
        return len(self._held)

    def take(self) -> str:
        """The text since the last call that is sure to be in the output."""
        cut = 0 if self._is_stopped else self._start_of_a_stop()
        text, self._held = self._held[:cut], self._held[cut:]
        self._given += cut
        return text

    def rest(self) -> str:
        """Once the request is done, the part of its output that `take` has not given out."""
        return self._request.candidates()[0].text[self._given :]
