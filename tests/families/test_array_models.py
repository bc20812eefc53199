"""The models of genes and of graphs, split over a mesh, against their oracles."""

import numpy as np
import pytest

from mtf_lib import mtf, parts
from mtf_lib.interfaces.loss import MaskedBatch
from tests.families import oracles
from tests.families.checks import check_against
from tests.formulas import log_softmax

pytestmark = pytest.mark.slow


def test_gene_expression_has_the_poisson_loss_of_its_rates():
    model = parts.GeneExpression(num_bins=4, num_tracks=2, d_model=4, window=4, num_layers=2)
    random = np.random.default_rng(0)
    bases = random.integers(5, size=(2, 512), dtype=np.int32)
    counts = np.float32(random.poisson(2, (2, 4, 2)))

    def formula(weights):
        z = np.array([oracles.gene_expression(model, weights, x) for x in bases])
        return np.mean(np.exp(z) - counts * z)

    def total(**batch):
        real = mtf.greater(mtf.reduce_sum(batch["bases"], output_shape=batch["bases"].shape[:1]), 0)
        return (
            model.default_objective().losses(model, MaskedBatch(batch, real), None, {}).mean.value
        )

    inputs = {"bases": ("batch length", bases), "counts": ("batch length tracks", counts)}
    check_against(formula, total, inputs, "batch:batch,length:model")


@pytest.mark.parametrize("messages", ["attention", "dense"])
def test_messages_follow_the_edges_however_the_nodes_are_numbered(messages):
    sizes = {"num_nodes": 6, "edge_types": 2, "num_classes": 3, "d_model": 8, "num_heads": 2}
    model = parts.MessagePassing(num_layers=2, messages=messages, **sizes)
    random = np.random.default_rng(0)
    nodes = random.integers(2, size=(2, 6), dtype=np.int32)
    edges = random.integers(-3, 3, size=(2, 6, 6), dtype=np.int32).clip(0)
    edges[0, 0] = 0
    labels = random.integers(-1, 3, size=(2, 6), dtype=np.int32)
    order = random.permutation(6)

    def formula(weights):
        total = 0
        for x, links, true in zip(
            nodes[:, order], edges[:, order][..., order], labels[:, order], strict=True
        ):
            log_p = log_softmax(oracles.message_passing(model, weights, x, links))
            total -= log_p[range(6), true][true >= 0].mean()
        return total

    inputs = {"nodes": ("batch nodes", nodes), "labels": ("batch nodes", labels)}
    inputs["edges"] = "batch nodes neighbours", edges
    layout = f"nodes:batch,{'heads' if messages == 'attention' else 'd_ff'}:model"
    check_against(formula, lambda **x: mtf.reduce_sum(model.loss(x, False)["loss"]), inputs, layout)
