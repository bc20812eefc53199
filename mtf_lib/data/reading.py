"""How the files of a data set are read, and what the user is told about that."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.system.progress import log
from mtf_lib.system.text_files import TextFormat

# The version of the rules by which files become tokens. A change that gives other tokens for the
# same files raises it, and keeps the older rules for the runs that began with them. Version 1
# - ends a line at any carriage return,
# - knows no instructions, and no table of documents,
# - lets a quotation swallow the rows of a .tsv,
# - tokenizes a prompt apart from its completion, and a long document's blocks apart, and
# - doubles the start and the end that a text has itself.
RULES = 2
QUOTES = ("csv", "text")


class IdMeanings(NamedTuple):
    """What the numbers in a file of tokens stand for. With `classes`, a target is one of those."""

    vocabulary: Vocabulary
    classes: Sequence[str] = ()


@dataclass(frozen=True)
class Reading:
    """The settings of `Inputs` that say how to read a file.

    Attributes:
        fields: The names given by `--fields`.
        quotes: Whether quotes in a table enclose cells ("csv") or are "text". None is a guess.
        rules: The version of the rules to read by. See `RULES`.
        limit: Read only so many records of each pattern.
        ids: For files that hold token ids. Without it, those are refused.
    """

    fields: Sequence[str] = ()
    encoding: str | None = None
    sheet: str | None = None
    quotes: str | None = None
    rules: int = RULES
    limit: int | None = None
    ids: IdMeanings | None = None

    @property
    def text_format(self) -> TextFormat:
        """How text files are decoded and cut into lines."""
        return TextFormat(self.encoding, any_line_end=self.rules == 1)

    @property
    def identity(self) -> list[str]:
        """The reading settings that the user has set, as strings for the key of the token cache."""
        settings = {name: getattr(self, name) for name in ("encoding", "sheet", "quotes", "limit")}
        given = [f"{name}={value}" for name, value in settings.items() if value is not None]
        # The mark keeps out cached corpora that have the fields of `A+B` as empty.
        return [*self.fields, *given, *(["joined"] if "+" in "".join(self.fields) else [])]


class Notes:
    """Logs each message once, however often the data is read, and keeps it for later runs.

    `patterns` are the paths or globs of the data. They go with each log record, so that the console
    need not repeat a message when a command opens the same data again.
    """

    def __init__(self, patterns: Sequence[str] = ()) -> None:
        self._patterns = tuple(patterns)
        # The logging level of each message so far.
        self.levels: dict[str, int] = {}

    def add(self, level: int, message: str) -> None:
        """Logs a message and keeps it, unless it has been added before."""
        if message not in self.levels:
            self.levels[message] = level
            log.log(level, "%s", message, extra={"patterns": self._patterns})

    def info(self, message: str) -> None:
        self.add(logging.INFO, message)

    def warning(self, message: str) -> None:
        self.add(logging.WARNING, message)
