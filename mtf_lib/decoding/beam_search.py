"""Beam search, in one loop on the devices. Scores are float32, and ties go to the lower id."""

from dataclasses import dataclass
from typing import NamedTuple

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.layout import Placement
from mtf_lib.core.rows import gather_rows
from mtf_lib.core.step import Step, building
from mtf_lib.decoding.reader import Generative, Reader, prompt_inputs
from mtf_lib.decoding.rules import GenerationShape, TokenRules, whole_logits
from mtf_lib.system.checks import check_count, check_number
from mtf_lib.system.errors import UserError

MAX_BEAM_SIZE = 1024
LENGTH_PENALTY = 0.6
# The score of a place that holds no text. It is finite, so that sums and ratios stay numbers.
EMPTY = -1e30


@dataclass(frozen=True)
class BeamSearch:
    """A text of n tokens, its end included, scores `log_prob / ((5 + n) / 6) ** alpha`.

    Attributes:
        n_best: How many texts to give. Finished ones come before any that reached the limit.
    """

    beam_size: int = 4
    alpha: float = LENGTH_PENALTY
    n_best: int = 1

    def __post_init__(self) -> None:
        check_count("beam_size", self.beam_size, most=MAX_BEAM_SIZE)
        check_number("length_penalty", self.alpha, below=4)
        check_count("n_best", self.n_best)
        if self.n_best > self.beam_size:
            raise UserError(f"An n_best of {self.n_best} needs a beam_size of at least that.")

    def penalty(self, count: mtf.Tensor) -> mtf.Tensor:
        return mtf.pow((mtf.cast(count, tf.float32) + 5) / 6, self.alpha)


class _Texts(NamedTuple):
    """Some texts of each row. The second dimension of each tensor counts them."""

    score: mtf.Tensor
    count: mtf.Tensor
    tokens: mtf.Tensor

    def at(self, index: mtf.Tensor) -> "_Texts":
        return _Texts(*(gather_rows(x, x.shape[1], index) for x in self))

    def renamed(self, name: str) -> "_Texts":
        return _Texts(*(mtf.rename_dimension(x, x.shape[1].name, name) for x in self))

    def joined(self, others: "_Texts") -> "_Texts":
        pairs = zip(self.renamed("_all"), others.renamed("_all"), strict=True)
        return _Texts(*(mtf.concat(list(pair), "_all") for pair in pairs))

    def only(self, kept: mtf.Tensor) -> "_Texts":
        return self._replace(
            score=ops.select(mtf.logical_and(kept, _real(self.score)), self.score, EMPTY)
        )


def _real(score: mtf.Tensor) -> mtf.Tensor:
    return mtf.greater(score, EMPTY / 2)


def _best(score: mtf.Tensor, places: mtf.Dimension) -> mtf.Tensor:
    """The indices of the highest along the last dimension, the highest first."""
    return ops.on_slices(
        lambda part: tf.math.top_k(part, places.size).indices,
        [score],
        mtf.Shape([*score.shape.dims[:-1], places]),
        tf.int32,
        name="best",
    )


def _extended(
    live: _Texts, logits: mtf.Tensor, turn: mtf.Tensor, classes: int, rules: TokenRules
) -> tuple[_Texts, mtf.Tensor, mtf.Tensor]:
    """Enough of the best extensions to fill the beam whichever end; their parents; their tokens."""
    logits = whole_logits(logits)
    (batch, beam), vocab = live.score.shape, logits.shape[-1]

    def scores(part: tf.Tensor, before: tf.Tensor) -> tf.Tensor:
        part = tf.where(tf.range(vocab.size) < classes, part, EMPTY)
        total = before[..., None] + tf.nn.log_softmax(part)
        return tf.reshape(tf.where(rules.allowed(vocab.size), total, EMPTY), [part.shape[0], -1])

    pairs = mtf.Dimension("_pairs", beam.size * vocab.size)
    score = ops.on_slices(
        scores, [logits, live.score], mtf.Shape([batch, pairs]), tf.float32, name="extend"
    )
    index = _best(
        score, mtf.Dimension("_extensions", min(pairs.size, beam.size * (1 + len(rules.end_ids))))
    )
    parent, token = mtf.floordiv(index, vocab.size), mtf.mod(index, vocab.size)
    texts = live.at(parent)
    tokens = ops.write(texts.tokens, token, turn)
    return _Texts(gather_rows(score, pairs, index), texts.count + 1, tokens), parent, token


