"""The families of images in float64, by NumPy and TensorFlow's own convolutions.

`w` holds a model's weights, and `x` a batch of images.
"""

import math

import numpy as np

from mtf_lib.compat.tensorflow import tf
from tests.families.oracles import dense, relu
from tests.formulas import log_softmax, norm, sigmoid, under


def conv(x, w, name, stride=1, transposed=False):
    kernel = w[name]
    if f"{name}_depthwise" in w:
        depthwise = w[f"{name}_depthwise"].transpose(0, 1, 3, 2)
        y = tf.nn.separable_conv2d(x, depthwise, kernel, [1, stride, stride, 1], "SAME")
    elif transposed:
        shape = [len(x), x.shape[1] * stride, x.shape[2] * stride, kernel.shape[-1]]
        y = tf.nn.conv2d_transpose(x, kernel.transpose(0, 1, 3, 2), shape, stride)
    else:
        y = tf.nn.conv2d(x, kernel, stride, "SAME")
    return y.numpy() + w.get(f"{name}_bias", 0)


def pool(x):
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=-np.inf)
    return np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))[:, ::2, ::2].max((4, 5))


def batch_norm(x, w, name):
    axes = tuple(range(x.ndim - 1))
    return (x - x.mean(axes)) / np.sqrt(x.var(axes) + 1e-5) * w[f"{name}/scale"] + w[f"{name}/bias"]


def fully_connected(model, w, x, draws):
    x = x.reshape(len(x), -1)
    for number in range(model.num_layers):
        matrix = w[f"layer_{number}"]
        x = relu(x @ matrix.reshape(-1, matrix.shape[-1]) + w[f"layer_{number}_bias"])
    return x


def xception(model, w, x, draws):
    def unit(x, name, stride=1):
        return norm(conv(x, w, f"{name}/kernel", stride), under(w, f"{name}/"))

    def halving(x, name):
        y = unit(relu(unit(relu(x), f"{name}/first")), f"{name}/second")
        return pool(y) + unit(relu(x), f"{name}/shortcut", 2)

    if x.shape[1] > 200:
        x = unit(relu(unit(x, "entry/first", 2)), "entry/second")
        for number in range(3):
            x = halving(x, f"entry/halving_{number}")
    else:
        x = unit(x, "entry")
    for block in range(model.num_layers):
        y = x
        for number in range(3):
            y = unit(relu(y), f"block_{block}/unit_{number}")
        x = norm(x + y, under(w, f"block_{block}/"))
    return relu(halving(x, "exit")).mean((1, 2))


def shake_shake(model, w, x, draws, fixed):
    """Its value has the forward shares, and its slopes at `fixed` the backward ones."""

    def unit(x, w, name, stride=1):
        return batch_norm(conv(x, w, f"{name}/kernel", stride), w, name)

    def branches(x, w, stride):
        first, second = (
            unit(relu(unit(relu(x), w, f"{name}/layer_0", stride)), w, f"{name}/layer_1")
            for name in ("first", "second")
        )
        return unit(relu(x), w, "shortcut", stride), first, second

    x, still = unit(x, w, "stem"), unit(x, fixed, "stem")
    for stage in range(3):
        alpha, beta = (
            draws[f"{k}_share"][stage][:, None, None, None] for k in ("forward", "backward")
        )
        scope, stride = f"stage_{stage}/block_0/", 2 if stage else 1
        skip, a, b = branches(x, under(w, scope), stride)
        skip_0, a_0, b_0 = branches(still, under(fixed, scope), stride)
        still = skip_0 + alpha * a_0 + (1 - alpha) * b_0
        x = still + (skip - skip_0) + beta * (a - a_0) + (1 - beta) * (b - b_0)
    return relu(x).mean((1, 2))


def revnet(model, w, x, draws):
    def function(x, name, stride=1):
        for number, own in enumerate((1, stride, 1) if model.bottleneck else (stride, 1)):
            layer = f"{name}/layer_{number}"
            x = conv(relu(batch_norm(x, w, layer)), w, f"{layer}/kernel", own)
        return x

    a, b = (conv(x, w, f"stem_{n}", 1 if model.stem == "cifar" else 2) for n in range(2))
    if model.stem == "imagenet":
        a, b = pool(a), pool(b)
    for number, blocks in enumerate(model.stage_blocks):
        stage, stride = f"stage_{number}", 2 if number else 1
        a = conv(a, w, f"{stage}/opening/shortcut_0", stride) + function(
            b, f"{stage}/opening/f", stride
        )
        b = conv(b, w, f"{stage}/opening/shortcut_1", stride) + function(a, f"{stage}/opening/g")
        for block in range(blocks):
            a = a + function(b, f"{stage}/block_{block}/f")
            b = b + function(a, f"{stage}/block_{block}/g")
    return relu(batch_norm(np.concatenate([a, b], -1), w, "final")).mean((1, 2))


