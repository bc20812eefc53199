"""Small programs that together call each public operation and layer of `mesh_tensorflow`.

Each takes the tensors of INPUTS as attributes, and returns a list of results.
"""

import numpy as np

from mtf_lib.compat.tensorflow import mtf, tf
from tests.meshes import normal

layers = mtf.layers
INPUTS = {
    "x": ("batch length io", normal(2, 4, 6)),
    "ids": ("batch length", np.array([[1, 3, 2, 0], [5, 2, 4, 1]])),
    "image": ("batch down across h w io", normal(2, 2, 2, 4, 4, 6, seed=1)),
}
BATCH, LENGTH, IO = map(mtf.Dimension, ["batch", "length", "io"], [2, 4, 6])
HEADS, KV, HIDDEN, VOCAB = map(mtf.Dimension, ["heads", "kv", "hidden", "vocab"], [2, 3, 4, 6])
DOWN, ACROSS = mtf.Dimension("down", 2), mtf.Dimension("across", 2)
FLOATS = mtf.VariableDType(tf.float32)
CASES = {}


def case(layout="batch:a,io:b", random=False):
    """`layout` is for the mesh a:2,b:2."""

    def register(fn):
        CASES[fn.__name__] = fn, layout, random
        return fn

    return register


@case()
def elementwise(t):
    plain = "identity sin cos square exp sigmoid tanh negative swish gelu elu selu softplus relu"
    plain += " squared_relu leaky_relu abs sign stop_gradient zeros_like ones_like"
    found = [getattr(mtf, name)(t.x) for name in plain.split()]
    positive = mtf.square(t.x) + 1
    found += [fn(positive) for fn in (mtf.sqrt, mtf.rsqrt, mtf.log, mtf.reciprocal)]
    found += [mtf.pow(positive, 1.5), t.x / positive - t.x * tf.constant(2.0)]
    found += [mtf.add_n([t.x, mtf.minimum(t.x, 0.2), mtf.maximum(t.x, -0.2)])]
    return [*found, mtf.to_float(mtf.to_bfloat16(mtf.to_float(t.ids))), mtf.to_int32(t.x)]


@case()
def comparisons(t):
    names = "less greater less_equal greater_equal equal not_equal floordiv mod"
    found = [getattr(mtf, name)(t.ids, 2) for name in names.split()]
    low, odd = mtf.less(t.x, 0), mtf.equal(mtf.mod(t.ids, 2), 1)
    found += [mtf.logical_and(low, odd), mtf.logical_or(low, mtf.logical_not(odd))]
    found += [mtf.reduce_all(low, reduced_dim=IO), mtf.reduce_any(low, reduced_dim=IO)]
    return [*found, mtf.where(low, t.x, -t.x)]


@case()
def reductions(t):
    sums = mtf.reduce_sum, mtf.reduce_mean, mtf.reduce_max, mtf.reduce_min, mtf.reduce_logsumexp
    others = mtf.softmax, mtf.log_softmax, mtf.argmax, mtf.cumsum, mtf.reduce_first
    found = [fn(t.x, reduced_dim=IO) for fn in sums] + [fn(t.x, IO) for fn in others]
    found += [*mtf.top_k(t.x, IO, mtf.Dimension("k", 2)), *mtf.top_1(t.x, IO)]
    found += [mtf.nth_largest_element(t.x, 1, IO), mtf.nth_smallest_element(t.x, 1, IO)]
    return [*found, mtf.matmul(t.x, mtf.rename_dimension(t.x, "length", "other"))]


