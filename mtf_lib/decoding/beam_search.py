"""Beam search, in one loop on the devices. Scores are float32, and ties go to the lower id."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.layout import Placement
from mtf_lib.core.rows import gather_rows
from mtf_lib.core.step import Step, building
from mtf_lib.core.weight_settings import WeightSettings
from mtf_lib.decoding.rules import GenerationShape, TokenRules, prompt_inputs, whole_logits
from mtf_lib.interfaces.decoder import Decoder
from mtf_lib.layers.context import State
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Count, KnownAs, Number, Settings, Whole

MAX_BEAM_SIZE = 1024
LENGTH_PENALTY = 0.6
# The score of a place that holds no text. It is finite, so that sums and ratios stay numbers.
EMPTY = -1e30


@dataclass(frozen=True)
class BeamSearch(Settings):
    """Beam search, in which a text of n tokens scores `log_prob / ((5 + n) / 6) ** alpha`.

    Attributes:
        n_best: How many texts to give. Finished ones come before any that reached the limit.
    """

    beam_size: Annotated[int, Whole(most=MAX_BEAM_SIZE), KnownAs("beam_size")] = 4
    alpha: Annotated[float, Number(below=4), KnownAs("length_penalty")] = LENGTH_PENALTY
    n_best: Annotated[Count, KnownAs("n_best")] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n_best > self.beam_size:
            raise UserError(f"An n_best of {self.n_best} needs a beam_size of at least that.")

    def penalty_of(self, length: Any, power: Callable[[Any, float], Any] = pow) -> Any:
        """What the log-probability of a text of `length` tokens, with its end, is divided by."""
        return power((length + 5) / 6, self.alpha)

    def penalty(self, length: mtf.Tensor) -> mtf.Tensor:
        """`penalty_of` a tensor of lengths."""
        return self.penalty_of(mtf.to_float(length), mtf.pow)


def _holds_text(score: mtf.Tensor) -> mtf.Tensor:
    """Whether each slot of a beam holds a hypothesis, judged by its `score`.

    An unused slot has the very low score EMPTY, or one computed from that.
    """
    return mtf.greater(score, EMPTY / 2)


def _top_indices(score: mtf.Tensor, places: mtf.Dimension) -> mtf.Tensor:
    """The indices of the `places.size` highest scores along the last dimension, highest first."""
    return ops.on_slices(
        lambda part: tf.math.top_k(part, places.size).indices,
        [score],
        mtf.Shape([*score.shape.dims[:-1], places]),
        tf.int32,
        name="best",
    )


class _Hypotheses(NamedTuple):
    """Some texts for each row. Each tensor has `batch` first, and then one that counts them."""

    score: mtf.Tensor
    length: mtf.Tensor
    tokens: mtf.Tensor

    def at(self, index: mtf.Tensor) -> "_Hypotheses":
        """The texts that `index`, [batch, some], picks from each row."""
        return _Hypotheses(*(gather_rows(x, x.shape[1], index) for x in self))

    def followed_by(self, others: "_Hypotheses") -> "_Hypotheses":
        """These hypotheses and `others`, concatenated for each row of the batch."""
        joined = []
        for pair in zip(self, others, strict=True):
            alike = [mtf.rename_dimension(x, x.shape[1].name, "_all") for x in pair]
            joined.append(mtf.concat(alike, "_all"))
        return _Hypotheses(*joined)

    def only(self, kept: mtf.Tensor) -> "_Hypotheses":
        """The same hypotheses, with those not `kept` marked as unused by the low score EMPTY."""
        is_text = mtf.logical_and(kept, _holds_text(self.score))
        return self._replace(score=ops.select(is_text, self.score, EMPTY))

    def divided_by(self, penalty: mtf.Tensor) -> "_Hypotheses":
        """The same texts, with their scores divided by a length penalty."""
        return self._replace(score=self.score / penalty).only(_holds_text(self.score))


class _Beams(NamedTuple):
    """The search so far: each live text's `newest` token, after that many `steps`."""

    newest: mtf.Tensor
    steps: mtf.Tensor
    live: _Hypotheses
    finished: _Hypotheses

    def flat(self, state: State) -> list[mtf.Tensor]:
        """Its tensors and then the decoder's `state`, as a loop carries them."""
        return [self.newest, self.steps, *self.live, *self.finished, *state]

    @classmethod
    def unflatten(cls, carried: Sequence[mtf.Tensor]) -> tuple["_Beams", State]:
        """The search and the decoder's state, from what `flat` has given."""
        newest, steps, *rest = carried
        return cls(newest, steps, _Hypotheses(*rest[:3]), _Hypotheses(*rest[3:6])), tuple(rest[6:])