def vision_transformer(model, w, x, draws):
    patches = conv(x, w, "patches", model.patch_size).reshape(len(x), -1, model.d_model)
    first = np.broadcast_to(w["class_token"], (len(x), 1, model.d_model))
    x = np.concatenate([first, patches], 1) + w["positions"]
    block = under(w, "encoder/block_0/attention/")
    y = norm(x, under(block, "norm/"))
    query, key, value = (dense(y, block, name) for name in ("query", "key", "value"))
    shares = np.exp(log_softmax(np.einsum("bqhd,bkhd->bhqk", query, key)))
    x = x + np.einsum("bhqk,bkhd,hdm->bqm", shares, value, block["output"])
    return norm(x, under(w, "encoder/final_norm/"))[:, 0]


def _level(x, w, **shape):
    x = norm(relu(conv(x, w, "kernel", **shape)), w)
    if block := under(w, "block_0/"):
        x = norm(x + conv(relu(conv(x, block, "first")), block, "second"), block)
    return x


def encoded(x, w, levels):
    x = conv(x, w, "encoder/input")
    for level in levels:
        x = _level(x, under(w, f"encoder/level_{level}/"), stride=2)
    return x


def decoded(x, w, levels):
    x = _level(x, under(w, "decoder/input/"))
    for level in reversed(levels):
        x = _level(x, under(w, f"decoder/level_{level}/"), stride=2, transposed=True)
    return x


def pixel_log_probabilities(hidden, image, w):
    """Of every level of each value: [batch, values, 256]."""
    if "window" not in w:
        return log_softmax(dense(hidden, w, "output")).reshape(len(image), -1, 256)
    values = image.reshape(len(image), -1)
    x = dense(hidden, w, "colors").reshape(*values.shape, -1)
    for back, matrix in enumerate(w["window"], 1):
        x[:, back:] += w["embedding"][values[:, :-back]] @ matrix
    return log_softmax(dense(relu(x), w, "output"))


def pixel_nats(hidden, image, w):
    log_p = pixel_log_probabilities(hidden, image, w)
    return -np.take_along_axis(log_p, image.reshape(len(image), -1, 1), -1).sum()


def generator(model, w, noise):
    def activated(x, name):
        x = batch_norm(x, w, f"generator/{name}_norm")
        return np.maximum(x, 0.2 * x)

    x = dense(activated(dense(noise, w, "generator/hidden"), "hidden"), w, "generator/grid")
    for name in (f"doubling_{number}" for number in range(model.halvings)):
        x = conv(activated(x, name), w, f"generator/{name}", 2, transposed=True)
    return np.tanh(x)


def critic(model, w, x):
    for number in range(model.halvings):
        x = conv(x, w, f"critic/halving_{number}", 2)
        x = batch_norm(x, w, f"critic/halving_{number}_norm") if number else x
        x = np.maximum(x, 0.2 * x)
    x = batch_norm(dense(x.reshape(len(x), -1), w, "critic/hidden"), w, "critic/hidden_norm")
    return np.maximum(x, 0.2 * x)


def flow_step(x, w, network):
    size = x.shape[-1]
    stddev = np.exp(w["actnorm/log_stddev"])
    x = ((x - w["actnorm/mean"]) / stddev + w["actnorm/bias"]) * np.exp(w["actnorm/log_scale"])
    middles = np.arange(size) + 0.5
    rotation = np.cos(np.outer(middles, middles) * math.pi / size) * math.sqrt(2 / size)
    triangles = w["mixing/triangles"]
    x = (
        x
        @ (np.sign(w["mixing/signs"])[:, None] * rotation)
        @ (np.tril(triangles, -1) + np.eye(size))
    )
    kept, changed = np.split(
        x @ (np.triu(triangles, 1) + np.diag(np.exp(w["mixing/log_scale"]))), 2, -1
    )
    shift, gate = np.split(network(kept, under(w, "coupling/")), 2, -1)
    return np.concatenate([kept, (changed + shift) * sigmoid(gate + 2)], -1)


def glow(model, w, x):
    """Each image's latents, as one vector."""

    def network(x, w):
        return conv(relu(conv(relu(conv(x, w, "input")), w, "hidden")), w, "output")

    latents = []
    for level in range(model.num_levels):
        x = tf.nn.space_to_depth(x, 2).numpy()
        for number in range(model.level_steps):
            x = flow_step(x, under(w, f"level_{level}/step_{number}/"), network)
        z, prior = x, w[f"level_{level}/prior"]
        if level < model.num_levels - 1:
            x, z = np.split(x, 2, -1)
            prior = conv(x, w, f"level_{level}/prior")
        mean, log_stddev = np.split(prior, 2, -1)
        latents.append(((z - mean) / np.exp(log_stddev)).reshape(len(z), -1))
    return np.concatenate(latents, 1)


def log_determinant(fn, x):
    """Of the full Jacobian of `fn`, which maps a batch to a batch, at the one example `x`."""
    nudges = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    return np.linalg.slogdet((fn(x + nudges) - fn(x - nudges)).reshape(x.size, -1) / 2e-6)[1]