@case()
def rearranging(t):
    found = [mtf.transpose(t.x, [IO, BATCH, LENGTH]), mtf.anonymize(t.x)]
    found += [mtf.reshape(t.x, "io:8,batch:6"), mtf.broadcast(t.ids, t.x.shape)]
    found += [*mtf.split(t.x, LENGTH, 2), mtf.concat([t.x, t.x], "length")]
    found += [mtf.stack(mtf.unstack(t.x, LENGTH)[::-1], "new"), mtf.pad(t.x, [1, 2], "length")]
    found += [mtf.slice(t.x, 1, 2, "length"), mtf.gather(t.x, t.ids, IO, t.ids.shape)]
    found += [mtf.shift(t.x, n, IO, wrap) for n, wrap in [(1, True), (-4, False)]]
    found += [mtf.dynamic_shift(t.x, t.ids, IO, wrap=True), mtf.one_hot(t.ids, IO)]
    found += [fn(t.x, IO, LENGTH, 5) for fn in (mtf.halo_exchange, mtf.left_halo_exchange)]
    return [*found, mtf.pool_tensor_1d(t.x, LENGTH), mtf.stride_tensor_1d(t.x, LENGTH)]


@case()
def sources(t):
    table, mesh = tf.reshape(tf.range(12.0), [2, 6]) ** 2, t.x.mesh
    found = [mtf.import_tf_tensor(mesh, table, [BATCH, IO]), mtf.range(mesh, IO, tf.float32)]
    found += [mtf.import_fully_replicated(mesh, table, [BATCH, IO]), mtf.ones(mesh, [IO])]
    w = mtf.get_variable(mesh, "w", [IO])
    found += [mtf.read_variable(w.operation) * t.x, mtf.depend(t.x, [w]), mtf.zeros(mesh, [IO])]
    total = mtf.reduce_sum(t.x)
    mtf.scalar_summary("total", total)
    return [*found, mtf.Print(total, [], "")]


@case("batch:a,hidden:b")
def custom_gradients(t):
    def net(x):
        return layers.dense(
            mtf.tanh(layers.dense(x, HIDDEN, [IO], name="a")), IO, [HIDDEN], name="b"
        )

    found = [mtf.recompute_grad(net, [t.x]), layers.clip_activation_gradient(t.x * 2, 1e9)]
    return [*found, *layers.reversible_half_residual_and_swap(t.x, None, t.x * 2, None, net)[::2]]


@case("batch:a,hidden:b")
def serialized(t):
    def loss(features):
        return {"loss": mtf.reduce_sum(mtf.square(layers.dense(features["x"], HIDDEN, [IO])))}

    x = mtf.stop_gradient(mtf.reshape(t.x, "batch:8,io:6"))
    gradients, outputs = mtf.serialize_training_step({"x": x}, loss, x.shape[0], 2)
    return [*map(mtf.stop_gradient, [*gradients, outputs["loss"]]), t.x]


@case("batch:a,hidden:b,vocab:b")
def dense_layers(t):
    found = [layers.dense_product(t.x, [IO], [HIDDEN], [None, "relu"]), layers.corr(t.x, IO)]
    found += [layers.dense_relu_dense(t.x, HIDDEN, False), layers.layer_norm(t.x, IO)]
    found += [layers.batch_norm(t.x, training, 0.9, name="norm")[0] for training in (True, False)]
    found += [layers.embedding(t.ids, VOCAB, IO, FLOATS), layers.weights_nonzero(t.ids)]
    logits = mtf.rename_dimension(t.x, "io", "vocab")
    found += [layers.softmax_cross_entropy_with_logits(logits, t.ids, VOCAB, z_loss=0.1)]
    return [*found, layers.sigmoid_cross_entropy_with_logits(t.x, mtf.ones_like(t.x))]


@case("down:a,across:b")
def convolutions(t):
    blocks = {"h_blocks_dim": DOWN, "w_blocks_dim": ACROSS}
    found = [layers.conv2d_with_blocks(t.image, HIDDEN, **blocks), layers.conv1d(t.x, HIDDEN)]
    found += [layers.conv2d_transpose_with_blocks(t.image, HIDDEN, **blocks)]
    found += [layers.separable_conv1d(t.x, HIDDEN), layers.max_pool2d(t.image)]
    return [*found, layers.avg_pool2d(t.image)]


