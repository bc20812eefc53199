import numpy as np
import pytest

from mtf_lib.compat.tensorflow import mtf, tf, tf1
from mtf_lib.core.step import building
from mtf_lib.core.variables import Normal, weight
from mtf_lib.optim.adafactor import Adafactor
from mtf_lib.optim.adamw import AdamW
from mtf_lib.optim.base import Clock
from mtf_lib.optim.gradients import apply_gradients, clip, global_norm
from mtf_lib.optim.sgd import SGD
from tests.meshes import assert_same, held_variables, make_runner, normal

SHAPES = {
    "matrix": mtf.convert_to_shape("d_model:128,heads:2,d_ff:256"),
    "narrow": mtf.convert_to_shape("d_ff:256,d_kv:4"),
    "query_bias": mtf.convert_to_shape("heads:2,d_kv:4"),
    "vector": mtf.convert_to_shape("d_model:128"),
}
RATE = 0.05
GRADIENTS = [
    {name: size * normal(*x.to_integer_list, seed=step) for name, x in SHAPES.items()}
    for step, size in enumerate([1, 0.001, 30, 1])
]


def optimize(optimizer, clip_norm=None):
    """The weights before and after GRADIENTS, with both factored dimensions split."""
    runner = make_runner("x:2,y:2", "d_model:x,d_ff:y")
    with building(runner.placement) as graph:
        gradients = {}
        for name, shape in SHAPES.items():
            weight(graph.mesh, name, shape.dims, Normal(0.5))
            gradients[graph.trainable_variables[-1]] = graph.input(name, shape.dims, tf.float32)
        norm = global_norm(gradients)
        if clip_norm:
            gradients = clip(gradients, norm, clip_norm)
        clock = Clock(graph.input("step", dtype=tf.float32), mtf.constant(graph.mesh, RATE))
        step = graph.finish("test", {"norm": norm}, apply_gradients(optimizer, gradients, clock))
    runner.initialize(list(step.variables.values()), seed=0)
    before = held_variables(runner)
    with runner.running(step, [x | {"step": n} for n, x in enumerate(GRADIENTS)]) as advance:
        advance(len(GRADIENTS))
    return ({name: x[name] for name in SHAPES} for x in (before, held_variables(runner)))


def upstream_adafactor(weights, **settings):
    with tf.Graph().as_default():
        graph, global_step = mtf.Graph(), tf1.train.get_or_create_global_step()
        mesh = mtf.Mesh(graph, "mesh")
        fed = {name: tf1.placeholder(tf.float32, x.to_integer_list) for name, x in SHAPES.items()}
        for name, shape in SHAPES.items():
            mtf.get_variable(mesh, name, shape, initializer=tf1.constant_initializer(weights[name]))
        variables = list(graph.trainable_variables)
        gradients = [mtf.import_tf_tensor(mesh, fed[name], x) for name, x in SHAPES.items()]
        if "beta2" in settings:
            settings["decay_rate"] = mtf.optimize.adafactor_decay_rate_adam(settings.pop("beta2"))
        optimizer = mtf.optimize.AdafactorOptimizer(learning_rate=RATE, **settings)
        updates = optimizer.apply_grads(gradients, variables)
        one_device = mtf.placement_mesh_impl.PlacementMeshImpl([], [], [""])
        lowering = mtf.Lowering(graph, {mesh: one_device}, autostack=False)
        updates = [lowering.lowered_operation(update) for update in updates]
        with tf1.Session() as session:
            session.run(tf1.global_variables_initializer())
            for step, values in enumerate(GRADIENTS):
                global_step.load(step, session)
                session.run(updates, {fed[name]: values[name] for name in SHAPES})
            return session.run({variable.name: variable.get_master() for variable in variables})


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (Adafactor(), {}),
        (
            Adafactor(beta2=0.9, momentum=0.8, scale_by_weight=False),
            {"beta2": 0.9, "beta1": 0.8, "multiply_by_parameter_scale": False},
        ),
    ],
)
def test_adafactor_matches_upstream(ours, theirs):
    before, after = optimize(ours)
    assert_same(after, upstream_adafactor(before, **theirs), 2e-6)


def test_adamw_follows_the_formula():
    before, after = optimize(AdamW(0.9, 0.99, weight_decay=0.1))
    for name, w in before.items():
        m = v = 0
        for t, gradients in enumerate(GRADIENTS, 1):
            g = np.float64(gradients[name])
            m, v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g**2
            decay = 0.1 * w if name in ("matrix", "narrow") else 0
            w = w - RATE * (m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.99**t)) + 1e-8) + decay)
        np.testing.assert_allclose(after[name], w, atol=1e-5)


def test_sgd_with_momentum_and_clipping_follows_the_formula():
    weights, after = optimize(SGD(0.9), clip_norm=100)
    velocity = dict.fromkeys(SHAPES, 0)
    for gradients in GRADIENTS:
        norm = np.sqrt(sum((np.float64(g) ** 2).sum() for g in gradients.values()))
        for name, g in gradients.items():
            velocity[name] = 0.9 * velocity[name] + g * min(1, 100 / norm)
            weights[name] = weights[name] - RATE * velocity[name]
    assert_same(after, weights, 2e-6)
