"""A run goes on with the fields and the ids that it began with, even if the rules have changed."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from mtf_lib.checkpoint.progress import Progress
from mtf_lib.checkpoint.reading import checkpoints
from mtf_lib.data.reading import RULES
from mtf_lib.data.rows import Rows
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log
from mtf_lib.system.stored import DamagedError

# From a version of the rules, to the rows to train on and those to evaluate on.
ReadRows = Callable[[int], tuple[Rows | None, Rows | None]]


@contextmanager
def _quietly() -> Iterator[None]:
    """Hides all but errors from the log."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def latest_progress(model_dir: str) -> Progress | None:
    """The record of step and data position in the run's last checkpoint with a readable one."""
    for checkpoint in reversed(checkpoints(model_dir)):
        with suppress(DamagedError):
            return checkpoint.progress
    return None


def _tokens_of(fingerprint: str) -> list[str]:
    """The digests in a data fingerprint, which identify the tokenized corpus.

    The length, the seed and the held-out share are left out, so that only tokens are compared.
    """
    return re.findall("[0-9a-f]{32}", fingerprint)


def _as_recorded(read: ReadRows, rules: int, progress: Progress) -> set[str]:
    """Which of 'training' and 'evaluation' get the same tokens as `progress` has recorded.

    `read(rules)` gives both sets of rows, parsed and tokenized by version `rules` of the data
    readers. The result is empty if reading fails, or if the training data differs.
    """
    try:
        with _quietly():
            training, evaluation = read(rules)
    except UserError:
        return set()
    alike = set()
    if training and _tokens_of(progress.data) == _tokens_of(training.fingerprint):
        alike.add("training")
    elif training:  # New data to train on is a new beginning.
        return set()
    if evaluation and _tokens_of(progress.eval_data) == _tokens_of(evaluation.fingerprint):
        alike.add("evaluation")
    return alike


def rules_for(model_dir: str, read: ReadRows) -> int:
    """The version of the rules for parsing and tokenizing data that a run should use.

    It is the current one, unless only the run's older version reproduces the tokens that it has
    had. `read(version)` gives the training rows and the evaluation rows under a version.
    """
    progress = latest_progress(model_dir)
    if progress is None or progress.reading_rules == RULES or not progress.rows:
        return RULES
    log.info("Checking how this run, which an earlier release began, has read its data")
    then = _as_recorded(read, progress.reading_rules, progress)
    if not then or then <= _as_recorded(read, RULES, progress):
        return RULES
    log.warning(
        "An earlier release began this run, and read its data in a way that is now known to be "
        "wrong: it may have dropped an instruction, taken a header for data, joined or cut lines, "
        "or given other ids than the tokenizer's. The run goes on with the same fields and ids. "
        "`mtf inspect --data` shows the corrected examples. To train on those, start a new "
        "--model_dir with --init_from %s.",
        model_dir,
    )
    return progress.reading_rules
