"""Turning texts that a model has just generated into a batch to train it on."""

from collections.abc import Sequence

import numpy as np

from mtf_lib.data.examples.text import TextExamples
from mtf_lib.data.features import HostBatch
from mtf_lib.data.records import Pair
from mtf_lib.data.row_format import RowFormat
from mtf_lib.data.rows import packed_batch
from mtf_lib.system.errors import UserError


class SampledText(str):
    """A text with the `token_ids` that were drawn for it. Tokenizing it may give other ones."""

    token_ids: list[int]


class SampledIds(list[int]):
    """A row of ids, with the `token_ids` that were drawn, which include any end of sequence."""

    token_ids: list[int]


def plain(output: SampledText | SampledIds) -> str | list[int]:
    """A sampled output as an ordinary string or list."""
    return str(output) if isinstance(output, str) else list(output)


def _pair_ids(
    prompt: str, output: str, drawn: list[int] | None, examples: TextExamples, row: RowFormat
) -> tuple[np.ndarray, np.ndarray]:
    """The token ids of a prompt and of its output, for training on that pair.

    `drawn` holds the ids that the model generated, if known, which tokenizing `output` might not
    give again. `examples` is the model's example format, and `row` has the vocabulary.
    """
    vocabulary = row.vocabulary
    if drawn and examples.targets_are_text:
        return np.array(examples.encode_prompt(prompt, vocabulary), np.int32), np.array(drawn)
    pair = Pair(prompt, output, "A pair of make_batch")
    tokenized = examples.tokenize_pairs([pair], vocabulary, row.rules, threads=1)
    return tokenized.inputs[0], np.append(tokenized.targets[0], vocabulary.eos_id)


def batch_of_pairs(
    prompts: Sequence[str],
    outputs: Sequence[str],
    drawn_ids: Sequence[list[int] | None],
    examples: TextExamples,
    row_format: RowFormat,
    batch_size: int,
) -> HostBatch:
    """A training batch with one (prompt, output) pair in each row, and padding in any other rows.

    `drawn_ids` has each output's ids as the model generated them, or None to tokenize its text.
    `examples` is the model's example format. A pair too long for `row_format` is an error.
    """
    if not len(prompts) == len(outputs) <= batch_size:
        raise UserError(
            f"A batch takes an output for each of up to {batch_size} prompts, not "
            f"{len(outputs)} for {len(prompts)}."
        )
    rows = {}
    for row, pair in enumerate(zip(prompts, outputs, drawn_ids, strict=True)):
        inputs, targets = _pair_ids(*pair, examples, row_format)
        sizes = np.asarray(len(inputs)), np.asarray(len(targets))
        if examples.kept_sizes(*sizes, row_format) != sizes:
            raise UserError(
                f"Pair {row + 1} has {len(inputs)} and {len(targets)} tokens, too many for a row. "
                "Raise sequence_length, or generate fewer tokens."
            )
        rows[row] = [examples.encode(inputs, targets, row_format)]
    lengths = examples.row_lengths(row_format.length, row_format.target_length)
    return packed_batch(lengths, batch_size, rows)
