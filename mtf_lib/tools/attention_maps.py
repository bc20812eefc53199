"""The attention weights of every layer and head, for one input."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.step import building
from mtf_lib.data.examples.text import TextExamples
from mtf_lib.data.row_format import RowFormat
from mtf_lib.data.settings import MAX_SEQUENCE_LENGTH
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.interfaces.model import TokenModel
from mtf_lib.jobs.steps import batch_inputs
from mtf_lib.layers.attention.compressed import CompressedAttention
from mtf_lib.layers.attention.full import CrossAttention
from mtf_lib.layers.attention.recording import Recorded, recording
from mtf_lib.models.denoiser import Denoiser, MaskNoise
from mtf_lib.runners.base import Runner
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


def _row(
    examples: TextExamples, vocabulary: Vocabulary, prompt: str, target: str
) -> dict[str, np.ndarray]:
    """The arrays of a row that holds just this one example, uncut."""
    prompt_ids = vocabulary.encode(prompt)
    target_ids = vocabulary.encode(target)
    if examples.targets_are_text:
        endless = RowFormat(vocabulary, MAX_SEQUENCE_LENGTH)
        targets = np.array([*target_ids, vocabulary.eos_id])
        row = examples.encode(np.array(prompt_ids, np.int32), targets, endless)
    elif target_ids:
        raise UserError("This model reads no target, so leave --target out.")
    else:
        ids = np.array(examples.framed(prompt_ids, vocabulary))
        row = {"inputs": ids, "targets": ids}
    for name, prefix in ("inputs", ""), ("source", "source_"):
        if name in row:
            row[f"{prefix}segment"] = np.ones_like(row[name])
            row[f"{prefix}position"] = np.arange(len(row[name]))
    return row


def _piece(vocabulary: Vocabulary, token: int) -> str:
    """The text to show for one token."""
    if token in vocabulary.end_ids or token == vocabulary.start_id:
        return "<end>" if token in vocabulary.end_ids else "<start>"
    text = vocabulary.decode([token])
    return text if text and "\ufffd" not in text else f"<{token}>"


class AttentionReader:
    """Runs a model on one example, with the weights that the runner holds, for its attention."""

    def __init__(
        self, runner: Runner, model: TokenModel, vocabulary: Vocabulary, prompt: str, target: str
    ) -> None:
        if isinstance(model, Denoiser):
            model = replace(model, eval_noise=MaskNoise(0))
        self._runner = runner
        self._vocabulary = vocabulary
        self._row = _row(model.example_format, vocabulary, prompt, target)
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
            features = model.example_format.features(*lengths)
            model.predict_targets(batch_inputs(graph, features, placement.ways("batch")))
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
        """The texts of a recorded layer's queries, and of its keys."""
        source = pieces.get("source", pieces["inputs"])
        queries = source if record.name.startswith("encoder/") else pieces["inputs"]
        if isinstance(record.layer, CompressedAttention):
            size = record.layer.factor
            return queries, ["".join(queries[n : n + size]) for n in range(0, len(queries), size)]
        return queries, source if isinstance(record.layer, CrossAttention) else queries

    def __call__(self) -> list[AttentionMap]:
        """A map for each layer, in the order in which they run."""
        rows = self._runner.placement.ways("batch")
        batch = {name: np.tile(x, (rows, 1)).astype(np.int32) for name, x in self._row.items()}
        outputs = self._runner.run(self.step, batch)
        maps = []
        uses = collections.Counter[str]()
        pieces = {
            name: [_piece(self._vocabulary, token) for token in self._row[name].tolist()]
            for name in self._row.keys() & {"inputs", "source"}
        }
        for number, record in enumerate(self._records):
            uses[record.name] += 1
            use = uses[record.name]
            name = record.name if use == 1 else f"{record.name}, step {use}"
            queries, keys = self._axes(record, pieces)
            weights = outputs[str(number)].reshape(-1, len(queries), len(keys))
            maps.append(AttentionMap(name, queries, keys, weights))
        return maps
