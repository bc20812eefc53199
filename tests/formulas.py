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


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gated_linear_unit(x, w, layer, around):
    return (x @ w["value"] + w["value_bias"]) * sigmoid(x @ w["gate"] + w["gate_bias"])


def convolution(x, w, layer, around):
    """The first tap is for the latest token."""
    ahead = layer.window // 2 * around.both_ways
    padded = np.pad(x, [(layer.window - 1 - ahead, ahead), (0, 0)])
    near = np.stack([padded[t : t + layer.window][::-1] for t in range(len(x))])
    if layer.separable:
        y = (near * w["taps"]).sum(1) @ w["kernel"]
    else:
        y = np.tensordot(near, w["kernel"])
    return ACTIVATIONS.get(layer.activation, np.asarray)(y + w["kernel_bias"])


def branched_convolutions(x, w, layer, around):
    def branch(y, name, width=0):
        y = convolution(y, under(w, f"{name}/"), getattr(layer, name), around)
        return np.pad(y, [(0, 0), (0, max(width - y.shape[1], 0))])

    wide = branch(x, "wide")
    inner = norm(wide + branch(x, "narrow", wide.shape[1]), under(w, "inner_norm/"))
    return branch(inner, "merge", x.shape[1])


FORMULAS = {
    "GatedLinearUnit": gated_linear_unit,
    "BranchedConvolutions": branched_convolutions,
    "SelfAttention": self_attention,
    "LocalAttention": self_attention,
    "CrossAttention": cross_attention,
    "CompressedAttention": compressed_attention,
    "FeedForward": feed_forward,
    "MixtureOfExperts": top_2_experts,
}


def through_block(x, block, weights, around):
    for name, entry in block.sublayers:
        w = under(weights, f"{name}/")
        normalized, branches = norm(x, under(w, "norm/")), [(entry, w)]
        if isinstance(entry, list):
            branches = [(layer, under(w, f"branch_{n}/")) for n, layer in enumerate(entry)]
        for layer, own in branches:
            x = x + FORMULAS[type(layer).__name__](normalized, own, layer, around)
    return x


def universal(x, stack, around):
    """And the number of steps that each token takes, and its remainder."""
    count, width = x.shape
    rates, w = 10_000 ** (-np.arange(0, width, 2) / width), under(around.weights, "halting/")

    def waves(place):
        return np.stack([np.sin(place * rates), np.cos(place * rates)], -1).reshape(-1, width)

    shares, states, halted = [[] for _ in x], [], {}
    for step in range(stack.num_layers):
        y = x + waves(np.arange(count)[:, None]) + waves(step)
        y = through_block(y, stack.block, under(around.weights, "block_0/"), around)
        x = np.array([x[t] if t in halted else y[t] for t in range(count)])
        states.append(x)
        for t in {*range(count * stack.halting)} - halted.keys():
            p = sigmoid(norm(x[t], under(w, "norm/")) @ w["vector"] + w["bias"])
            if sum(shares[t]) + p >= stack.threshold or step == stack.num_layers - 1:
                p = halted[t] = 1 - sum(shares[t])
            shares[t].append(p)
    if stack.halting:
        x = np.array([sum(p * states[n][t] for n, p in enumerate(shares[t])) for t in range(count)])
    return x, [(len(shares[t]), halted[t]) for t in halted]


def through(model, weights, side, x, seen_by_all=None, encoded=None):
    """With `seen_by_all`, that many of the first tokens are visible to the others."""
    around = SimpleNamespace(weights=under(weights, f"{side}/"), encoded=encoded)
    around.seen_by_all, around.both_ways = seen_by_all or 0, seen_by_all is not None
    if model.learned_positions:
        x = x + around.weights["positions"][: len(x)]
    if model.sinusoids:
        angles = np.arange(len(x))[:, None] / 10000 ** np.arange(0, 1, 2 / x.shape[1])
        x = x + np.stack([np.sin(angles), np.cos(angles)], -1).reshape(x.shape)
    stack = getattr(model, side)
    if hasattr(stack, "halting"):
        x, _ = universal(x, stack, around)
    else:
        for number, block in enumerate(stack.layers):
            x = through_block(x, block, under(around.weights, f"block_{number}/"), around)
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
    x = np.float64(weights["embedding"][ids]) * model.embedding_scale
    y = output_logits(model, weights, through(model, weights, "decoder", x, seen_by_all, encoded))
    return model.logit_cap * np.tanh(y / model.logit_cap) if model.logit_cap else y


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