@case("down:a,across:b")
def convolutions_in_3d(t):
    cube = mtf.reshape(t.image, "batch:2,down:2,across:2,d:2,h:2,w:4,io:6")
    blocks = {"d_blocks_dim": DOWN, "h_blocks_dim": ACROSS}
    found = [layers.conv3d_with_blocks(cube, HIDDEN, **blocks), layers.max_pool3d(cube)]
    found += [layers.conv3d_transpose_with_blocks(cube, HIDDEN, **blocks)]
    return [*found, layers.avg_pool3d(cube)]


@case("batch:a,heads:b")
def attention(t):
    mask = layers.attention_mask_autoregressive(mtf.range(t.x.mesh, LENGTH, tf.int32))
    mask += layers.attention_mask_ignore_padding(t.ids) * 1e-9
    mask += layers.attention_mask_same_segment(t.ids) * 1e-9
    found = [layers.multihead_attention(t.x, None, mask, KV, HEADS, False)]
    found += [layers.masked_local_attention_1d(t.x, KV, HEADS, False, window_size=2)]
    return [
        *found,
        layers.multihead_self_attention_memory_compressed(t.x, True, 2, KV, HEADS, False),
    ]


@case("batch:a,heads:b")
def incremental_attention(t):
    x, step = mtf.reduce_sum(t.x, reduced_dim=LENGTH), mtf.constant(t.x.mesh, 1, dtype=tf.int32)
    cache = mtf.reshape(t.x, [BATCH, HEADS, mtf.Dimension("memory_length", 4), KV])
    weights = layers.multihead_attention_params(x.mesh, HEADS, IO, KV, FLOATS)
    types = tf.float32, tf.float32
    return [
        *layers.multihead_self_attention_incremental(x, cache, cache, step, *types),
        *layers.masked_local_attention_1d_incremental(x, cache, cache, step, params=weights),
        layers.multihead_encdec_attention_incremental(
            x, weights[0], weights[3], cache, cache, None
        ),
    ]


@case("down:a,heads:b")
def spatial_attention(t):
    strip = mtf.reshape(t.x, "batch:2,down:2,w:2,io:6")
    return [
        layers.local_self_attention_spatial_blocks(strip, KV, HEADS, False, mask_right=True),
        layers.local_2d_self_attention_spatial_blocks(t.image, KV, HEADS, False),
    ]


@case("batch:a")
def decoding(t):
    def logits(step, ids, states):
        found = mtf.rename_dimension(mtf.gather(t.x, step, LENGTH), "io", "vocab")
        return mtf.broadcast(found, ids.shape - LENGTH + VOCAB), list(states)

    beams = mtf.zeros(t.x.mesh, [BATCH, mtf.Dimension("beam", 2), LENGTH], tf.int32)
    ids, _ = mtf.beam_search.beam_search(logits, beams, 0.6, [], layout="batch:a", mesh_shape="a:2")
    greedy = mtf.beam_search.greedy_decode(logits, mtf.zeros_like(t.ids), initial_states=[])
    return [ids, greedy, t.x]


@case(random=True)
def noise(t):
    found = [mtf.dropout(t.x, True, rate=0.5), layers.multiplicative_jitter(t.x)]
    found += [
        layers.annealed_dropout(t.x, True, 0, 10, 0.5),
        mtf.random_normal(t.x.mesh, t.x.shape),
    ]
    return [*found, mtf.sample_with_temperature(t.x, IO)]


@case("batch:a,hidden:b")
def assignments(t):
    w = [mtf.get_variable(t.x.mesh, name, [HIDDEN]) for name in "abc"]
    for assign, variable in zip([mtf.assign, mtf.assign_add, mtf.assign_sub], w, strict=True):
        assign(variable, variable * (assign is mtf.assign))
    return w
