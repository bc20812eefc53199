"""Programs written for `mesh_tensorflow` run here, split, and give what upstream itself gives."""

import inspect
import math
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import mtf_lib
from mtf_lib import UserError, mtf
from mtf_lib.api.runtime import named_arrays
from mtf_lib.compat.tensorflow import tf, tf1
from mtf_lib.core.layout import Placement
from tests.api.upstream_cases import CASES, INPUTS
from tests.commands import ROOT, slow_except
from tests.meshes import assert_same, build, normal


def with_gradients(case):
    def fn(**tensors):
        results = case(SimpleNamespace(**tensors))
        terms = [mtf.reduce_sum(mtf.sin(y)) for y in results if y.dtype.is_floating]
        sources = [tensors["x"], tensors["image"]]
        sources += [weight.value for weight in sources[0].graph.trainable_variables]
        found = mtf.gradients([mtf.add_n(terms)], sources)
        return {str(n): y for n, y in enumerate([*results, *found]) if y is not None}

    return fn


def upstreams(fn, variables):
    """On one device, with its own graph, lowering and session."""
    with tf.Graph().as_default():
        mesh = mtf.Mesh(mtf.Graph(), "mesh")
        tensors = {
            key: mtf.import_tf_tensor(mesh, x, list(map(mtf.Dimension, names, x.shape)))
            for key, (names, x) in named_arrays(INPUTS).items()
        }
        results = fn(**tensors)
        device = mtf.placement_mesh_impl.PlacementMeshImpl([], [], [""])
        lowering = mtf.Lowering(mesh.graph, {mesh: device}, autostack=False)
        with tf1.Session() as session:
            for variable in mesh.graph.all_variables:
                session.run(variable.assign_to_master(variables[variable.name]))
            session.run(lowering.copy_masters_to_slices())
            return session.run({k: lowering.export_to_tf_tensor(y) for k, y in results.items()})


@pytest.mark.parametrize("name", slow_except(CASES, "sources", "noise"))
def test_it_runs_split_and_agrees(name):
    case, layout, random = CASES[name]
    fn = with_gradients(case)
    with mtf_lib.Runtime("a:2,b:2", layout) as runtime:
        found, variables = runtime.run(fn, INPUTS), runtime.variables()
    # Only the moving statistics are changed by a run, and upstream is given them as they were.
    if any("moving" in key for key in variables):
        variables = mtf_lib.run(lambda **x: _first_values(fn, x), INPUTS, "", "")
    expected = mtf_lib.run(fn, INPUTS, "", "") if random else upstreams(fn, variables)
    assert_same(found, expected, 1e-4)


def _first_values(fn, tensors):
    fn(**tensors)
    return {x.name: x.value for x in tensors["x"].graph.all_variables}


# Arithmetic on shapes and device numbers, and parts of lowering.
NO_OPERATIONS = re.compile(
    r"convert_\w+|pnum_\w+|processor_\w+|tensor_dim_\w+|assign\w*_slice|\w*reduction_fn|pool_fn"
    r"|compatible_lazy_allreduce_sums|parallel|transpose_list_of_lists|pretty_print_counters"
    r"|log_variable_sizes|is_subsequence|combined_dimension|verify_no_new_dims"
)


def test_every_public_function_is_tried_or_named_in_the_guide():
    called = set()
    sys.setprofile(lambda frame, *_: called.add(frame.f_code.co_name))
    try:
        for case, _, _ in CASES.values():
            build(with_gradients(case), INPUTS, Placement())
    finally:
        sys.setprofile(None)
    section = (ROOT / "docs/guides/python.md").read_text().split("## Programs written for")[1]
    public = {
        fn.__name__
        for module in (mtf, mtf.layers)
        for name, fn in vars(module).items()
        if inspect.isfunction(fn) and not name.startswith("_") and "mesh_t" in fn.__module__
    }
    left = {name for name in public - called if not NO_OPERATIONS.fullmatch(name)}
    assert {name for name in left if f"{name}`" not in section} == set()


@pytest.mark.parametrize("name", ["AdafactorOptimizer", "AdamWeightDecayOptimizer"])
def test_upstreams_optimizers_train_alike_on_any_mesh(name):
    def train(x):
        loss = mtf.reduce_mean(
            mtf.square(mtf.layers.dense(x, mtf.Dimension("y", 4), [x.shape[1]]) - 1)
        )
        variables = x.graph.trainable_variables
        gradients = mtf.gradients([loss], [v.value for v in variables])
        getattr(mtf.optimize, name)(learning_rate=0.05).apply_grads(gradients, variables)
        return loss

    found = []
    for where in ("", ""), ("a:2,b:2", "batch:a,y:b,stored.io:a"):
        with mtf_lib.Runtime(*where) as runtime:
            found.append([runtime.run(train, {"x": ("batch io", normal(8, 6))}) for _ in range(4)])
    assert found[0] == sorted(found[0], reverse=True) and found[0][0] > found[0][-1]
    np.testing.assert_allclose(found[1], found[0], 1e-5)


def test_tensorflows_initializers_keep_their_distributions():
    initializers = {
        "default": None,
        "normal": tf1.random_normal_initializer(1, 0.5),
        "new_normal": tf.random_normal_initializer(),
        "truncated": tf1.truncated_normal_initializer(stddev=2),
        "uniform": tf1.random_uniform_initializer(-1, 3),
        "scaling": tf1.variance_scaling_initializer(2.0, "fan_out"),
        "glorot": tf1.glorot_normal_initializer(),
        "keras": tf.keras.initializers.HeUniform(),
        "orthogonal": tf1.orthogonal_initializer(),
        "function": lambda shape, dtype=tf.float32: tf.abs(tf.random.normal(shape, dtype=dtype)),
        "ones": tf.ones_initializer(),
    }

    def fn(mesh):
        shape = "window:3,in:40,out:200"
        return {k: mtf.get_variable(mesh, k, shape, initializer=x) for k, x in initializers.items()}

    for name, ours in mtf_lib.run(fn, mesh="a:2", layout="out:a").items():
        theirs = np.asarray((initializers[name] or tf1.glorot_uniform_initializer())(ours.shape))
        quantiles = [np.quantile(x, [0.02, 0.25, 0.5, 0.75, 0.98]) for x in (ours, theirs)]
        assert math.dist(*quantiles) <= 0.2 * theirs.std(), name


def _assigning_in_a_loop(mesh):
    w = mtf.get_variable(mesh, "w", [])
    return mtf.while_loop(mtf.sign, lambda x: [mtf.assign(w, x) and x], [w])


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (_assigning_in_a_loop, "inside mtf.while_loop"),
        (
            lambda mesh: mtf.depend(w := mtf.get_variable(mesh, "w", []), [mtf.assign(w, w)]),
            "depend",
        ),
        (lambda mesh: mtf.import_tf_tensor(mesh, tf.random.normal([])), "is random or has state"),
        (
            lambda mesh: mtf.get_variable(
                mesh, "w", [], initializer=lambda shape, dtype: tf.random.gamma(shape, 1.0)
            ),
            "initializer of 'w' uses RandomGamma",
        ),
    ],
)
def test_what_cannot_work_is_named(fn, message):
    with pytest.raises(UserError, match=message):
        mtf_lib.run(fn, mesh="")
