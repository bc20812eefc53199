"""Trains workload W with unmodified mesh-tensorflow, in an environment of its own."""

import os

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
os.environ["NO_GCE_CHECK"] = "True"

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf
import workload as w
from mesh_tensorflow.transformer import moe, transformer, transformer_layers


def main() -> None:
    options = w.options()
    dtype = mtf.VariableDType(tf.float32, tf.float32, tf.as_dtype(options.dtype))
    tf.logging.set_verbosity(tf.logging.ERROR)
    tf.disable_v2_behavior()

    layers = []
    for number in range(w.LAYERS):
        attention = transformer_layers.SelfAttention(num_heads=w.HEADS, key_value_size=w.D_KV)
        attention.set_name(f"attention_{number}")
        feed_forward = transformer_layers.DenseReluDense(hidden_size=w.D_FF)
        if options.experts:
            feed_forward = moe.MoE1D(options.experts, hidden_size=w.D_FF, moe_gating="switch")
        feed_forward.set_name(f"feed_forward_{number}")
        layers += [attention, feed_forward]
    model = transformer.Unitransformer(
        transformer.LayerStack(layers, dropout_rate=0.0, norm_epsilon=1e-6),
        d_model=w.D_MODEL,
        input_vocab_size=w.VOCAB,
        output_vocab_size=w.VOCAB,
        autoregressive=True,
        max_length=w.LENGTH,
        shared_embedding_and_softmax_weights=True,
        z_loss=0.0,
        layout=[],
        mesh_shape=[],
    )

    graph = mtf.Graph()
    mesh = mtf.Mesh(graph, "mesh")
    fed = tf.placeholder(tf.int32, [w.ROWS, w.LENGTH])
    batch, length = mtf.Dimension("batch", w.ROWS), mtf.Dimension("length", w.LENGTH)
    targets = mtf.import_tf_tensor(mesh, fed, [batch, length])
    inputs = mtf.shift(targets, 1, length, wrap=False)
    # Its expert layer fails without segment ids.
    segments = mtf.ones_like(targets) if options.experts else None
    _, loss = model.call_simple(
        inputs, targets, compute_loss=True, variable_dtype=dtype, sequence_id=segments
    )
    weights = graph.trainable_variables
    gradients = mtf.gradients([loss], [weight.outputs[0] for weight in weights])
    updates = mtf.optimize.AdafactorOptimizer().apply_grads(gradients, weights)

    lowering = mtf.Lowering(graph, {mesh: mtf.placement_mesh_impl.PlacementMeshImpl([], [], [""])})
    train = [lowering.lowered_operation(update) for update in updates]
    train.append(tf.assign_add(tf.train.get_or_create_global_step(), 1))
    fetches, feed = [lowering.export_to_tf_tensor(loss), train], {fed: w.targets()}
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        session.run(lowering.copy_masters_to_slices())
        w.serve(sum(x.size for x in weights), lambda: float(session.run(fetches, feed)[0]))


if __name__ == "__main__":
    main()
