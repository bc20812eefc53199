"""Tensor2Tensor's families in NumPy and float64, for one example at a time, with no padding.

`w` holds a model's weights. A function of `source` and `inputs` gives the logits of each target.
"""

import math
from types import SimpleNamespace

import numpy as np

from tests import formulas
from tests.formulas import norm, sigmoid, softmax, under


def relu(x):
    return np.maximum(x, 0)


def dense(x, w, name):
    y = np.tensordot(x, w[name], 1)
    return y + w.get(f"{name}_bias", 0)


def output(x, w):
    return x @ w["output"].T


def convolve(x, w, name, dilation=1, causal=False):
    kernel = w[name]
    window, inputs, outputs = kernel.shape
    groups, span = x.shape[1] // inputs, (window - 1) * dilation
    before = span if causal else span // 2
    padded = np.pad(x, [(before, span - before), (0, 0)]).reshape(-1, groups, inputs)
    windows = np.stack([padded[t : t + span + 1 : dilation] for t in range(len(x))])
    y = np.einsum("twgi,wigo->tgo", windows, kernel.reshape(window, inputs, groups, -1))
    return y.reshape(len(x), outputs) + w.get(f"{name}_bias", 0)


def conv_unit(x, w, dilation=1, causal=False):
    y = convolve(relu(x), w, "kernel", dilation, causal)
    return norm(convolve(y, w, "mixing") if "mixing" in w else y, under(w, "norm/"))


def areas(keys, values, width, visible=None):
    """The mean key and the summed value of each span of visible items."""
    visible = np.ones(len(keys), bool) if visible is None else visible
    spans = [slice(a, a + n) for n in range(1, width + 1) for a in range(len(keys) - n + 1)]
    spans = [span for span in spans if visible[span].all()]
    return np.array([keys[x].mean(0) for x in spans]), np.array([values[x].sum(0) for x in spans])


def lstm_step(x, state, w):
    new = []
    for number, (c, h) in enumerate(state):
        i, j, f, o = dense(np.concatenate([x, h]), w, f"layer_{number}/gates")
        c = sigmoid(f + 1) * c + sigmoid(i) * np.tanh(j)
        x = sigmoid(o) * np.tanh(c)
        new.append((c, x))
    return x, new


def lstm(xs, model, w):
    state, ys = np.zeros((model.num_layers, 2, model.d_model)), []
    for x in xs:
        y, state = lstm_step(x, state, w)
        ys.append(y)
    return np.array(ys), np.array(state)


def lstm_seq2seq(model, w, source, inputs):
    x = w["embedding"][source]
    memory, state = lstm(x[::-1], model, under(w, "encoder/backwards/"))
    memory = memory[::-1]
    if model.bidirectional:
        more = lstm(x, model, under(w, "encoder/forwards/"))
        memory, state = (np.concatenate(x, -1) for x in zip((memory, state), more, strict=True))
    own, y, ys = under(w, "decoder/"), np.zeros(memory.shape[1]), []
    for token in w["target_embedding"][inputs]:
        y, state = lstm_step(np.append(token, y) if model.attention else token, state, own)
        if model.attention:
            keys, values = areas(memory @ w["attention/key"], memory, model.area_width)
            is_luong = model.attention == "luong"
            scores = keys @ y if is_luong else np.tanh(keys + y @ own["query"]) @ own["score"]
            y = np.append(y, softmax(scores) @ values) @ own["output"]
        ys.append(y)
    return output(np.array(ys), w)


def lstm_encoder(model, w, source):
    ys, _ = lstm(w["embedding"][source[::-1]], model, under(w, "encoder/"))
    return dense(ys[-1], w, "labels")


def text_cnn(model, w, source):
    x = w["embedding"][source]
    peaks = [relu(convolve(x, w, f"filters_{n}")).max(0) for n in range(len(model.windows))]
    return dense(np.concatenate(peaks), w, "labels")


def neural_stack(model, w, source, inputs):
    """The memory is one list from bottom to top, of [strength, value]."""
    ends = [-1, 1] if model.memory == "deque" else [-1]
    memory, h, reads = [], np.zeros(model.units), np.zeros((len(ends), model.slot_size))

    def take(amount, direction):
        for item in memory[:: 1 if model.memory == "queue" else direction]:
            taken = min(item[0], amount)
            amount -= taken
            yield item, taken

    for name, ids in ("encoder/", source), ("decoder/", inputs):
        own, ys = under(w, name), []
        for token in own["embedding"][ids]:
            h = np.tanh(dense(np.concatenate([token, h, *reads]), own, "recurrent"))
            for n, direction in enumerate(ends):
                for item, taken in take(sigmoid(dense(h, own, f"pop_{n}") - 1), direction):
                    item[0] -= taken
            for n, direction in enumerate(ends):
                item = [sigmoid(dense(h, own, f"push_{n}")), np.tanh(dense(h, own, f"value_{n}"))]
                memory.insert(len(memory) if direction < 0 else 0, item)
            reads = [sum(x[1] * taken for x, taken in take(1, direction)) for direction in ends]
            ys.append(h)
    return output(np.tanh(dense(np.array(ys), w, "decoder/output")), w)


