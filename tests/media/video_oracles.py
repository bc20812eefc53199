"""The models of video in float64, for a training pass that is fed its own predictions.

Each takes the model, its weights `w`, the `frames` from 0 to 1 as [time, batch, ...], one-hot
`actions` likewise, and the noise that was drawn, which is the same at every frame. It yields each
predicted frame's error and penalty, for every clip.
"""

import numpy as np
from scipy.ndimage import correlate

from tests.families.image_oracles import conv
from tests.families.oracles import dense, lstm_step, relu
from tests.formulas import log_softmax, norm, sigmoid, softmax, under


def joined(*parts):
    return np.concatenate(parts, -1)


def flat(x):
    return x.reshape(len(x), -1)


def squared_error(x, y):
    return flat((x - y) ** 2).mean(1)


def modulated(x, w, name, by):
    gate, shift = (dense(by, w, f"{name}/{part}") for part in ("gate", "shift"))
    shape = (len(x), *[1] * (x.ndim - 2), -1)
    return x * sigmoid(gate).reshape(shape) + shift.reshape(shape)


def conv_lstm(x, state, w, name, channels):
    cell, hidden = state or [np.zeros((*x.shape[:3], channels))] * 2
    i, j, f, o = np.moveaxis(conv(joined(x, hidden), w, name).reshape(*cell.shape, 4), -1, 0)
    cell = sigmoid(f + 1) * cell + sigmoid(i) * np.tanh(j)
    return cell, sigmoid(o) * np.tanh(cell)


def lstm(x, state, w, units, layers=1):
    """`lstm_step` for each row."""
    state = state or [[(np.zeros(units),) * 2] * layers] * len(x)
    steps = [lstm_step(*row, w) for row in zip(x, state, strict=True)]
    outputs, states = zip(*steps, strict=True)
    return np.array(outputs), states


def gaussian(latent, w, seen, noise):
    x = conv(seen, w, "input")
    while x.shape[1] > 4:
        own = under(w, f"at_{x.shape[1]}_by_{x.shape[2]}/")
        x = conv(relu(norm(x, own)), own, "kernel", 2)
    mean, log_variance = (dense(flat(relu(x)), w, name) for name in ("mean", "log_variance"))
    divergence = (mean**2 + np.exp(log_variance) - 1 - log_variance).sum(1) / 2
    return mean + noise * np.exp(log_variance / 2), divergence * latent.kl_weight


def basic(model, w, frames, actions, drawn):
    def layer(x, name, *arguments):
        return norm(relu(conv(x, w, f"{name}/kernel", *arguments)), under(w, f"{name}/"))

    states, fed = [None] * 2 * bool(model.memory), list(frames[: model.input_frames])
    for t in range(model.input_frames, len(frames)):
        given = np.array([*fed[-model.input_frames :], frames[t]]) * 2 - 1
        x = conv(joined(*given[:-1]), w, "input") + w["row"][:, None] + w["column"]
        skips, penalty = [], 0
        for number in range(model.halvings):
            skips.append(x)
            x = layer(x, f"halving_{number}", 2)
        x = modulated(x, w, "action", actions[t - 1])
        if model.latent:
            z, penalty = gaussian(
                model.latent, under(w, "latent/"), joined(*given), *drawn["noise"]
            )
            x = modulated(x, w, "latent", z)
        for number in range(model.middle_layers):
            x = x + layer(x, f"middle_{number}")
        for number, state in enumerate(states):
            states[number] = conv_lstm(x, state, w, f"memory_{number}", model.memory.channels)
            x = x + conv(states[number][1], w, f"memory_{number}_output")
        for number in reversed(range(model.halvings)):
            x = layer(
                modulated(x, w, f"action_{number}", actions[t - 1]), f"doubling_{number}", 2, 1
            )
            x = layer(x + skips[number], f"joining_{number}")
        levels = np.rint(frames[t] * 255).astype(int)[..., None]
        logits = dense(x, w, "logits")
        fed.append(logits.argmax(-1) / 255)
        nats = -np.take_along_axis(log_softmax(logits), levels, -1)
        yield flat(np.maximum(nats - model.loss_cutoff, 0)).mean(1), penalty


