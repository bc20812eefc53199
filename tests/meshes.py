"""Running functions and models on a mesh, with whichever runner this installation has."""

import numpy as np

from mtf_lib.api import comparison, testing
from mtf_lib.api.runtime import function_step, named_arrays, step_inputs
from mtf_lib.checkpoint.slices import whole_arrays
from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.layout import DEFAULT_LAYOUT, Placement
from mtf_lib.core.random import RandomStream
from mtf_lib.data.pair_rows import PairRows
from mtf_lib.data.readers.sources import Source
from mtf_lib.data.records import Pair
from mtf_lib.data.row_format import RowFormat
from mtf_lib.data.tokenizing import cached_corpus
from mtf_lib.data.vocabulary.kinds import ByteVocabulary
from mtf_lib.jobs.sampling.text import Sampler
from mtf_lib.layers.attention.compressed import CompressedAttention
from mtf_lib.layers.attention.full import CrossAttention, SelfAttention
from mtf_lib.layers.attention.local import LocalAttention
from mtf_lib.layers.attention.relative import RelativePositions
from mtf_lib.layers.context import Context
from mtf_lib.layers.feed_forward import FeedForward
from mtf_lib.layers.norms import RMSNorm
from mtf_lib.layers.stack import Block, Stack
from mtf_lib.models.transformers.encoder_decoder import EncoderDecoder
from mtf_lib.models.transformers.language_model import LanguageModel
from mtf_lib.runners.choice import default_runner

SEGMENT = np.array([[1, 1, 1, 2, 2, 2, 2, 0], [1] * 8, [1, 2, 2, 3, 3, 3, 0, 0], [1] * 4 + [0] * 4])
POSITION = np.array(
    [[0, 1, 2, 0, 1, 2, 3, 0], range(8), [0, 0, 1, 0, 1, 2, 0, 0], [0, 1, 2, 3] * 2]
)
ROWS = {"segment": ("batch length", SEGMENT), "position": ("batch length", POSITION)}


def make_runner(mesh="", layout=DEFAULT_LAYOUT):
    if default_runner() == "xla":
        from mtf_lib.runners.xla.runner import XlaRunner as Runner
    else:
        from mtf_lib.runners.estimator.runner import EstimatorRunner as Runner
    return Runner(Placement.parse(mesh, layout))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _probed(fn, gradients):
    """Gives what `fn` returns (a dict, or else under "y"), and on request the gradients of "y"."""

    def function(mesh, **tensors):
        found = fn(**tensors)
        found = dict(found) if isinstance(found, dict) else {"y": found}
        if not gradients:
            return found
        return found | testing.with_gradients(lambda **_: found["y"])(mesh, **tensors)

    return function


def build(fn, inputs, placement, gradients=False):
    return function_step(_probed(fn, gradients), named_arrays(inputs), placement)[0]


class Results(dict):
    """`rerun` computes them again from nudged numbers, to tell rounding from a real difference."""

    def __init__(self, rerun):
        super().__init__(rerun(None))
        self.rerun = rerun


def start(runner, step, seed, nudge):
    """Gives the variables their first values, and returns those."""
    variables = list(step.variables.values())
    if variables:
        runner.initialize(variables, seed)
    first = held_variables(runner)
    if nudge:
        first = {name: nudge(x) for name, x in first.items()}
        runner.restore(variables, lambda name, index: first[name][index])
    return first


def compute(fn, inputs, mesh="", layout=DEFAULT_LAYOUT, gradients=False):
    """`fn(**inputs)` and its variables, with each input given as ("dimension names", array)."""
    runner = make_runner(mesh, layout)
    step = build(fn, inputs, runner.placement, gradients)

    def run(nudge):
        start(runner, step, 0, nudge)
        batch = {k: nudge(x) if nudge else x for k, x in step_inputs(named_arrays(inputs)).items()}
        return runner.run(step, batch) | held_variables(runner)

    return Results(run)