class _Extensions(NamedTuple):
    """Live texts with one more token: the `texts`, the beam that each came from, and the token."""

    texts: _Hypotheses
    parent: mtf.Tensor
    token: mtf.Tensor


def _best_extensions(
    beams: _Beams, logits: mtf.Tensor, classes: int, rules: TokenRules
) -> _Extensions:
    """The likeliest one-token extensions of each row's unfinished beams.

    There are enough to refill the beam even if every end token is among them. `classes` is how many
    logits are real ids and not padding, and `rules` says which ids are allowed and which end a
    text.
    """
    logits = whole_logits(logits)
    batch, beam = beams.live.score.shape
    vocab = logits.shape[-1]

    def scores(part: tf.Tensor, before: tf.Tensor) -> tf.Tensor:
        """Each beam's log-probability with each token added, as [batch, beams * vocab]."""
        part = tf.where(tf.range(vocab.size) < classes, part, EMPTY)
        total = before[..., None] + tf.nn.log_softmax(part)
        return tf.reshape(tf.where(rules.allowed(vocab.size), total, EMPTY), [part.shape[0], -1])

    pairs = mtf.Dimension("_pairs", beam.size * vocab.size)
    score = ops.on_slices(
        scores, [logits, beams.live.score], mtf.Shape([batch, pairs]), tf.float32, name="extend"
    )
    count = min(pairs.size, beam.size * (1 + len(rules.end_ids)))
    index = _top_indices(score, mtf.Dimension("_extensions", count))
    parent = mtf.floordiv(index, vocab.size)
    token = mtf.mod(index, vocab.size)
    texts = beams.live.at(parent)
    tokens = ops.write(texts.tokens, token, beams.steps)
    extended = _Hypotheses(gather_rows(score, pairs, index), texts.length + 1, tokens)
    return _Extensions(extended, parent, token)


def _advance(
    beams: _Beams,
    extensions: _Extensions,
    budget: mtf.Tensor,
    search: BeamSearch,
    rules: TokenRules,
) -> tuple[_Beams, mtf.Tensor]:
    """The search after one more token, and the beam that each of its live texts comes from.

    `extensions` are the candidates with a token added. Those with an end token, by `rules`, join
    the finished ones, and the best of the rest stay live. A row that has used its `budget` of new
    tokens is left as it is.
    """
    _, beam = beams.live.score.shape
    in_budget = mtf.less(beams.steps, budget)
    ends = rules.ends(extensions.token)
    steps = beams.steps + 1

    ended = extensions.texts.only(mtf.logical_and(ends, in_budget))
    finished = beams.finished.followed_by(ended.divided_by(search.penalty(steps)))
    finished = finished.at(_top_indices(finished.score, beam))

    going_on = extensions.texts.only(mtf.logical_not(ends))
    chosen = _top_indices(going_on.score, beam)
    pairs = zip(going_on.at(chosen), beams.live, strict=True)
    live = _Hypotheses(*(ops.select(in_budget, new, old) for new, old in pairs))
    parent = gather_rows(extensions.parent, extensions.parent.shape[1], chosen)
    token = gather_rows(extensions.token, extensions.token.shape[1], chosen)
    return _Beams(token, steps, live, finished), parent


def _can_improve(beams: _Beams, budget: mtf.Tensor, search: BeamSearch) -> mtf.Tensor:
    """Whether any row has a live text that could still be among its `n_best` finished ones.

    The search stops once this is false. `budget` is each row's limit of new tokens.
    """
    batch, beam = beams.live.score.shape
    leader = mtf.reduce_max(beams.live.score, reduced_dim=beam)
    to_beat = mtf.slice(beams.finished.score, search.n_best - 1, 1, beam.name)
    # A log-probability only falls, so no live text can ever score more than this.
    at_best = leader / search.penalty(budget)
    hopeful = mtf.greater(at_best, mtf.reduce_sum(to_beat, output_shape=[batch]))
    hopeful = mtf.logical_and(hopeful, _holds_text(leader))
    return mtf.reduce_any(mtf.logical_and(hopeful, mtf.less(beams.steps, budget)))


