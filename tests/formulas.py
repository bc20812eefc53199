"""The Transformer in NumPy and float64, for one example at a time."""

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


def attention(x, w, layer):
    length, d_model = x.shape
    q, k, v = (
        (x @ w[name].reshape(d_model, -1)).reshape(length, -1, layer.d_kv)
        for name in ("query", "key", "value")
    )
    heads = []
    for head in range(layer.num_heads):
        shared = head * k.shape[1] // layer.num_heads
        query, key = q[:, head], k[:, shared]
        if layer.rotary:
            query, key = rotate(query, layer.rotary.base), rotate(key, layer.rotary.base)
        scores = query @ key.T / (np.sqrt(layer.d_kv) if layer.scale_logits else 1)
        heads.append(softmax(np.where(np.tri(length), scores, -np.inf)) @ v[:, shared])
    return np.concatenate(heads, -1) @ w["output"].reshape(-1, d_model)


ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "swish": lambda x: x / (1 + np.exp(-x)),
}


def feed_forward(x, w, layer):
    act = ACTIVATIONS[layer.activation]
    hidden = act(x @ w["gate"]) * (x @ w["input"]) if layer.gated else act(x @ w["input"])
    return hidden @ w["output"]


def top_2_experts(x, w, layer):
    """With no capacity."""
    p, y = softmax(x @ w["router/scores"]), np.zeros_like(x)
    for token, chosen in enumerate(np.argsort(-p)[:, :2]):
        for expert in chosen:
            own = {name: stack[expert] for name, stack in under(w, "experts/").items()}
            gate = p[token, expert] / p[token, chosen].sum()
            y[token] += gate * feed_forward(x[token], own, layer.experts)
    return y


FORMULAS = {
    "SelfAttention": attention,
    "FeedForward": feed_forward,
    "MixtureOfExperts": top_2_experts,
}


def logits(model, weights, ids):
    weights = under(weights, "")
    x = weights["embedding"][ids]
    if model.learned_positions:
        x = x + weights["decoder/positions"][: len(ids)]
    for number in range(model.decoder.num_layers):
        for name, layer in model.decoder.block.sublayers:
            w = under(weights, f"decoder/block_{number}/{name}/")
            x = x + FORMULAS[type(layer).__name__](norm(x, under(w, "norm/")), w, layer)
    x = norm(x, under(weights, "decoder/final_norm/"))
    if not model.tie_output:
        return x @ weights["output"][: model.vocab_size].T
    scale = model.d_model**-0.5 if model.scale_tied_output else 1
    return scale * x @ weights["embedding"][: model.vocab_size].T
