import importlib
import sys
import types

import numpy as np
import pytest

from mtf_lib.compat.tensorflow import mtf, tf, tf1
from mtf_lib.moe.routers.switch import Switch
from mtf_lib.moe.routers.top_k import TopK
from tests.meshes import SEGMENT, compute
from tests.moe.layers import INPUTS, X, moe, observed


@pytest.fixture
def upstream(monkeypatch):
    """Its `moe` module as it is, without the rest of its package, which no longer imports."""
    package = types.ModuleType("mesh_tensorflow.transformer")
    package.__path__ = [f"{mtf.__path__[0]}/transformer"]
    package.transformer = types.SimpleNamespace(TransformerLayer=object)
    monkeypatch.setitem(sys.modules, package.__name__, package)
    return importlib.import_module("mesh_tensorflow.transformer.moe")


def run_upstream(upstream, settings, weights, real):
    sizes = {"num_experts": 4, "hidden_size": 6, "group_size": 16, "min_expert_capacity": 2}
    hparams = upstream.MoE1D(**sizes, capacity_factor_train=0.75, **settings)._hparams
    with tf.Graph().as_default():
        mesh = mtf.Mesh(mtf.Graph(), "mesh")
        x = mtf.import_tf_tensor(mesh, X, mtf.convert_to_shape("batch:4,length:8,d_model:8"))
        nonpadding = mtf.import_tf_tensor(mesh, np.float32(real), x.shape.dims[:2])
        dtype = mtf.VariableDType(tf.float32)
        found = upstream.transformer_moe_layer_v1(
            x, x.shape[-1], hparams, True, dtype, [], [], nonpadding, num_microbatches=1
        )
        lowering = mtf.Lowering(
            mesh.graph, {mesh: mtf.placement_mesh_impl.PlacementMeshImpl([], [], [""])}
        )
        with tf1.Session() as session:
            for variable, value in zip(tf1.global_variables(), weights, strict=True):
                variable.load(value, session)
            return session.run([lowering.export_to_tf_tensor(y) for y in found])


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    ("router", "settings"),
    [
        (
            TopK(policy="threshold", balance_second_choices=True),
            {"second_policy_train": "threshold", "use_second_place_loss": True},
        ),
        (
            Switch(noise="none", z_loss=0.01),
            {"moe_gating": "switch", "switch_policy_train": "argmax", "z_loss": 1.0},
        ),
    ],
    ids=["top-2", "switch"],
)
def test_the_layer_matches_upstream(upstream, router, settings, padded):
    real = SEGMENT > 0 if padded else np.ones_like(SEGMENT)
    inputs = INPUTS | {"segment": ("batch length", np.int32(real))}
    found = compute(observed(moe(router, group_size=16)), inputs)
    weights = [found[name] for name in ("router/scores", "experts/input", "experts/output")]
    output, loss = run_upstream(upstream, settings, weights, real)
    np.testing.assert_allclose(found["output"], output, atol=1e-5)
    assert found["dropped"] > 0
    if not padded:  # Upstream counts padding in its losses.
        assert sum(y for k, y in found.items() if k.endswith("_loss")) == pytest.approx(
            loss, rel=1e-5
        )
