"""An example as a model sees it, with the tokens that count in the loss marked."""

import itertools
from collections.abc import Sequence
from typing import Any

from mtf_lib.data.examples.text import TextExamples
from mtf_lib.data.features import Example
from mtf_lib.data.vocabulary.kinds import Vocabulary

LOSS_OPENS = "\N{MATHEMATICAL LEFT WHITE SQUARE BRACKET}"
LOSS_CLOSES = "\N{MATHEMATICAL RIGHT WHITE SQUARE BRACKET}"
_ESCAPES = str.maketrans({"\n": "\\n", "\r": "\\r", "\t": "\\t", "\\": "\\\\", "\x1b": "\\x1b"})


def _special_name(token: int, vocabulary: Vocabulary) -> str | None:
    """The name to show for a token that decoding would leave out. None for an ordinary token."""
    name = vocabulary.special_names.get(token)
    if name:
        return name
    names = {
        vocabulary.start_id: "<start>",
        vocabulary.unknown_id: "<unk>",
        vocabulary.eos_id: "<end>",
    }
    return names.get(token)


def _shown(ids: Sequence[int], counted: Sequence[bool], vocabulary: Vocabulary) -> str:
    """The text of `ids` with their special tokens, for previewing a training example.

    `counted` says for each token whether it is in the loss, and those are put in brackets.
    """
    parts = []
    done = 0
    for counts, run in itertools.groupby(counted):
        stop = done + len(list(run))
        texts = []
        by_name = itertools.groupby(ids[done:stop], lambda x: _special_name(x, vocabulary))
        for name, group in by_name:
            tokens = list(group)
            texts.append(
                name * len(tokens) if name else vocabulary.continuation(ids[:done], tokens)
            )
            done += len(tokens)
        text = "".join(texts).translate(_ESCAPES)
        parts.append(f"{LOSS_OPENS}{text}{LOSS_CLOSES}" if counts else text)
    return "".join(parts)


def as_record(example: Example, examples: TextExamples, vocabulary: Vocabulary) -> dict[str, Any]:
    """An example for JSON: its `ids`, whether each is `in_loss`, and their `text`.

    `examples` is the model's example format. An encoder's input is added as `source`, and any
    labels to predict as `labels`.
    """
    ids, counted = examples.shown_tokens(example)
    record: dict[str, Any] = {}
    if "source" in example:
        source = example["source"].tolist()
        record |= {
            "source": _shown(source, [False] * len(source), vocabulary),
            "source_ids": source,
        }
    record |= {"text": _shown(ids, counted, vocabulary), "ids": ids, "in_loss": counted}
    labels = examples.shown_labels(example, vocabulary)
    if labels is not None:
        record["labels"] = labels
    return record


def as_text(record: dict[str, Any]) -> str:
    """A training example's preview in lines for a terminal: its text, labels and token counts."""
    counts = f"{len(record['ids'])} tokens, {sum(record['in_loss'])} in the loss"
    if "source" in record:
        lines = [f"encoder: {record['source']}", f"decoder: {record['text']}"]
        counts = f"{len(record['source_ids'])} tokens for the encoder; for the decoder {counts}"
    else:
        lines = [record["text"]]
    if "labels" in record:
        lines.append(f"labels: {record['labels']}")
    return "\n".join(f"  {line}" for line in [*lines, f"({counts})"])
