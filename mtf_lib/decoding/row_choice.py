"""Choosing tokens for rows that each have settings of their own, which are inputs of the step."""

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.random import RandomStream
from mtf_lib.core.step import StepGraph
from mtf_lib.decoding.choice import drawn, likeliest, sampling_noise
from mtf_lib.decoding.rules import TokenRules, whole_logits

# The likeliest tokens that a step can report beside each chosen one.
MAX_RIVALS = 20
# The inputs that each row has, with the values of a row that is not used. `seed`, `example` and
# `generated` key its noise. It may choose the banned id `also_allowed`, and must choose a `given`
# one. With `is_scored` it gets log-probabilities.
ROW_INPUTS = {
    "seed": 0,
    "example": 0,
    "generated": 0,
    "temperature": 0.0,
    "top_k": 0,
    "top_p": 1.0,
    "also_allowed": -1,
    "given": -1,
    "is_scored": 0,
}


def _tokens(logits: mtf.Tensor, rows: dict[str, mtf.Tensor], rules: TokenRules) -> mtf.Tensor:
    """Each row's token, from whole `logits` and the inputs `rows`."""
    vocab = logits.shape[-1]
    shape = logits.shape - vocab
    random = RandomStream(rows["seed"], rows["example"], rows["generated"])

    def allowed(also: tf.Tensor) -> tf.Tensor:
        return rules.allowed(vocab.size) | tf.equal(tf.range(vocab.size), also[..., None])

    def sample(part: tf.Tensor, also: tf.Tensor, noise: tf.Tensor, *more: tf.Tensor) -> tf.Tensor:
        return drawn(part, allowed(also), noise, *(setting[..., None] for setting in more))

    common = [logits, rows["also_allowed"]]
    greedy = ops.on_slices(
        lambda part, also: likeliest(part, allowed(also)), common, shape, tf.int32, name="choose"
    )
    samples = mtf.greater(rows["temperature"], 0)

    def draw(_: list[mtf.Tensor]) -> tuple[mtf.Tensor, list[mtf.Tensor]]:
        """Samples, in a loop that runs once or never, so that greedy rows pay for no noise."""
        settings = [rows[name] for name in ("temperature", "top_k", "top_p")]
        inputs = [*common, sampling_noise(random, vocab), *settings]
        sampled = ops.on_slices(sample, inputs, shape, tf.int32, name="choose")
        again = mtf.constant(logits.mesh, False, dtype=tf.bool)
        return again, [ops.select(samples, sampled, greedy)]

    (token,) = ops.loop(draw, mtf.reduce_any(samples), [greedy])
    return ops.select(mtf.less(rows["given"], 0), token, rows["given"])


def _scores(
    logits: mtf.Tensor, token: mtf.Tensor, is_scored: mtf.Tensor, classes: int
) -> dict[str, mtf.Tensor]:
    """The log-probability of each row's `token`, and its likeliest rivals with theirs.

    They are the model's own, over its `classes` real ids, whatever the settings of sampling.
    """
    vocab = logits.shape[-1]
    count = min(MAX_RIVALS, classes)

    def compute(part: tf.Tensor, chosen: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
        """The three side by side, with the floats as their bits. Zeros if not `wanted`."""

        def scores() -> tf.Tensor:
            real = tf.where(tf.range(vocab.size) < classes, part, tf.float32.min)
            matrix = tf.nn.log_softmax(tf.reshape(real, [-1, vocab.size]))
            own = tf.gather(matrix, tf.reshape(chosen, [-1, 1]), batch_dims=1)
            best = tf.math.top_k(matrix, count)
            floats = tf.bitcast(tf.concat([own, best.values], -1), tf.int32)
            return tf.reshape(tf.concat([floats, best.indices], -1), shape)

        shape = [*chosen.shape, 1 + 2 * count]
        return tf.cond(tf.reduce_any(wanted > 0), scores, lambda: tf.zeros(shape, tf.int32))

    joined_dim = mtf.Dimension("_scores", 1 + 2 * count)
    joined = ops.on_slices(
        compute, [logits, token, is_scored], token.shape + joined_dim, tf.int32, name="scores"
    )
    bits, rivals = mtf.split(joined, joined_dim, [1 + count, count])
    floats = ops.elementwise(lambda x: tf.bitcast(x, tf.float32), bits, dtype=tf.float32)
    return {"log_probs": floats, "rivals": rivals}


def row_choices(
    graph: StepGraph, logits: mtf.Tensor, rules: TokenRules, classes: int
) -> dict[str, mtf.Tensor]:
    """Adds the inputs `ROW_INPUTS` for the rows of `logits`, [..., vocab], and gives the outputs.

    Those are each row's `token`, its likeliest `rivals`, and the `log_probs` of the token and then
    of the rivals. `classes` is how many of the logits are real.
    """
    logits = whole_logits(logits)
    dims = logits.shape.dims[:-1]
    rows = {
        name: graph.input(name, dims, tf.float32 if isinstance(unused, float) else tf.int32)
        for name, unused in ROW_INPUTS.items()
    }
    token = _tokens(logits, rows, rules)
    return {"token": token, **_scores(logits, token, rows["is_scored"], classes)}
