"""Nothing here runs on a TPU: graphs are only built, and collectives are played by NumPy."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from mtf_lib.api.runtime import named_arrays, step_inputs
from mtf_lib.cluster.settings import Cluster
from mtf_lib.compat.estimator import iterations_variable
from mtf_lib.compat.tensorflow import tf
from mtf_lib.core.layout import DeviceMesh, Placement
from mtf_lib.decoding.beam_search import BeamSearch
from mtf_lib.decoding.choice import Sampling
from mtf_lib.decoding.rules import GenerationShape, TokenRules
from mtf_lib.decoding.steps import decoding_step
from mtf_lib.jobs.steps import evaluation_step
from mtf_lib.jobs.training.step import Update, training_step
from mtf_lib.moe.experts import Experts
from mtf_lib.moe.layer import MixtureOfExperts
from mtf_lib.runners import choice
from mtf_lib.runners.estimator import estimators, mesh_impls
from mtf_lib.runners.estimator.driver import Driver
from mtf_lib.runners.estimator.wiring import Wiring
from mtf_lib.system.errors import UserError
from tests.jobs.test_more_splits import WAYS, layout_of, model_of
from tests.meshes import assert_same, build, compute, tiny_model, tiny_t5
from tests.runners import test_collectives
from tests.runners.estimator import fake_tpu

EXPERTS = MixtureOfExperts(4, Experts(8), group_size=8)
PLACEMENT = Placement.parse("batch:2,model:4")
MODEL = tiny_model(None, EXPERTS, layers=1)
STEPS = {
    "train": lambda: training_step(MODEL, Update(), PLACEMENT, 4, 8),
    "eval": lambda: evaluation_step(MODEL, PLACEMENT, 4, 8),
    "infer": lambda: decoding_step(
        MODEL, PLACEMENT, GenerationShape(4, 8, 4), Sampling(), TokenRules(50)
    ),
    "infer by beam search": lambda: decoding_step(
        tiny_t5(heads=4), PLACEMENT, GenerationShape(4, 8, 4), BeamSearch(), TokenRules(50)
    ),
}
# A replica's number says nothing about where it is.
ASSIGNMENT = SimpleNamespace(
    core_assignment=np.array(fake_tpu.COORDINATES)[[5, 2, 7, 0, 3, 6, 1, 4], None]
)


@pytest.mark.parametrize("name", STEPS)
def test_the_graph_builds_with_its_collectives(name, monkeypatch, tmp_path):
    fake_tpu.install(monkeypatch)
    estimators.use_loops_of_version_1()
    wiring = Wiring(STEPS[name]())
    mode = name.split()[0]
    assert wiring.mode == mode
    tpu = estimators.Tpu(("127.0.0.1:8470",))
    estimator = estimators.make_estimator(wiring.model_fn, tpu, 100, str(tmp_path))
    graph, spec = fake_tpu.build_graph(estimator, wiring.input_fn, mode)

    operations = graph.get_operations()
    kinds = {op.type for op in operations}
    assert {
        "TPUReplicateMetadata",
        "InfeedDequeueTuple",
        "OutfeedEnqueueTuple",
        "AllToAll",
    } <= kinds
    # A TPU's runtime has TensorFlow's own operations, and no Python.
    assert kinds <= {*dir(tf.raw_ops), "XlaDynamicUpdateSlice"}
    assert not [kind for kind in kinds if "PyFunc" in kind]
    assert ("QueueEnqueueV2" in kinds) == (mode != "infer")
    sums = [op for op in operations if op.type == "CrossReplicaSum"]
    over_model = (2, 4)
    over_batch = (4, 2)
    exchanges = [op for op in operations if op.type == "AllToAll"] if "beam" in name else []
    assert {tuple(op.inputs[1].shape) for op in sums + exchanges} >= {over_model, over_batch}
    assert mode == "infer" or tf.int32 in {op.outputs[0].dtype for op in sums}
    assert tf.bfloat16 not in {x.dtype for op in operations for x in op.outputs}
    assert {"/device:TPU:7"} <= {op.device[op.device.rfind("/") :] for op in operations}
    assert {name: x.op.name for name, x in wiring.emitted.masters.items()} == {
        name: name for name in wiring.step.variables
    }
    assert not [x for x in spec.training_hooks if "Signal" in str(x) or "Shutdown" in str(x)]
    with graph.as_default():
        Driver(estimator, wiring, iter([]), {}, loop_size=100).begin()
        assert mode == "infer" or iterations_variable().dtype == tf.int32


@pytest.mark.slow
def test_the_graph_builds_with_every_way_to_save_memory(monkeypatch, tmp_path):
    fake_tpu.install(monkeypatch)
    estimators.use_loops_of_version_1()
    placement = Placement.parse(WAYS["all"]["mesh"], layout_of(WAYS["all"]["more"]))
    model = model_of("dense", loop=True, recompute=True)
    wiring = Wiring(training_step(model, Update(microbatches=2), placement, 8, 8))
    tpu = estimators.Tpu(("127.0.0.1:8470",))
    estimator = estimators.make_estimator(wiring.model_fn, tpu, 100, str(tmp_path))
    graph, _ = fake_tpu.build_graph(estimator, wiring.input_fn, "train")
    assert {"CollectivePermute", "XlaDynamicUpdateSlice"} <= {
        x.type for x in graph.get_operations()
    }
    assert "decoder/block_1/a/query" in wiring.emitted.masters


def test_a_mesh_must_use_every_core(monkeypatch):
    fake_tpu.install(monkeypatch)
    cluster = Cluster(tpu="local")
    with choice.start_runner(None, None, lambda mesh: Placement(mesh), cluster) as runner:
        assert (str(runner.placement.mesh), runner.min_steps_at_once) == ("batch:8", 100)
    mesh = DeviceMesh.parse("batch:4")
    with (
        pytest.raises(UserError, match="4 devices, but the TPU has 8"),
        choice.start_runner(None, mesh, Placement, cluster),
    ):
        pass


@pytest.mark.parametrize("mesh", ["batch:2,model:4", "model:4,batch:2"])
def test_the_busiest_axis_runs_between_neighbours(mesh):
    mesh_impl = mesh_impls.TpuMeshImpl(Placement.parse(mesh), ASSIGNMENT)
    for group in mesh_impl._create_group_assignment([mesh_impl.mesh_axis(("model",))]):
        hops = np.abs(np.diff(ASSIGNMENT.core_assignment[group, 0], axis=0)).sum(-1)
        assert hops.tolist() == [1, 1, 1]


@pytest.mark.parametrize("shape", [(4, 4, 2), (4, 4, 1, 2), (2, 2, 4, 1), (4, 4, 4, 1)])
def test_cores_are_walked_by_neighbours_in_three_or_four_dimensions(shape):
    coordinates = np.random.default_rng(0).permutation(list(np.ndindex(shape)))
    walk = coordinates[mesh_impls._snake(coordinates)]
    assert np.abs(np.diff(walk, axis=0)).sum(-1).tolist() == [1] * (len(walk) - 1)


class Cores:
    """Eight threads, which meet at each collective as TensorFlow documents it."""

    def __init__(self):
        self.here = threading.local()
        self._barrier = threading.Barrier(8, timeout=60)
        self._sent = {}

    def _from(self, value, groups):
        self._sent[self.here.replica] = value.numpy()
        self._barrier.wait()
        group = next(group for group in groups if self.here.replica in group)
        parts = [self._sent[replica] for replica in group]
        self._barrier.wait()
        return parts, group.index(self.here.replica)

    def CrossReplicaSum(self, input, group_assignment):
        return tf.constant(sum(self._from(input, group_assignment)[0]), input.dtype)

    def AllToAll(self, input, group_assignment, concat_dimension, split_dimension, split_count):
        parts, rank = self._from(input, group_assignment)
        mine = [np.split(x, split_count, split_dimension)[rank] for x in parts]
        return tf.constant(np.concatenate(mine, concat_dimension))

    def CollectivePermute(self, input, source_target_pairs):
        parts, rank = self._from(input, [range(8)])
        sources = [source for source, target in source_target_pairs if target == rank]
        return tf.constant(parts[sources[0]]) if sources else tf.zeros_like(input)


def test_the_collectives_are_exact(monkeypatch):
    fn = test_collectives.collectives
    inputs = test_collectives.INPUTS
    expected = compute(fn, inputs)
    cores = Cores()
    for name in "CrossReplicaSum", "AllToAll", "CollectivePermute":
        monkeypatch.setattr(tf.raw_ops, name, getattr(cores, name))
    placement = Placement.parse(*test_collectives.PLACEMENT)
    step = build(fn, inputs, placement)
    batch = step_inputs(named_arrays(inputs))

    def on_core(replica):
        cores.here.replica = replica
        mesh_impl = mesh_impls.TpuMeshImpl(placement, ASSIGNMENT)
        mesh_impl._pnum_tensor = tf.constant(mesh_impl.p2l(replica))
        split = {
            name: mesh_impl.own_slices(tf.constant(batch[name], x.dtype), x.shape)
            for name, x in step.inputs.items()
        }
        return {k: x.one_slice.numpy() for k, x in mesh_impl.lower(step, split, {})[0].items()}

    with ThreadPoolExecutor(8) as threads:
        for actual in threads.map(on_core, range(8)):
            assert actual["count"] == expected["count"]
            assert_same(actual, expected, 1e-6)