def _best_texts(beams: _Beams, search: BeamSearch) -> _Hypotheses:
    """Each row's `n_best` texts: finished ones, and if those are too few, live ones."""
    live = beams.live.divided_by(search.penalty(beams.live.length))
    texts = beams.finished.followed_by(live)
    # Both halves are sorted, so the first that hold a text are the ones wanted.
    n_best = mtf.Dimension("_n_best", search.n_best)
    return texts.at(_top_indices(mtf.to_float(_holds_text(texts.score)), n_best))


def _with_live_texts(history: State, beams: _Beams) -> State:
    """`history`, the tokens and the scores of each step's live texts, with those of the latest."""
    latest = beams.live.tokens, beams.live.score
    return tuple(
        ops.write(x, new, beams.steps - 1) for x, new in zip(history, latest, strict=False)
    )


def beam_search_step(
    decoder: Decoder,
    placement: Placement,
    shape: GenerationShape,
    search: BeamSearch,
    rules: TokenRules,
    classes: int,
    weights: WeightSettings = WeightSettings(),
    traced: bool = False,
) -> Step:
    """A step that searches for the best continuations of prompts, over `classes` real ids.

    Inputs: each row's `prompts`, `padding` and `budget`. Outputs: `tokens`, `count` and `score`,
    each with `n_best` entries for a row. Those that hold no text have the score EMPTY. If it is
    `traced`, there are also the live texts after each token: `held_tokens` and `held_score`.

    A step is a graph to compile. `placement` is the mesh and layout, `shape` the sizes to compile
    for, and `rules` the ids that are allowed and that end a text. `budget` limits a row's new
    tokens. `weights` says which of the model's matrices are narrow or adapted.
    """
    with building(placement, weights) as graph:
        prompts = prompt_inputs(graph, shape, rules)
        (batch,) = prompts.padding.shape
        beam = mtf.Dimension("_beam", search.beam_size)
        budget = graph.input("budget", [batch])

        def advance(beams: _Beams, logits: mtf.Tensor) -> tuple[_Beams, mtf.Tensor]:
            """Extends the beams by `logits`. Gives the new beams, and each one's parent beam."""
            extensions = _best_extensions(beams, logits, classes, rules)
            return _advance(beams, extensions, budget, search, rules)

        def body(carried: list[mtf.Tensor]) -> tuple[mtf.Tensor, list[mtf.Tensor]]:
            """Extends the beams by a token. Gives whether to go on, and the new beams and state."""
            before, rest = _Beams.unflatten(carried)
            history, state = rest[: len(no_history)], rest[len(no_history) :]
            logits, state = decoder.step(before.newest, before.steps, state)
            after, parent = advance(before, logits)
            state = decoder.reorder(state, parent, before.steps)
            return _can_improve(after, budget, search), after.flat(
                _with_live_texts(history, after) + state
            )

        def for_each_beam(x: mtf.Tensor) -> mtf.Tensor:
            return mtf.broadcast(x, [batch, beam, *x.shape - [batch, beam]])

        logits, state = decoder.prefill(prompts)
        zero = mtf.constant(graph.mesh, 0, dtype=tf.int32)
        zeros = for_each_beam(zero)
        blank = mtf.broadcast(zero, [batch, beam, mtf.Dimension("_new_tokens", shape.new_tokens)])
        none = _Hypotheses(for_each_beam(mtf.constant(graph.mesh, EMPTY)), zeros, blank)
        is_later_beam = mtf.greater(ops.indices(graph.mesh, beam), 0)
        one_empty_text = none._replace(score=ops.select(is_later_beam, none.score, 0))
        first, _ = advance(_Beams(zeros, zero, one_empty_text, none), for_each_beam(logits))

        steps = mtf.Dimension("_steps", shape.new_tokens)
        held = (none.tokens, none.score) if traced else ()
        no_history = tuple(mtf.broadcast(x, [batch, steps, *x.shape.dims[1:]]) for x in held)
        carried = first.flat(_with_live_texts(no_history, first) + tuple(map(for_each_beam, state)))
        last, rest = _Beams.unflatten(ops.loop(body, _can_improve(first, budget, search), carried))
        best = _best_texts(last, search)
        outputs = {"score": best.score, "count": best.length, "tokens": best.tokens}
        if traced:
            outputs |= {"held_tokens": rest[0], "held_score": rest[1]}
        return graph.finish("beam search", outputs)
