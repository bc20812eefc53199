"""An example as a model sees it, with the tokens that count in the loss marked."""

import itertools
from collections.abc import Sequence
from typing import Any

from mtf_lib.data.arrangement import Example
from mtf_lib.data.labels import Labels
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.models.form import UNSCORED, Form, Kind

LOSS_OPENS, LOSS_CLOSES = (
    "\N{MATHEMATICAL LEFT WHITE SQUARE BRACKET}",
    "\N{MATHEMATICAL RIGHT WHITE SQUARE BRACKET}",
)
_ESCAPES = str.maketrans({"\n": "\\n", "\r": "\\r", "\t": "\\t", "\\": "\\\\", "\x1b": "\\x1b"})


def _sequence(example: Example, form: Form) -> tuple[list[int], list[bool]]:
    """The tokens that the decoder or the only stack goes through, and which of them count."""
    inputs, targets = example["inputs"].tolist(), example["targets"].tolist()
    counted = [target != UNSCORED for target in targets]
    if form.kind is Kind.LABELLED:
        return inputs, counted
    if form.kind is Kind.DENOISED:
        return targets, counted
    return [*inputs, targets[-1]], [False, *counted]


def _special_name(token: int, vocabulary: Vocabulary) -> str | None:
    """For a token that decoding would not show."""
    if name := vocabulary.special_names.get(token):
        return name
    names = {
        vocabulary.start_id: "<start>",
        vocabulary.unknown_id: "<unk>",
        vocabulary.eos_id: "<end>",
    }
    return names.get(token)


def _shown(ids: Sequence[int], counted: Sequence[bool], vocabulary: Vocabulary) -> str:
    """The text of `ids`, with their special tokens, and brackets around those that count."""
    parts, done = [], 0
    for counts, run in itertools.groupby(counted):
        stop, texts = done + len(list(run)), []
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


def _labels(example: Example, form: Form, vocabulary: Vocabulary) -> str:
    classes = [target for target in example["targets"].tolist() if target != UNSCORED]
    return Labels(form, vocabulary).text(classes)


def as_record(example: Example, form: Form, vocabulary: Vocabulary) -> dict[str, Any]:
    """`ids`, whether each is `in_loss`, and their `text`; and what an encoder reads or gives."""
    ids, counted = _sequence(example, form)
    record: dict[str, Any] = {}
    if "source" in example:
        source = example["source"].tolist()
        record |= {
            "source": _shown(source, [False] * len(source), vocabulary),
            "source_ids": source,
        }
    record |= {"text": _shown(ids, counted, vocabulary), "ids": ids, "in_loss": counted}
    if form.kind is Kind.LABELLED:
        record["labels"] = _labels(example, form, vocabulary)
    return record


def as_text(example: Example, form: Form, vocabulary: Vocabulary) -> str:
    record = as_record(example, form, vocabulary)
    counts = f"{len(record['ids'])} tokens, {sum(record['in_loss'])} in the loss"
    if "source" in record:
        lines = [f"encoder: {record['source']}", f"decoder: {record['text']}"]
        counts = f"{len(record['source_ids'])} tokens for the encoder; for the decoder {counts}"
    else:
        lines = [record["text"]]
    if "labels" in record:
        lines.append(f"labels: {record['labels']}")
    return "\n".join(f"  {line}" for line in [*lines, f"({counts})"])
