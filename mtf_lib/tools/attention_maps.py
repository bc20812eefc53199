"""The attention weights of every layer and head, and the experts' gates, for one input."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.layout import Placement
from mtf_lib.core.step import Step, building
from mtf_lib.data.examples.text import TextExamples
from mtf_lib.data.features import UNSCORED, Feature
from mtf_lib.data.reading import RULES
from mtf_lib.data.records import Pair
from mtf_lib.data.row_format import RowFormat
from mtf_lib.data.settings import MAX_SEQUENCE_LENGTH
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.interfaces.model import TokenModel
from mtf_lib.jobs.steps import batch_inputs
from mtf_lib.layers.attention.compressed import CompressedAttention
from mtf_lib.layers.attention.full import CrossAttention
from mtf_lib.layers.attention.recording import Recorded, recording
from mtf_lib.models.transformers.denoiser import Denoiser, MaskNoise
from mtf_lib.moe.layer import MixtureOfExperts
from mtf_lib.runners.base import Arrays
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

MAX_WEIGHTS = 2**26


@dataclass(frozen=True)
class AttentionMap:
    """One layer's attention `weights`, [heads, queries, keys], and the text of each token."""

    name: str
    queries: Sequence[str]
    keys: Sequence[str]
    weights: np.ndarray


@dataclass(frozen=True)
class ExpertMap:
    """One layer's `gates`, [tokens, experts], which are 0 for an expert that passes a token by."""

    name: str
    tokens: Sequence[str]
    gates: np.ndarray


class Maps(NamedTuple):
    """What a model's layers have done with one example, in their order."""

    attention: list[AttentionMap]
    experts: list[ExpertMap]


def row_of_ids(
    inputs: Sequence[int], source: Sequence[int], unscored: int
) -> dict[str, np.ndarray]:
    """The model's input arrays for the very tokens that it reads, and any that its encoder does.

    The first `unscored` have no target, by which a prefix language model knows its prefix.
    """
    targets = np.where(np.arange(len(inputs)) < unscored, UNSCORED, inputs)
    row = {"inputs": np.array(inputs), "targets": targets}
    return _with_places(row | ({"source": np.array(source)} if source else {}))


