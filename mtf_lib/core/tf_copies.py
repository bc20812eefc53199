"""Copies a computation from one TensorFlow graph into another."""

from collections.abc import Mapping

from mtf_lib.compat.tensorflow import tf, tf1


def definition_of(x: tf.Tensor) -> tf1.GraphDef:
    """The part of a tensor's graph that computes it."""
    return tf1.graph_util.extract_sub_graph(x.graph.as_graph_def(), [x.op.name])


def _zero_node(name: str, dtype: tf.DType) -> tf1.NodeDef:
    """The definition of a constant scalar 0."""
    attributes = {
        "dtype": tf1.AttrValue(type=dtype.as_datatype_enum),
        "value": tf1.AttrValue(tensor=tf.make_tensor_proto(0, dtype)),
    }
    return tf1.NodeDef(name=name, op="Const", attr=attributes)


def copy_to_current_graph(x: tf.Tensor, replacements: Mapping[str, tf.Tensor]) -> tf.Tensor:
    """Copies the computation of `x` from its own graph to the default one; returns the copy.

    `replacements` maps the names of operations to the tensors to use in place of their outputs.
    """
    definition = definition_of(x)
    for node in definition.node:
        if node.name in replacements:
            # It is copied too, and XLA in TensorFlow 2.20 refuses even an unused placeholder.
            node.CopyFrom(_zero_node(node.name, replacements[node.name].dtype))
    input_map = {f"{name}:0": value for name, value in replacements.items()}
    (copy,) = tf.import_graph_def(definition, input_map, [x.name])
    return copy