def byte_net(model, w, source, inputs):
    def blocks(x, side):
        for number in range(model.num_layers):
            own = under(w, f"{side}/block_{number}/")
            y = norm(x, under(own, "norm/"))
            for dilation in 1, 2, 4, 8:
                y = conv_unit(y, under(own, f"dilation_{dilation}/"), dilation, side == "decoder")
            x = x + y
        return x

    encoded = blocks(w["embedding"][[*source, *[0] * math.ceil(len(source) / 2)]], "encoder")
    beside = np.pad(encoded, [(0, len(inputs)), (0, 0)])[: len(inputs)]
    x = np.concatenate([w["target_embedding"][inputs], beside], 1)
    return output(blocks(conv_unit(x, under(w, "decoder/first/"), causal=True), "decoder"), w)


def slice_net(model, w, source, inputs):
    heads = SimpleNamespace(
        num_heads=model.num_heads,
        d_kv=model.d_model // model.num_heads,
        scale_logits=True,
        extra_logit=False,
    )

    def timed(x):
        angles = np.arange(len(x))[:, None] / np.geomspace(1, 10_000, x.shape[1] // 2)
        return x + np.concatenate([np.sin(angles), np.cos(angles)], 1)

    def two(x, own, name, causal, dilation=1):
        x = conv_unit(x, under(own, f"{name}_0/"), 1, causal)
        return conv_unit(x, under(own, f"{name}_1/"), dilation, causal)

    def module(x, own, causal):
        y = two(x, own, "narrow", causal)
        return x + y + two(x + y, own, "wide", causal)

    def attended(x, own):
        y = two(timed(x), own, "query", True, 4)
        y = y + formulas.attend(y, y, under(own, "attention/"), heads, np.tri(len(y)))
        return x + formulas.attend(y, encoded, under(own, "cross_attention/"), heads, True)

    encoded = timed(w["embedding"][source])
    for number in range(model.encoder_layers):
        encoded = module(encoded, under(w, f"encoder/module_{number}/"), False)
    x = attended(w["target_embedding"][inputs], under(w, "decoder/first/"))
    for number in range(model.decoder_layers):
        own = under(w, f"decoder/module_{number}/")
        x = attended(module(x, own, True), own)
    return output(x, w)


def neural_gpu(model, w, source):
    def gate(x):
        return np.clip((x + 1) / 2 if model.diagonal else 1.2 * sigmoid(x + 1) - 0.1, 0, 1)

    s = w["embedding"][source]
    for number in [*range(model.num_layers)] * len(source):
        own = under(w, f"gru_{number}/")
        r, u = gate(convolve(s, own, "reset")), gate(convolve(s, own, "update"))
        candidate = np.tanh(convolve(r * s, own, "candidate"))
        if model.diagonal:
            left, still, right = np.split(np.pad(s, [(1, 1), (0, 0)]), 3, 1)
            s = np.concatenate([left[2:], still[1:-1], right[:-2]], 1)
        s = u * s + (1 - u) * candidate
    return output(s, w)


def shuffle_exchange(model, w, source):
    bits, d = max(math.ceil(math.log2(len(source))), 1), model.d_model

    def switch(x, own):
        s = x.reshape(-1, 2 * d)

        def both(name):
            return dense(s, own, name).reshape(s.shape)

        if model.residual:
            h = dense(s, own, "input")
            h = formulas.ACTIVATIONS["gelu"]((h - h.mean(0)) / np.sqrt(h.var(0) + 1e-6))
            term = dense(h, own, "output").reshape(s.shape) * 0.25 * math.sqrt(0.19)
            return (sigmoid(own["keep"].ravel()) * s + term).reshape(x.shape)
        resets = [sigmoid(both(f"reset_{n}") + 0.5) for n in (0, 1)]
        c = np.hstack([np.tanh(dense(r * s, own, f"candidate_{n}")) for n, r in enumerate(resets)])
        a1, a2, b1, b2 = np.split(s, 4, 1)
        u = sigmoid(both("update") + 0.5)
        return (u * np.hstack([b1, a2, a1, b2]) + (1 - u) * c).reshape(x.shape)

    written = [f"{place:0{bits}b}" for place in range(2**bits)]
    orders = {
        "shuffles": [int(x[1:] + x[0], 2) for x in written],
        "inverse_shuffles": [int(x[-1] + x[:-1], 2) for x in written],
    }
    x = np.pad(w["embedding"][source], [(0, 2**bits - len(source)), (0, 0)])
    for number in range(model.num_layers):
        for name, order in orders.items():
            for _ in range(bits):
                x = switch(x, under(w, f"block_{number}/{name}/"))[order]
    return output(switch(x, under(w, "last_switch/"))[: len(source)], w)


def through_stack(model, w, side, x, encoded=None, name=None):
    plain = SimpleNamespace(learned_positions=False, sinusoids=None)
    setattr(plain, name or side, getattr(model, side))
    seen_by_all = len(x) if side == "encoder" else None
    return formulas.through(plain, w, name or side, x, seen_by_all, encoded)


def seq2edits(model, w, source, inputs):
    def timed(x):
        angles = np.arange(len(x))[:, None] / 10000 ** np.arange(0, 1, 2 / x.shape[1])
        return x + np.stack([np.sin(angles), np.cos(angles)], -1).reshape(x.shape)

    encoded = through_stack(model, w, "encoder", timed(w["embedding"][source]))
    pointed = np.pad(encoded, [(3, model.vocab_size), (0, 0)])
    tables = w["embedding"], w["tag_embedding"], pointed
    x = np.array([tables[n % 3][token] for n, token in enumerate(inputs)])
    logits = np.full((len(x), len(w["embedding"])), -1e9)
    for n, h in enumerate(through_stack(model, w, "decoder", timed(x), encoded)):
        if n % 3 == 0:
            logits[n, :6] = dense(h, w, "tags")
        elif n % 3 == 1:
            scores = encoded @ w["pointer_key"] @ (h @ w["pointer_query"])
            logits[n, 3 : 3 + len(source)] = scores / math.sqrt(model.d_model)
        else:
            logits[n] = h @ w["tokens"]
    return logits


def neural_assistant(model, w, source, inputs):
    *facts, question = np.split(source, np.flatnonzero(np.equal(source, 1))[:-1] + 1)
    means = [norm(w["embedding"][x[:-1]].mean(0), under(w, "facts/")) for x in facts]
    encoded = np.array([*means, *through_stack(model, w, "encoder", w["embedding"][question])])
    return output(through_stack(model, w, "decoder", w["embedding"][inputs], encoded), w)


def similarity(model, w, first, second):
    """The log-odds that two texts match."""
    a, b = (
        through_stack(model, w, "encoder", w["embedding"][ids], name=name).mean(0)
        for name, ids in (("input_encoder", first), ("target_encoder", second))
    )
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b) * np.exp(w["log_scale"]) + w["bias"]


