"""The Transformer in NumPy and float64, for one example at a time."""

import math
from types import SimpleNamespace

import numpy as np


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def log_softmax(x):
    return x - np.logaddexp.reduce(x, -1, keepdims=True)


def under(weights, prefix):
    return {
        k.removeprefix(prefix): np.float64(x) for k, x in weights.items() if k.startswith(prefix)
    }


def norm(x, w):
    if "bias" in w:
        x = x - x.mean(-1, keepdims=True)
    return w["scale"] * x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) + w.get("bias", 0)


def rotate(x, base):
    """Each pair of features is a complex number, turned by position times its frequency."""
    half = x.shape[-1] // 2
    angle = np.arange(len(x))[:, None] * base ** (-np.arange(half) / half)
    z = (x[:, :half] + 1j * x[:, half:]) * np.exp(1j * angle)
    return np.concatenate([z.real, z.imag], -1)


def bucket(offset, relative, both_ways):
    """T5's, for a key that is `offset` after its query."""
    count, first = relative.num_buckets, 0
    if both_ways:
        count //= 2
        first, offset = count * (offset > 0), -abs(offset)
    distance, exact = max(-offset, 0), count // 2
    if distance < exact:
        return first + distance
    wide = math.log(distance / exact, relative.max_distance / exact) * (count - exact)
    return first + min(exact + int(round(wide, 6)), count - 1)


def attend(x, memory, w, layer, visible, bias=0):
    def project(y, name):
        name = name if name in w else "key_value"
        y = y @ w[name].reshape(y.shape[1], -1) + np.ravel(w.get(f"{name}_bias", 0))
        return y.reshape(len(y), y.shape[1] // layer.d_kv, layer.d_kv)

    q, k, v = project(x, "query"), project(memory, "key"), project(memory, "value")
    bias, heads = np.broadcast_to(bias, (len(x), len(memory), layer.num_heads)), []
    for head in range(layer.num_heads):
        shared = head * k.shape[1] // layer.num_heads
        query, key = q[:, head], k[:, shared]
        if getattr(layer, "rotary", None):
            query, key = rotate(query, layer.rotary.base), rotate(key, layer.rotary.base)
        scores = query @ key.T / (np.sqrt(layer.d_kv) if layer.scale_logits else 1)
        weights = np.exp(scores + bias[..., head]) * visible
        heads.append(weights / (weights.sum(-1, keepdims=True) + layer.extra_logit) @ v[:, shared])
    return np.concatenate(heads, -1) @ w["output"].reshape(-1, x.shape[1]) + w.get("output_bias", 0)


def self_attention(x, w, layer, around):
    offset, bias = np.arange(len(x)) - np.arange(len(x))[:, None], 0
    visible = (offset <= 0) | (np.arange(len(x)) < around.seen_by_all)
    if hasattr(layer, "radius"):
        visible &= (-layer.radius < offset) & (offset <= layer.radius)
    if layer.relative:
        table = (around.weights if layer.relative.shared else w)["relative_positions"]
        buckets = np.vectorize(bucket)(offset, layer.relative, around.both_ways)
        bias = table.reshape(len(table), -1)[buckets]
    return attend(x, x, w, layer, visible, bias)


def cross_attention(x, w, layer, around):
    return attend(x, around.encoded, w, layer, True)


def compressed_attention(x, w, layer, around):
    count = len(x) // layer.factor
    pools = x[: count * layer.factor].reshape(count, layer.factor, x.shape[1]).mean(1)
    ends = np.arange(1, count + 1) * layer.factor - 1
    visible = (ends <= np.arange(len(x))[:, None]) | (ends < around.seen_by_all)
    return attend(x, pools, w, layer, visible)


ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "gelu_exact": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / np.sqrt(2))),
    "swish": lambda x: x / (1 + np.exp(-x)),
}


def feed_forward(x, w, layer, around=None):
    def linear(y, name):
        return y @ w[name] + w.get(f"{name}_bias", 0)

    act, hidden = ACTIVATIONS[layer.activation], linear(x, "input")
    return linear(act(linear(x, "gate")) * hidden if layer.gated else act(hidden), "output")


def top_2_experts(x, w, layer, around):
    """With no capacity."""
    p, y = softmax(x @ w["router/scores"]), np.zeros_like(x)
    for token, chosen in enumerate(np.argsort(-p)[:, :2]):
        for expert in chosen:
            own = {name: stack[expert] for name, stack in under(w, "experts/").items()}
            gate = p[token, expert] / p[token, chosen].sum()
            y[token] += gate * feed_forward(x[token], own, layer.experts)
    return y


FORMULAS = {
    "SelfAttention": self_attention,
    "LocalAttention": self_attention,
    "CrossAttention": cross_attention,
    "CompressedAttention": compressed_attention,
    "FeedForward": feed_forward,
    "MixtureOfExperts": top_2_experts,
}


def through(model, weights, side, x, seen_by_all=None, encoded=None):
    """With `seen_by_all`, that many of the first tokens are visible to the others."""
    around = SimpleNamespace(weights=under(weights, f"{side}/"), encoded=encoded)
    around.seen_by_all, around.both_ways = seen_by_all or 0, seen_by_all is not None
    if model.learned_positions:
        x = x + around.weights["positions"][: len(x)]
    for number, block in enumerate(getattr(model, side).layers):
        for name, layer in block.sublayers:
            w = under(around.weights, f"block_{number}/{name}/")
            x = x + FORMULAS[type(layer).__name__](norm(x, under(w, "norm/")), w, layer, around)
    return norm(x, under(around.weights, "final_norm/"))


def encode(model, weights, ids):
    table = weights.get("encoder/embedding", weights["embedding"])
    return through(model, weights, "encoder", np.float64(table[ids]), len(ids))


def output_logits(model, weights, x):
    if not model.tie_output:
        return x @ weights["output"][: model.vocab_size].T
    scale = model.d_model**-0.5 if model.scale_tied_output else 1
    return scale * x @ weights["embedding"][: model.vocab_size].T


def logits(model, weights, ids, seen_by_all=None, encoded=None):
    x = np.float64(weights["embedding"][ids])
    return output_logits(
        model, weights, through(model, weights, "decoder", x, seen_by_all, encoded)
    )


def target_logits(model, weights, inputs, targets):
    """Those of each of `targets`, and of the token after them. 0 is the start and 1 the end."""
    kind = type(model).__name__
    if kind == "EncoderDecoder":
        return logits(model, weights, [0, *targets], None, encode(model, weights, [*inputs, 1]))
    if kind == "PrefixLanguageModel":
        return logits(model, weights, [*inputs, 1, *targets], len(inputs))[len(inputs) :]
    return logits(model, weights, [0, *inputs, *targets])[len(inputs) :]


def log_prob(model, weights, inputs, targets):
    log_p = log_softmax(target_logits(model, weights, inputs, targets[:-1]))
    return log_p[range(len(targets)), targets].sum()