def beam_search_step(
    model: Generative,
    placement: Placement,
    shape: GenerationShape,
    search: BeamSearch,
    rules: TokenRules,
) -> Step:
    """Takes each row's `prompts`, `padding` and `budget`. Gives `tokens`, `count` and `score`.

    Each has `n_best` entries for a row. Those that hold no text have the score EMPTY.
    """
    with building(placement) as graph:
        prompts, padding = prompt_inputs(graph, shape)
        (batch,), beam = padding.shape, mtf.Dimension("_beam", search.beam_size)
        mesh, budget = graph.mesh, graph.input("budget", [batch])
        reader = Reader(model, prompts, padding, shape.new_tokens, rules.start_id)

        def advance(
            logits: mtf.Tensor, turn: mtf.Tensor, live: _Texts, finished: _Texts
        ) -> tuple[mtf.Tensor, mtf.Tensor, list[mtf.Tensor]]:
            texts, parent, token = _extended(live, logits, turn, model.class_count, rules)
            in_budget, ends = mtf.less(turn, budget), rules.ends(token)
            ended = texts.only(mtf.logical_and(ends, in_budget))
            ended = ended._replace(score=ended.score / search.penalty(turn + 1)).only(
                _real(ended.score)
            )
            finished = finished.joined(ended)
            finished = finished.at(_best(finished.score, beam))

            texts = texts.only(mtf.logical_not(ends))
            chosen = _best(texts.score, beam)
            pairs = zip(texts.at(chosen), live, strict=True)
            live = _Texts(*(ops.select(in_budget, *pair) for pair in pairs))
            parent, token = (gather_rows(x, x.shape[1], chosen) for x in (parent, token))

            # A log-probability only falls, so no live text can ever score more than this.
            leader = mtf.reduce_max(live.score, reduced_dim=beam)
            needed = mtf.slice(finished.score, search.n_best - 1, 1, beam.name)
            hopeful = mtf.greater(
                leader / search.penalty(budget), mtf.reduce_sum(needed, output_shape=[batch])
            )
            open_ = mtf.logical_and(
                mtf.logical_and(hopeful, _real(leader)), mtf.less(turn + 1, budget)
            )
            return mtf.reduce_any(open_), parent, [token, turn + 1, *live, *finished]

        def body(carried: list[mtf.Tensor]) -> tuple[mtf.Tensor, list[mtf.Tensor]]:
            (token, turn), live, finished = (
                carried[:2],
                _Texts(*carried[2:5]),
                _Texts(*carried[5:8]),
            )
            logits, state = reader.step(token, turn, carried[8:])
            go_on, parent, carried = advance(logits, turn, live, finished)
            return go_on, carried + reader.of_parents(parent, turn, state)

        def for_each_beam(x: mtf.Tensor) -> mtf.Tensor:
            return mtf.broadcast(x, [batch, beam, *x.shape - [batch, beam]])

        zero = mtf.constant(mesh, 0, dtype=tf.int32)
        blank = mtf.broadcast(zero, [batch, beam, mtf.Dimension("_new_tokens", shape.new_tokens)])
        none = _Texts(for_each_beam(mtf.constant(mesh, EMPTY)), for_each_beam(zero), blank)
        first = none._replace(
            score=ops.select(mtf.greater(ops.indices(mesh, beam), 0), none.score, 0)
        )
        go_on, _, carried = advance(for_each_beam(reader.first_logits), zero, first, none)
        carried = ops.loop(body, go_on, carried + [for_each_beam(x) for x in reader.first_state])

        live, finished = _Texts(*carried[2:5]), _Texts(*carried[5:8])
        live = live._replace(score=live.score / search.penalty(live.count)).only(_real(live.score))
        texts = finished.joined(live)
        # Both halves are sorted, so the first real ones are the finished and then the live.
        wanted = _best(
            mtf.cast(_real(texts.score), tf.float32), mtf.Dimension("_n_best", search.n_best)
        )
        return graph.finish("beam search", texts.at(wanted)._asdict())