def gene_expression(model, w, bases):
    def layer(x, name, dilation=1):
        own = under(w, f"{name}/")
        return relu(norm(convolve(x, own, "kernel", dilation), own))

    x = w["embedding"][bases.reshape(-1, 4) @ [1, 5, 25, 125]]
    for number, pool in enumerate([2, 2, 2, 4]):
        x = layer(x, f"pooled_{number}").reshape(-1, pool, model.d_model).max(1)
    for number in range(model.num_layers):
        x = np.hstack([x, layer(x, f"dilated_{number}", 2 ** (number + 1))])
    return dense(relu(dense(x, w, "hidden")), w, "output")


def message_passing(model, w, nodes, edges):
    def message(i, x, own):
        heard = [(x[j], edges[i, j] - 1) for j in np.flatnonzero(edges[i])]
        if model.messages == "dense":
            matrices = dense(relu(own["edge_embedding"]), own, "matrices")
            return sum(y @ matrices[kind] for y, kind in heard) + own["bias"]
        if not heard:
            return np.zeros(model.d_model)
        keys, values = (
            [dense(y, own, name)[kind] for y, kind in heard] for name in ("key", "value")
        )
        query = dense(x[i], own, "query")
        weights = softmax(np.einsum("hd,jhd->hj", query, keys) / math.sqrt(query.shape[1]))
        return np.einsum("hj,jhd,hdm->m", weights, values, own["output"])

    x = w["embedding"][nodes]
    for number in range(model.num_layers):
        own = under(w, f"block_{number}/messages/")
        x = x + np.array([message(i, norm(x, own), own) for i in range(len(x))])
        own = under(w, f"block_{number}/feed_forward/")
        x = x + relu(dense(norm(x, own), own, "input")) @ own["output"]
    return dense(norm(x, under(w, "head/")), w, "head/labels")
