"""Labelling the nodes of a graph by passing messages along its edges (Gilmer et al., 2017)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.rows import take_along
from mtf_lib.core.variables import Constant, Normal, scope, weight
from mtf_lib.layers.attention.areas import attention_weights
from mtf_lib.layers.linear import linear
from mtf_lib.layers.norms import LayerNorm
from mtf_lib.models.bases.array_model import Model
from mtf_lib.system.settings import Count, OneOf, Settings, Whole


@dataclass(frozen=True, kw_only=True)
class MessagePassing(Settings, Model):
    """Each layer adds to a node the messages from its neighbours, and then a feed-forward term.

    `nodes` has each node's type. `edges[i, j]` is the type, from 1, of the edge by which i hears j,
    or 0 for none. `labels` has each node's class, or -1 where it has none.

    Attributes:
        num_nodes: The nodes of each graph.
        node_types: The kinds of node in the data.
        edge_types: The kinds of edge in the data.
        num_classes: The labels that a node can get.
        messages: With 'attention', each type of edge has its own keys and values, and a node's
            softmax covers its neighbours. With 'dense', a small network makes each type's matrix.
    """

    num_nodes: Count = 32
    node_types: Count = 2
    edge_types: Count = 1
    num_classes: Count = 2
    d_model: Count = 64
    num_heads: Count = 4
    num_layers: Annotated[int, Whole(most=4096)] = 3
    messages: Annotated[str, OneOf("attention", "dense")] = "attention"

    @property
    def inputs(self) -> Mapping[str, tuple[Any, ...]]:  # type: ignore[override]
        """The arrays of one graph."""
        nodes = f"nodes:{self.num_nodes}"
        edges = f"{nodes},neighbours:{self.num_nodes}"
        return {
            "nodes": (nodes, "int32", range(self.node_types)),
            "edges": (edges, "int32", range(self.edge_types + 1)),
            "labels": (nodes, "int32", range(-1, self.num_classes)),
        }

    def _attended(self, x: mtf.Tensor, others: mtf.Tensor, edges: mtf.Tensor) -> mtf.Tensor:
        """Each node's attention to its neighbours. One that has none reads zeros."""
        batch, nodes, neighbours, types = edges.shape
        d_model = x.shape[-1]
        heads = mtf.Dimension("heads", self.num_heads)
        d_kv = mtf.Dimension("d_kv", max(self.d_model // self.num_heads, 1))
        query = linear(x, "query", [d_model], [heads, d_kv]) * d_kv.size**-0.5
        key = linear(others, "key", [d_model], [types, heads, d_kv])
        value = linear(others, "value", [d_model], [types, heads, d_kv])
        by_type = mtf.einsum([query, key], [batch, nodes, heads, neighbours, types])
        logits = mtf.reduce_sum(by_type * edges, reduced_dim=types)
        weights = attention_weights(
            logits, mtf.greater(mtf.reduce_sum(edges, reduced_dim=types), 0)
        )
        attended = mtf.einsum([weights * edges, value], query.shape)
        return linear(attended, "output", [heads, d_kv], [d_model])

    def _summed(self, x: mtf.Tensor, others: mtf.Tensor, edges: mtf.Tensor) -> mtf.Tensor:
        """The sum over a node's neighbours of each one's features times its edge's matrix."""
        batch, nodes, _, types = edges.shape
        d_model = x.shape[-1]
        hidden = mtf.Dimension("_edge_features", self.d_model)
        outputs = mtf.Dimension("_outputs", self.d_model)
        features = mtf.relu(
            weight(x.mesh, "edge_embedding", [types, hidden], Normal(1.0), use="table")
        )
        gain = (self.d_model * self.num_nodes) ** -0.5  # A node may hear all the others.
        matrices = linear(features, "matrices", [hidden], [d_model, outputs], gain=gain)
        heard = mtf.einsum([edges, others], [batch, nodes, types, d_model])
        total = mtf.reshape(mtf.einsum([heard, matrices], [batch, nodes, outputs]), x.shape)
        return total + weight(x.mesh, "bias", [d_model], Constant(0))

    def _logits(self, batch: Mapping[str, mtf.Tensor]) -> mtf.Tensor:
        d_model = mtf.Dimension("d_model", self.d_model)
        d_ff = mtf.Dimension("d_ff", 2 * self.d_model)
        types = mtf.Dimension("_node_types", self.node_types)
        table = weight(batch["nodes"].mesh, "embedding", [types, d_model], Normal(1.0), use="table")
        x = take_along(table, types, batch["nodes"])
        edges = mtf.one_hot(batch["edges"] - 1, mtf.Dimension("_edge_types", self.edge_types))
        messages = self._attended if self.messages == "attention" else self._summed
        for number in range(self.num_layers):
            with scope(f"block_{number}/messages"):
                y = LayerNorm()(x)
                x += messages(y, mtf.rename_dimension(y, "nodes", "neighbours"), edges)
            with scope(f"block_{number}/feed_forward"):
                y = mtf.relu(linear(LayerNorm()(x), "input", [d_model], [d_ff], use_bias=True))
                x += linear(y, "output", [d_ff], [d_model])
        with scope("head"):
            classes = mtf.Dimension("labels", self.num_classes)
            return linear(
                LayerNorm()(x), "labels", [d_model], [classes], use_bias=True, gives_logits=True
            )

    def loss(self, batch: Mapping[str, mtf.Tensor], training: bool) -> Mapping[str, mtf.Tensor]:
        """Each graph's mean cross-entropy and accuracy, over its nodes that have a label."""
        logits = self._logits(batch)
        graphs, _, classes = logits.shape
        true = mtf.one_hot(batch["labels"], classes)
        count = mtf.maximum(mtf.reduce_sum(true, output_shape=[graphs]), 1.0)
        # A tie counts as wrong.
        own = mtf.reduce_sum(logits * true, reduced_dim=classes)
        rivals = mtf.to_float(mtf.greater_equal(logits, own)) * (1 - true)
        is_likeliest = mtf.to_float(mtf.equal(mtf.reduce_sum(rivals, reduced_dim=classes), 0))
        each = {"loss": -mtf.log_softmax(logits, classes), "accuracy": is_likeliest}
        return {
            name: mtf.reduce_sum(x * true, output_shape=[graphs]) / count
            for name, x in each.items()
        }

    def predict(self, batch: Mapping[str, mtf.Tensor]) -> Mapping[str, mtf.Tensor]:
        """Each node's probability of each class."""
        logits = self._logits(batch)
        return {"probabilities": mtf.softmax(logits, logits.shape[-1])}
