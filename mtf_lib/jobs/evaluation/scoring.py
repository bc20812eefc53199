"""The log-probability of each target of a file of pairs, or of examples in memory."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from mtf_lib.core.layout import Placement
from mtf_lib.core.step import Step
from mtf_lib.data.corpus import Corpus
from mtf_lib.data.features import Example
from mtf_lib.data.listed_rows import ListedRows
from mtf_lib.data.pair_rows import PairRows, pair_sizes
from mtf_lib.data.readers.sources import Source
from mtf_lib.data.row_format import RowFormat
from mtf_lib.data.settings import Data
from mtf_lib.data.tokenizing import cached_corpus
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.interfaces.model import TokenModel
from mtf_lib.jobs.passes import outputs_for
from mtf_lib.jobs.steps import power_of_two, scoring_step
from mtf_lib.runners.base import Runner
from mtf_lib.system.errors import UserError

if TYPE_CHECKING:
    from mtf_lib.jobs.loaded_run import LoadedRun

_SHORTEST_ROW = 64


def _row_lengths(model: TokenModel, corpus: Corpus, placement: Placement) -> tuple[int, int]:
    """The padded lengths of inputs and of targets at which to score the pairs of `corpus`.

    Each is rounded up from the longest pair's, to at most the model's `max_length`. If padding
    affects the model's results, inputs always get that full length.
    """
    lengths = []
    for sizes in model.example_format.space(*pair_sizes(corpus), corpus.vocabulary).values():
        needed = power_of_two(max(int(sizes.max()), _SHORTEST_ROW))
        lengths.append(min(placement.round_up("length", needed), model.max_length))
    return model.max_length if model.depends_on_padding else lengths[0], lengths[-1]


def _batch_size(data: Data, placement: Placement, length: int, rows: int) -> int:
    """How many of so many `rows` to score at once, with no more tokens than a batch of `data`."""
    fitting_rows = max(data.batch_tokens // length, 1)
    return placement.round_up("batch", min(data.batch_size, fitting_rows, power_of_two(rows)))


def _step_that_fits(model: TokenModel, placement: Placement, *shape: int) -> Step:
    """The step that scores pairs, for a `shape` of (batch size, input length, target length).

    If it cannot be built with `length` split over devices, that dimension is left unsplit.
    """
    if placement.ways("length") > 1:
        with suppress(UserError):
            return scoring_step(model, placement, *shape)
    return scoring_step(model, placement.without("length"), *shape)


class Scorer:
    """Scores the pairs of `source`, in steps of at most as many tokens as a batch of `data` has."""

    def __init__(
        self, runner: Runner, model: TokenModel, vocabulary: Vocabulary, source: Source, data: Data
    ) -> None:
        """Tokenizes and packs the pairs of `source`, and builds the step that scores them.

        The score is a target's log-probability given its input. `data` limits the batch's size.
        """
        self._runner = runner
        examples = model.example_format
        corpus = cached_corpus(source, vocabulary, examples)
        corpus.report(source.notes)
        if not corpus.pair_count:
            raise UserError(
                f"{source.name} holds no pairs. Give a table of two columns, or records with "
                "'inputs' and 'targets' or with two --fields."
            )
        examples.check_reads_pairs(source.name)
        placement = runner.placement
        lengths = _row_lengths(model, corpus, placement)
        row_format = RowFormat(vocabulary, *lengths, data.truncate)
        self._rows = PairRows(corpus, examples, row_format, source=source)
        rows = _batch_size(data, placement, max(lengths), len(self._rows))
        self.step = _step_that_fits(model, placement, rows, *lengths)
        placement.check_names(self.step.graph.dimension_names)
        runner.hosts.check_alike({"pairs": self._rows.fingerprint})

    def __iter__(self) -> Iterator[dict[str, float]]:
        """Each pair's `log_prob` and number of `tokens`, in order."""
        row_numbers = iter(range(len(self._rows)))
        batches = itertools.chain.from_iterable(outputs_for(self._runner, self.step, self._rows))
        for batch in batches:
            # The last batch has rows of padding, for which no number is left.
            for nats, tokens, row in zip(batch["nats"], batch["tokens"], row_numbers, strict=False):
                for pair in range(self._rows.pairs_in(row)):
                    yield {"log_prob": -float(nats[pair]), "tokens": int(tokens[pair])}


def example_scores(run: "LoadedRun", examples: Sequence[Example]) -> tuple[np.ndarray, np.ndarray]:
    """Each example's negative log-probability, and how many of its targets are not the likeliest.

    Examples of like length are scored together, so that a few long ones do not pad all the rest.
    """
    model = run.model.as_token_model("score texts")
    placement = run.runner.placement.without("length")
    by_lengths: dict[tuple[int, int], list[int]] = defaultdict(list)
    for number, example in enumerate(examples):
        sizes = len(example.get("source", example["targets"])), len(example["targets"])
        first, second = (min(_row_for(size), model.max_length) for size in sizes)
        by_lengths[model.max_length if model.depends_on_padding else first, second].append(number)
    results = {"nats": np.zeros(len(examples)), "mistakes": np.zeros(len(examples), int)}
    for lengths, numbers in by_lengths.items():
        row_lengths = model.example_format.row_lengths(*lengths)
        chosen = [examples[number] for number in numbers]
        rows = ListedRows(chosen, row_lengths, packed=model.example_format.packs)
        size = _batch_size(run.microbatch, placement, max(lengths), len(rows))
        build = functools.partial(
            scoring_step, model, placement, size, *lengths, counts_mistakes=True
        )
        step = run.built_once(("scoring", size, lengths), build)
        run.load(step.variables)
        run.runner.hosts.check_alike({"texts to score": rows.fingerprint})
        batches = list(itertools.chain.from_iterable(outputs_for(run.runner, step, rows)))
        for name, values in results.items():
            values[numbers] = rows.unpacked(batch[name] for batch in batches)
    return results["nats"], results["mistakes"]


def _row_for(size: int) -> int:
    """The length of row for that many tokens: 256, 1,024, 4,096 and so on, so that few compile."""
    length = 4 * _SHORTEST_ROW
    while length < size:
        length *= 4
    return length
