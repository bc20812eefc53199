"""Turning texts that a model has just generated into a batch to train it on."""

from collections.abc import Sequence

import numpy as np

from mtf_lib.data.examples.text import TextExamples
from mtf_lib.data.features import HostBatch
from mtf_lib.data.records import Pair
from mtf_lib.data.row_format import RowFormat
from mtf_lib.data.rows import packed_batch
from mtf_lib.system.errors import UserError


def batch_of_pairs(
    prompts: Sequence[str],
    outputs: Sequence[str],
    examples: TextExamples,
    row_format: RowFormat,
    batch_size: int,
) -> HostBatch:
    """A batch with one pair in each row, and padding in any rows that are left. None is cut."""
    if not len(prompts) == len(outputs) <= batch_size:
        raise UserError(
            f"A batch takes an output for each of up to {batch_size} prompts, not "
            f"{len(outputs)} for {len(prompts)}."
        )
    vocabulary = row_format.vocabulary
    pairs = [
        Pair(*texts, f"Pair {n}") for n, texts in enumerate(zip(prompts, outputs, strict=True), 1)
    ]
    tokenized = examples.tokenize_pairs(pairs, vocabulary, row_format.rules, threads=1)
    rows = {}
    for row, (inputs, targets) in enumerate(zip(tokenized.inputs, tokenized.targets, strict=True)):
        targets = np.append(targets, vocabulary.eos_id)
        sizes = np.asarray(len(inputs)), np.asarray(len(targets))
        if examples.kept_sizes(*sizes, row_format) != sizes:
            raise UserError(
                f"Pair {row + 1} has {len(inputs)} and {len(targets)} tokens, too many for a row. "
                "Raise sequence_length, or generate fewer tokens."
            )
        rows[row] = [examples.encode(inputs, targets, row_format)]
    lengths = examples.row_lengths(row_format.length, row_format.target_length)
    return packed_batch(lengths, batch_size, rows)
