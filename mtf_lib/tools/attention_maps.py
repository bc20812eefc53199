"""The attention weights of every layer and head, for one input."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.step import building
from mtf_lib.data.arrangement import prompt_ids
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.layers.attention.compressed import CompressedAttention
from mtf_lib.layers.attention.full import CrossAttention
from mtf_lib.layers.attention.recording import Recorded, recording
from mtf_lib.models.any_model import batch_inputs
from mtf_lib.models.denoiser import Denoiser, MaskNoise
from mtf_lib.models.form import UNSCORED, Kind
from mtf_lib.models.transformer import Transformer
from mtf_lib.runners.base import Runner
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

MAX_WEIGHTS = 2**26


@dataclass(frozen=True)
class AttentionMap:
    """`weights` are [heads, queries, keys]."""

    name: str
    queries: Sequence[str]
    keys: Sequence[str]
    weights: np.ndarray


def _row(kind: Kind, vocabulary: Vocabulary, prompt: str, target: str) -> dict[str, np.ndarray]:
    given, wanted = (
        prompt_ids(kind, vocabulary, vocabulary.encode(prompt)),
        vocabulary.encode(target),
    )
    if wanted and kind in (Kind.LABELLED, Kind.DENOISED):
        raise UserError("This model reads no target, so leave --target out.")
    inputs = np.array([vocabulary.start_id, *wanted] if kind is Kind.SEPARATE else given + wanted)
    row = {"inputs": inputs, "targets": inputs.copy()}
    if kind is Kind.PREFIXED:
        row["targets"][: len(given) - 1] = UNSCORED
    if kind is Kind.SEPARATE:
        row["source"] = np.array(given)
    for name, prefix in ("inputs", ""), ("source", "source_"):
        if name in row:
            row[f"{prefix}segment"] = np.ones_like(row[name])
            row[f"{prefix}position"] = np.arange(len(row[name]))
    return row


def _piece(vocabulary: Vocabulary, token: int) -> str:
    if token in vocabulary.end_ids or token == vocabulary.start_id:
        return "<end>" if token in vocabulary.end_ids else "<start>"
    text = vocabulary.decode([token])
    return text if text and "\ufffd" not in text else f"<{token}>"


class AttentionReader:
    """Restore `step.variables`, and then call it."""

    def __init__(
        self, runner: Runner, model: Transformer, vocabulary: Vocabulary, prompt: str, target: str
    ) -> None:
        if isinstance(model, Denoiser):
            model = replace(model, eval_noise=MaskNoise(0))
        self._runner, self._vocabulary = runner, vocabulary
        self._row = _row(model.form.kind, vocabulary, prompt, target)
        spare = len(self._row["inputs"]) - model.max_length
        if 0 < spare < len(vocabulary.encode(target)):
            log.warning("Left out the output's last %d token(s), which do not fit.", spare)
            for name in "inputs", "targets", "segment", "position":
                self._row[name] = self._row[name][:-spare]
        lengths = len(self._row.get("source", self._row["inputs"])), len(self._row["inputs"])
        if max(lengths) > model.max_length:
            raise UserError(
                f"The text has {max(lengths)} tokens, and the model reads {model.max_length}."
            )
        placement = runner.placement.without("length")
        with building(placement) as graph, recording() as self._records:
            model.loss(batch_inputs(graph, model.form, placement.ways("batch"), *lengths))
            # The rows are all the same, and only there so that the mesh divides them.
            maps = [mtf.to_float(x.weights) for x in self._records]
            maps = [mtf.reduce_max(x, reduced_dim=x.shape[0]) for x in maps]
            if not maps:
                raise UserError("This model has no attention.")
            if (count := sum(x.shape.size for x in maps)) > MAX_WEIGHTS:
                raise UserError(
                    f"That is {count:,} attention weights, and the limit is {MAX_WEIGHTS:,}. Give "
                    "a shorter text."
                )
            self.step = graph.finish("attention", {str(n): x for n, x in enumerate(maps)})

    def _axes(self, record: Recorded, pieces: Mapping[str, list[str]]) -> tuple[list[str], ...]:
        source = pieces.get("source", pieces["inputs"])
        queries = source if record.name.startswith("encoder/") else pieces["inputs"]
        if isinstance(record.layer, CompressedAttention):
            size = record.layer.factor
            return queries, ["".join(queries[n : n + size]) for n in range(0, len(queries), size)]
        return queries, source if isinstance(record.layer, CrossAttention) else queries

    def __call__(self) -> list[AttentionMap]:
        rows = self._runner.placement.ways("batch")
        batch = {name: np.tile(x, (rows, 1)).astype(np.int32) for name, x in self._row.items()}
        outputs, maps, uses = self._runner.run(self.step, batch), [], collections.Counter[str]()
        pieces = {
            name: [_piece(self._vocabulary, token) for token in self._row[name].tolist()]
            for name in self._row.keys() & {"inputs", "source"}
        }
        for number, record in enumerate(self._records):
            uses[record.name] += 1
            name = record.name + f", step {uses[record.name]}" * (uses[record.name] > 1)
            queries, keys = self._axes(record, pieces)
            weights = outputs[str(number)].reshape(-1, len(queries), len(keys))
            maps.append(AttentionMap(name, queries, keys, weights))
        return maps