def train_steps(runner, step, batches):
    """What some steps log, and how they change each variable. A weight would dwarf its change."""

    def run(nudge):
        first = start(runner, step, 1, nudge)
        with runner.running(step, batches) as advance:
            outputs = advance(len(batches))
        # These two are logged as averages over the microbatches.
        names = [x for x in step.outputs if not x.endswith(("/load", "/dropped_choices"))]
        changes = {f"{k} changes": x - first[k] for k, x in held_variables(runner).items()}
        return {name: [x[name] for x in outputs] for name in names} | first | changes

    return Results(run)


def assert_same(actual, expected, tolerance=2e-5):
    comparison.assert_same(actual, expected, tolerance, rerun=getattr(expected, "rerun", None))


def check_splits(fn, inputs, *placements, gradients=True):
    """Compares each (mesh, layout) with one device, and returns what one device gives."""
    whole = compute(fn, inputs, gradients=gradients)
    for mesh, layout in placements or [("batch:2,model:2", DEFAULT_LAYOUT)]:
        assert_same(compute(fn, inputs, mesh, layout, gradients), whole)
    return whole


def on_rows(layer, training=True):
    """A sublayer as a function of `x` and of ROWS."""

    def apply(x, segment, position):
        random = RandomStream(mtf.constant(x.mesh, 7, dtype=tf.int32)) if training else None
        return layer(x, Context.of_rows(segment, position, random)).value

    return apply


def tiny_model(attention=None, feed_forward=None, norm=None, layers=2, **settings):
    sublayers = [
        ("attention", attention or SelfAttention(4, 4)),
        ("feed_forward", feed_forward or FeedForward(32)),
    ]
    decoder = Stack(Block(sublayers, norm or RMSNorm()), layers)
    usual = {"vocab_size": 50, "max_length": 16, "d_model": 16, "decoder": decoder}
    return LanguageModel(**usual | settings)


def every_attention(*more, layers=1):
    """A stack with each kind of self-attention, and then `more` sublayers."""
    relative = RelativePositions(8, 6)
    sublayers = [
        ("full", SelfAttention(4, 4, 2, relative=relative, shared_kv=True, extra_logit=True)),
        ("local", LocalAttention(2, 4, radius=2, relative=RelativePositions(4, 3, shared=False))),
        ("compressed", CompressedAttention(2, 4, factor=3, use_bias=True)),
    ]
    return Stack(Block([*sublayers, *more]), layers)


def tiny_t5(feed_forward=None, heads=2, **settings):
    attention = ("attention", SelfAttention(heads, 4, relative=RelativePositions(8, 6)))
    last = ("feed_forward", feed_forward or FeedForward(16))
    encoder = Stack(Block([attention, last]), 1)
    decoder = Stack(Block([attention, ("cross_attention", CrossAttention(heads, 4)), last]), 1)
    usual = {"vocab_size": 50, "max_length": 16, "d_model": 16, "learned_positions": False}
    return EncoderDecoder(**usual | {"encoder": encoder, "decoder": decoder} | settings)


class Letters(ByteVocabulary):
    """Few enough ids for a random model to reach the end of sequence."""

    size = 8

    def encode_all(self, texts, threads=1):
        return [np.array([" .abcdef".index(x) for x in text], np.int32) for text in texts]

    def decode(self, ids):
        return "".join(" .abcdef"[i] for i in ids)


def pair_rows(pairs, example_format, length, vocabulary=None, **settings):
    vocabulary, examples = vocabulary or Letters(), [Pair(*pair) for pair in pairs]
    corpus = cached_corpus(
        Source("test", repr(pairs), lambda: examples), vocabulary, example_format
    )
    return PairRows(corpus, example_format, RowFormat(vocabulary, length, **settings))


def make_sampler(model, generation, mesh="batch:2,model:2", batch_size=4, vocabulary=None):
    """And the model's random weights."""
    runner = make_runner(mesh)
    sampler = Sampler(runner, model, vocabulary or Letters(), generation, batch_size)
    runner.initialize(list(sampler.variables.values()), seed=4)
    return sampler, held_variables(runner)


def held_variables(runner):
    return whole_arrays(runner.snapshot())
