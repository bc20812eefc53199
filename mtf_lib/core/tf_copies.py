"""Copies a computation from one TensorFlow graph into another."""

from collections.abc import Mapping

from mtf_lib.compat.tensorflow import tf, tf1


def definition_of(x: tf.Tensor) -> tf1.GraphDef:
    """Only the operations that `x` needs."""
    return tf1.graph_util.extract_sub_graph(x.graph.as_graph_def(), [x.op.name])


def copied(x: tf.Tensor, given: Mapping[str, tf.Tensor]) -> tf.Tensor:
    """`x` in the current graph, with other values for the operations that `given` names."""
    definition = definition_of(x)
    for node in definition.node:
        if node.name in given:
            # It is copied too, and XLA in TensorFlow 2.20 refuses even an unused placeholder.
            dtype = given[node.name].dtype
            unused = {
                "dtype": tf1.AttrValue(type=dtype.as_datatype_enum),
                "value": tf1.AttrValue(tensor=tf.make_tensor_proto(0, dtype)),
            }
            node.CopyFrom(tf1.NodeDef(name=node.name, op="Const", attr=unused))
    (copy,) = tf.import_graph_def(definition, {f"{k}:0": v for k, v in given.items()}, [x.name])
    return copy