def blended(model, w, last, action, z, cells):
    """SV2P's next frame. It updates `cells`."""

    def cell(x, number):
        own = under(w, f"cell_{number}/")
        cells[number] = conv_lstm(x, cells[number], own, "gates", model.channels[number])
        return norm(cells[number][1], own)

    full = last * 2 - 1
    half = cell(cell(conv(full, w, "cell_0/halving", 2), 0), 1)
    quarter = cell(cell(conv(half, w, "cell_2/halving", 2), 2), 3)
    x = modulated(conv(quarter, w, "cell_4/halving", 2), w, "cell_4/action", action)
    middle = cell(modulated(x, w, "cell_4/latent", z), 4)
    x = cell(joined(conv(middle, w, "cell_5/doubling", 2, True), quarter), 5)
    x = cell(joined(conv(x, w, "cell_6/doubling", 2, True), half), 6)
    x = joined(relu(conv(x, w, "doubling", 2, True)), full)
    kernels = np.logaddexp(0, dense(flat(middle), w, "kernels"))
    moved = [
        [correlate(frame, k[..., None] / k.sum(), mode="constant") for k in own]
        for frame, own in zip(last, kernels, strict=True)
    ]
    layers = np.stack([last, sigmoid(conv(x, w, "drawn")), *np.swapaxes(moved, 0, 1)], -1)
    return (layers * softmax(conv(x, w, "masks"))[..., None, :]).sum(-1)


def last_fed(model, frames, t, predicted):
    return frames[t - 1] if t <= model.input_frames else predicted


def sv2p(model, w, frames, actions, drawn):
    z, penalty = gaussian(model.latent, under(w, "latent/"), joined(*frames), *drawn["noise"])
    cells, frame = [None] * 7, None
    for t in range(1, len(frames)):
        frame = blended(model, w, last_fed(model, frames, t, frame), actions[t - 1], z, cells)
        yield squared_error(frame, frames[t]), penalty


def savp(model, w, frames, actions, drawn):
    cells, frame = [None] * 7, None
    for t in range(1, len(frames)):
        last = last_fed(model, frames, t, frame)
        pair = joined(last, frames[t])
        z, penalty = gaussian(model.latent, under(w, "latent/"), pair, *drawn["noise"])
        frame = blended(model, w, last, actions[t - 1], z, cells)
        yield flat(abs(frame - frames[t])).mean(1), penalty


def leaky(x, w, name):
    x = norm(x, under(w, f"{name}_norm/"))
    return np.maximum(x, 0.2 * x)


def encoded(coder, w, frame):
    skips = [frame * 2 - 1]
    for name in (f"encoder/halving_{number}" for number in range(coder.halvings)):
        skips.append(leaky(conv(skips[-1], w, name, 2), w, name))
    return np.tanh(dense(flat(skips[-1]), w, "encoder/code")), skips[1:]


def decoded(w, code, skips):
    x = dense(code, w, "decoder/grid").reshape(skips[-1].shape)
    for number in reversed(range(len(skips))):
        name = f"decoder/doubling_{number}"
        x = conv(joined(leaky(x, w, name), skips[number]), w, name, 2, True)
    return sigmoid(x)


def emily(model, w, frames, actions, drawn):
    states = dict.fromkeys(["posterior", "prior", "next"])

    def read(name, x):
        own = under(w, f"{name}/")
        y, states[name] = lstm(x, states[name], own, model.units, 1 + (name == "next"))
        return dense(y, own, "output")

    codes, skips = zip(*(encoded(model.coder, w, x) for x in frames), strict=True)
    frame = None
    for t in range(1, len(frames)):
        code, _ = encoded(model.coder, w, last_fed(model, frames, t, frame))
        code = modulated(code, w, "action", actions[t - 1])
        mean, log_variance = read("posterior", codes[t]).swapaxes(0, 1)
        prior_mean, prior_log_variance = read("prior", code).swapaxes(0, 1)
        spread = (np.exp(log_variance) + (mean - prior_mean) ** 2) / np.exp(prior_log_variance)
        divergence = (prior_log_variance - log_variance + spread - 1).sum(1) / 2
        z = mean + drawn["latent"][0] * np.exp(log_variance / 2)
        predicted = np.tanh(read("next", joined(code, z)))
        frame = decoded(w, predicted, skips[min(t, model.input_frames) - 1])
        yield squared_error(frame, frames[t]), divergence * model.kl_weight


def epva(model, w, frames, actions, drawn):
    codes, skips = zip(*(encoded(model.coder, w, x) for x in frames), strict=True)
    own, state, code = under(w, "next/"), None, None
    for t in range(1, len(frames)):
        code = codes[t - 1] if t <= model.input_frames else code
        y, state = lstm(modulated(code, own, "action", actions[t - 1]), state, own, model.units)
        code = np.tanh(dense(y, own, "output"))
        analogy = relu(dense(joined(codes[0], code - codes[0]), w, "analogy"))
        penalty = squared_error(code, codes[t]) * model.code_weight
        yield squared_error(decoded(w, analogy, skips[0]), frames[t]), penalty
