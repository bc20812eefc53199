"""Inputs and helpers for the tests of expert layers."""

import numpy as np

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.random import RandomStream
from mtf_lib.core.variables import scoped_name
from mtf_lib.layers.context import Context
from mtf_lib.moe.experts import Experts
from mtf_lib.moe.layer import MixtureOfExperts
from tests.meshes import ROWS, normal

X = normal(4, 8, 8)
X[0, 2] = 0  # Ties between experts,
X[1, :5] = X[1, 0]  # and between tokens, more of them than an expert has slots.
INPUTS = {"x": ("batch length d_model", X), **ROWS}


def moe(router, **settings):
    usual = {"num_experts": 4, "experts": Experts(6), "min_capacity": 2, "group_size": 32}
    return MixtureOfExperts(router=router, **usual | {"capacity_factor": 0.75} | settings)


class Recording(RandomStream):
    def __init__(self, mesh):
        super().__init__(mtf.constant(mesh, 7, dtype=tf.int32))
        self.draws = {}

    def __getattribute__(self, name):
        method = super().__getattribute__(name)
        if name not in ("uniform", "normal", "gumbel", "bernoulli"):
            return method

        def record(label, *arguments):
            value = method(label, *arguments)
            if "router" in scoped_name(""):
                self.draws[f"draw/{label}"] = value
            return value

        return record


def observed(layer, training=True):
    """The layer's output and report, and what its router drew and decided, token by token."""

    def fn(x, segment, position):
        def context():
            return Context.of_rows(segment, position, Recording(x.mesh) if training else None)

        output, again = layer(x, context()), context()
        _, request, routing = layer.route(x, again)
        decided = {"expert": routing.expert, "gate": routing.gate, "served": routing.served}
        decided |= again.random.draws if training else {}
        tokens, groups = mtf.Dimension("tokens", X[..., 0].size), request.is_real.shape
        found = {k: mtf.reshape(y, [tokens, *(y.shape - groups)]) for k, y in decided.items()}
        report = output.report
        found |= {**report.losses, **report.metrics}
        found |= {f"new/{name}": y for name, y in report.updates.items()}
        # The auxiliary losses reach the gradients through "y".
        return found | {"output": output.value, "y": sum(report.losses.values(), output.value)}

    return fn


def served_lists(found):
    columns = zip(found["expert"], found["gate"], found["served"], strict=True)
    return [list(zip(expert[ok], gate[ok], strict=True)) for expert, gate, ok in columns]


def gate_matrix(served, experts):
    gates = np.zeros((len(served), experts))
    for token, choices in enumerate(served):
        for expert, gate in choices:
            gates[token, expert] += gate
    return gates