def _with_places(row: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """One example's arrays of ids, with the segment and the position of each."""
    for name, prefix in ("inputs", ""), ("source", "source_"):
        if name in row:
            row[f"{prefix}segment"] = np.ones_like(row[name])
            row[f"{prefix}position"] = np.arange(len(row[name]))
    return row


def _row(
    examples: TextExamples, vocabulary: Vocabulary, prompt: str, target: str
) -> dict[str, np.ndarray]:
    """The model's input arrays for one example, `prompt` and `target`, unpadded and uncut.

    `examples` is the model's example format, which decides how the two are laid out.
    """
    prompt_ids = vocabulary.encode(prompt)
    target_ids = vocabulary.encode(target)
    if examples.targets_are_text:
        if not examples.reads_prepared:  # It has a way of its own to tokenize.
            pair = examples.tokenize_pairs([Pair(prompt, target, "--target")], vocabulary, RULES, 1)
            prompt_ids, target_ids = pair.inputs[0].tolist(), pair.targets[0].tolist()
        endless = RowFormat(vocabulary, MAX_SEQUENCE_LENGTH)
        targets = np.array([*target_ids, vocabulary.eos_id])
        row = examples.encode(np.array(prompt_ids, np.int32), targets, endless)
    elif target_ids:
        raise UserError("This model reads no target, so leave --target out.")
    else:
        ids = np.array(examples.framed(prompt_ids, vocabulary))
        row = {"inputs": ids, "targets": ids}
    return _with_places(row)


def token_label(vocabulary: Vocabulary, token: int) -> str:
    """The text to show for one token."""
    if token in vocabulary.end_ids or token == vocabulary.start_id:
        return "<end>" if token in vocabulary.end_ids else "<start>"
    text = vocabulary.token_bytes(token).decode(errors="replace")
    return text if text and "\ufffd" not in text else f"<{token}>"


def _cut_target_to_fit(
    row: dict[str, np.ndarray], target_length: int, max_length: int
) -> dict[str, np.ndarray]:
    """One example's arrays, cut at the end to `max_length` tokens, with a warning.

    They stay as they are if they fit, or if all `target_length` tokens of the target would be lost.
    """
    excess = len(row["inputs"]) - max_length
    if not 0 < excess < target_length:
        return row
    log.warning("Left out the output's last %d token(s), which do not fit.", excess)
    return row | {
        name: row[name][:-excess] for name in ("inputs", "targets", "segment", "position")
    }


def row_of_texts(
    model: TokenModel, vocabulary: Vocabulary, prompt: str, target: str
) -> dict[str, np.ndarray]:
    """The model's input arrays for `prompt` and `target`. Refuses texts that are too long."""
    whole_row = _row(model.example_format, vocabulary, prompt, target)
    row = _cut_target_to_fit(whole_row, len(vocabulary.encode(target)), model.max_length)
    longest = max(row_lengths(row))
    if longest > model.max_length:
        raise UserError(f"The text has {longest} tokens, and the model reads {model.max_length}.")
    return row


def row_lengths(row: Mapping[str, np.ndarray]) -> tuple[int, int]:
    """The number of tokens of an example's source, and of its inputs. With one stack, the same."""
    return len(row.get("source", row["inputs"])), len(row["inputs"])


def _weights_of_one_row(records: Sequence[Recorded]) -> list[mtf.Tensor]:
    """Each recorded layer's attention weights in float32, for a batch of copies of one example.

    The `batch` dimension is removed. No attention at all, or too many weights, is an error.
    """
    # The rows are all the same, and only there so that the mesh divides them.
    maps = [mtf.to_float(record.weights) for record in records]
    maps = [mtf.reduce_max(x, reduced_dim=x.shape[0]) for x in maps]
    if not maps:
        raise UserError("This model has no attention.")
    count = sum(x.shape.size for x in maps)
    if count > MAX_WEIGHTS:
        raise UserError(
            f"That is {count:,} attention weights, and the limit is {MAX_WEIGHTS:,}. Give "
            "a shorter text."
        )
    return maps


def _attention_step(
    model: TokenModel, features: Sequence[Feature], placement: Placement
) -> tuple[Step, list[Recorded]]:
    """A step that gives each layer's attention weights by its number, and the layers' records."""
    with building(placement, model.weight_settings) as graph, recording() as records:
        model.predict_targets(batch_inputs(graph, features, placement.ways("batch")))
        maps = _weights_of_one_row(records)
        step = graph.finish("attention", {str(number): x for number, x in enumerate(maps)})
    return step, records


class MapReader:
    """Has a `step` that gives the maps of an example, whose `row_lengths` are at most `lengths`."""

    def __init__(
        self,
        placement: Placement,
        model: TokenModel,
        vocabulary: Vocabulary,
        lengths: tuple[int, int],
    ) -> None:
        if isinstance(model, Denoiser):  # It must see the text as given, with no token hidden.
            model = replace(model, eval_noise=MaskNoise(0))
        self._vocabulary = vocabulary
        features = model.example_format.features(*lengths)
        self.step, self._records = _attention_step(model, features, placement.without("length"))

    def batch(self, row: Mapping[str, np.ndarray]) -> Arrays:
        """The step's inputs: copies of an example's arrays, padded at the end."""
        batch = {}
        for name, x in self.step.inputs.items():
            batch[name] = np.zeros(x.shape.to_integer_list, np.int32)
            batch[name][:, : len(row[name])] = row[name]
        return batch

    def _axes(self, record: Recorded, pieces: Mapping[str, list[str]]) -> tuple[list[str], ...]:
        """The token texts that label the queries and the keys of one layer's attention map.

        `pieces` has each token's text, under 'inputs' and, for an encoder-decoder, 'source'.
        """
        source = pieces.get("source", pieces["inputs"])
        queries = (
            source if record.name.startswith(("encoder/", "input_encoder/")) else pieces["inputs"]
        )
        if isinstance(record.layer, CompressedAttention):
            size = record.layer.factor
            return queries, ["".join(queries[n : n + size]) for n in range(0, len(queries), size)]
        return queries, source if isinstance(record.layer, CrossAttention) else queries

    def maps(self, row: Mapping[str, np.ndarray], outputs: Arrays) -> Maps:
        """The maps in the step's `outputs` for the example `row`."""
        maps = Maps([], [])
        uses = collections.Counter[str]()
        pieces = {
            name: [token_label(self._vocabulary, token) for token in row[name].tolist()]
            for name in row.keys() & {"inputs", "source"}
        }
        for number, record in enumerate(self._records):
            uses[record.name] += 1
            use = uses[record.name]
            name = record.name if use == 1 else f"{record.name}, step {use}"
            queries, keys = self._axes(record, pieces)
            padded = outputs[str(number)]
            if isinstance(record.layer, MixtureOfExperts):
                maps.experts.append(ExpertMap(name, queries, padded[: len(queries)]))
                continue
            weights = padded.reshape(-1, *padded.shape[-2:])[:, : len(queries), : len(keys)]
            maps.attention.append(AttentionMap(name, queries, keys, weights))
        return maps
