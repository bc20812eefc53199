"""The layers that the families of images share: against formulas, and split against whole."""

import numpy as np
import pytest
from scipy import stats

import mtf_lib
from mtf_lib import mtf, parts
from mtf_lib.core.layout import Placement
from mtf_lib.jobs.training.step import training_step
from mtf_lib.layers.pixels import LEVELS
from tests.commands import slow_except
from tests.families import image_oracles as oracles
from tests.families.checks import Draws, check_against
from tests.families.oracles import dense, relu
from tests.formulas import sigmoid, softmax, under
from tests.meshes import check_splits, compute, normal

IMAGE = "batch rows columns channels"
X = normal(4, 6, 4)
PLACES = {"x": ("batch length channels", X)}
SPLIT = "batch:2,model:2", "batch:batch,codes:model,channels:model,vocab:model"


def projected(y):
    """A scalar of a tensor or an array, in which every entry counts differently."""
    if isinstance(y, np.ndarray):
        return np.sum(y * np.cos(np.arange(y.size)).reshape(y.shape))
    places = mtf.reshape(mtf_lib.indices(y.mesh, mtf.Dimension("_all", y.shape.size)), y.shape)
    return mtf.reduce_sum(y * mtf.cos(mtf.to_float(places)))


def test_strides_pass_through_sizes_that_the_mesh_does_not_divide():
    x = normal(2, 6, 4, 2)

    def total(x):
        y = mtf_lib.conv2d(x, "down", 4, 3, 2, separable=True)
        y = mtf_lib.batch_norm(mtf_lib.max_pool(y), "norm", training=True)
        return projected(mtf_lib.conv2d(y, "up", 2, 4, 2, transposed=True))

    def formula(w):
        y = oracles.batch_norm(oracles.pool(oracles.conv(np.float64(x), w, "down", 2)), w, "norm")
        return projected(oracles.conv(y, w, "up", 2, transposed=True))

    layout = "rows:rows,columns:columns,channels:model"
    check_against(formula, total, {"x": (IMAGE, x)}, layout, "rows:2,columns:2,model:2")


def test_sorting_and_counting_cover_the_whole_batch():
    numbers = np.int32(X[..., 0] * 3)

    def fn(x, numbers):
        is_odd = mtf.equal(mtf.mod(numbers, 2), 1)
        none = mtf.greater(numbers, 99)
        counts = [mtf_lib.Distinct(numbers, mask).value for mask in (is_odd, none)]
        return {"y": mtf_lib.sort(x, "batch"), "odd": counts[0], "none": counts[1]}

    found = check_splits(fn, PLACES | {"numbers": ("batch length", numbers)}, SPLIT)
    np.testing.assert_array_equal(found["y"], np.sort(X, 0).transpose(1, 2, 0))
    assert (found["odd"], found["none"]) == (len(set(numbers[numbers % 2 == 1])), 0)


def tanh_code(w, draws, fixed):
    return np.tanh(dense(X, w, "projection")) + 0.1 * (2 * draws["noise"][0] - 1), 0


def gaussian_code(w, draws, fixed):
    mean, variance = dense(X, w, "mean"), np.exp(dense(X, w, "log_variance"))
    # The cross-entropy with N(0, 1), less the entropy.
    divergence = (mean**2 + variance + np.log(2 * np.pi)) / 2 - stats.norm(
        mean, variance**0.5
    ).entropy()
    return mean + draws["noise"][0] * variance**0.5, 0.5 * divergence.sum()


def sign_code(w, draws, fixed):
    y, still = (np.tanh(dense(X, k, "projection") + 0.2 * draws["noise"][0]) for k in (w, fixed))
    flips = np.where(draws["flip"][0] < 0.6 * np.arange(1, 4) / 3, -1, 1)
    return (np.sign(still) + y - still) * flips, 0


def hash_code(w, draws, fixed):
    y, still = (
        np.clip(1.2 * sigmoid(dense(X, k, "projection") + 0.5 * draws["noise"][0]) - 0.1, 0, 1)
        for k in (w, fixed)
    )
    is_rounded = draws["phase"][0][:, None, None] < 0.5
    assert 0 < is_rounded.sum() < 4
    return 2 * np.where(is_rounded, (still > 0.5) + y - still, y) - 1, 0


def gumbel_code(w, draws, fixed):
    return softmax((dense(X, w, "projection") + draws["noise"][0]) / 0.2) @ w["table"], 0


BOTTLENECKS = {
    "tanh": (parts.TanhBottleneck(3), tanh_code),
    "gaussian": (parts.GaussianBottleneck(3, kl_weight=0.5), gaussian_code),
    "sign": (parts.SignBottleneck(3, flip_rate=0.6, ordered=True, warmup_steps=0), sign_code),
    "hash": (parts.SemanticHash(3, warmup_steps=0), hash_code),
    "gumbel": (parts.GumbelBottleneck(3, 4, warmup_steps=0), gumbel_code),
}


@pytest.mark.parametrize("name", BOTTLENECKS)
def test_a_bottleneck_in_training(name):
    bottleneck, oracle = BOTTLENECKS[name]
    draws = Draws()

    def total(x):
        code = bottleneck(x, draws.on(x))
        return projected(code.value) + (mtf.reduce_sum(code.nats) if code.nats else 0)

    def formula(w, fixed):
        value, nats = oracle(w, draws.drawn, fixed)
        return projected(value) + nats

    check_against(formula, total, PLACES, SPLIT[1])


@pytest.mark.parametrize("samples", [0, 3])
def test_quantizing_with_no_decay_is_a_step_of_k_means(samples):
    quantizer = parts.VectorQuantizer(3, 4, decay=0, samples=samples)
    draws = Draws()
    mask = X[..., 0] > -1

    def fn(x, mask):
        code = quantizer(x, draws.on(x), mask)
        new = x.graph.take_assignments()
        found = {"y": code.value + code.penalty, "number": code.number}
        return found | {f"new {name}": value for name, value in new.items()}

    found = check_splits(fn, PLACES | {"mask": ("batch length", mask)}, SPLIT)
    y, table = dense(X, found, "projection"), found["sums"] / found["shares"][:, None]
    distances = np.square(y[..., None, :] - table).sum(-1)
    np.testing.assert_array_equal(found["number"], distances.argmin(-1))
    noise = draws.drawn["noise"][0] if samples else 0
    choices = np.eye(4)[(noise - distances[..., None, :]).argmax(-1)].mean(-2)
    penalty = 0.25 * np.square(y - choices @ table).mean(-1, keepdims=True)
    np.testing.assert_allclose(found["y"], choices @ table + penalty, atol=1e-5)
    np.testing.assert_allclose(found["new shares"] * 24, choices[mask].sum(0), atol=1e-5)
    np.testing.assert_allclose(found["new sums"] * 24, choices[mask].T @ y[mask], atol=1e-5)


def test_a_discrete_code_is_what_its_number_stands_for():
    kinds = parts.SignBottleneck(5), parts.SemanticHash(5), parts.GumbelBottleneck(3, 4)

    def fn(x):
        found = {}
        for kind in *kinds, parts.VectorQuantizer(3, 4):
            with mtf_lib.scope(name := type(kind).__name__):
                code = kind(x, None)
                found[name] = mtf.stack([code.value, kind.look_up(code.number)], "_both")
        return found

    found = compute(fn, PLACES, *SPLIT)
    for name in "SignBottleneck", "SemanticHash", "GumbelBottleneck", "VectorQuantizer":
        np.testing.assert_array_equal(*found[name])
        assert len(np.unique(found[name][0].reshape(24, -1), axis=0)) > 1


def flow(half, outputs):
    hidden = mtf.Dimension("channels", 4)
    y = mtf.relu(mtf_lib.linear(half, "input", [half.shape[-1]], [hidden]))
    return mtf_lib.linear(y, "output", [hidden], [outputs])


def test_a_flow_step_has_its_jacobians_determinant_and_an_inverse():
    step = mtf_lib.FlowStep("step", flow)

    def total(x):
        y, log_determinant = step.forward(x, training=False)
        return projected(y) + projected(log_determinant) + 100 * projected(step.inverse(y) - x)

    def formula(w):
        def forward(x):
            return oracles.flow_step(
                x, under(w, "step/"), lambda x, w: relu(x @ w["input"]) @ w["output"]
            )

        steps = 1e-20j * np.eye(4)  # A complex step gives a derivative with no rounding.
        jacobians = forward(np.float64(X)[..., None, :] + steps).imag * 1e20
        return projected(forward(np.float64(X))) + projected(np.linalg.slogdet(jacobians)[1])

    check_against(formula, total, {"x": ("batch length _flow", X)}, SPLIT[1])


def test_the_first_batch_sets_actnorm():
    mask = X[..., 0] > 0

    def fn(x, mask):
        y, _ = mtf_lib.FlowStep("step", flow).forward(x, training=True, mask=mask)
        return {"y": y} | {
            f"new {name}": value for name, value in x.graph.take_assignments().items()
        }

    inputs = {"x": ("batch length _flow", X), "mask": ("batch length", mask)}
    found = under(check_splits(fn, inputs, SPLIT), "new step/actnorm/")
    np.testing.assert_allclose(found["mean"], X[mask].mean(0), atol=1e-6)
    np.testing.assert_allclose(np.exp(found["log_stddev"]), X[mask].std(0), atol=1e-6)


@pytest.mark.parametrize("window", slow_except([0, 2], 2))
def test_pixels_are_scored_and_painted_by_the_same_distribution(window):
    output = parts.PixelSoftmax(window)
    hidden = normal(2, 2, 2, 4)

    def fn(hidden):
        painted = output.paint(hidden, colors=3)
        return {"y": output.nats(hidden, mtf.to_int32(painted)), "painted": painted}

    found = check_splits(fn, {"hidden": (IMAGE, hidden)}, SPLIT)
    image = np.int32(found["painted"])
    log_p = oracles.pixel_log_probabilities(hidden, image, found)
    expected = log_p.argmax(-1) if window else np.exp(log_p) @ np.arange(256)
    np.testing.assert_allclose(found["painted"].reshape(2, -1), expected, rtol=1e-5)
    assert found["y"].sum() == pytest.approx(oracles.pixel_nats(hidden, image, found), rel=1e-5)


def test_a_mixture_of_logistics_shares_all_probability_among_the_levels():
    def total(x):
        levels = mtf_lib.indices(x.mesh, LEVELS)
        return projected(parts.LogisticMixture(3).log_probabilities(x, levels))

    def formula(w):
        weights, mean, log_scale = np.moveaxis(dense(X, w, "output"), 2, 0)
        edges = np.array([-np.inf, *(np.arange(255) + 0.5) / 127.5 - 1, np.inf])[:, None]
        below = stats.logistic.cdf(edges, mean[:, :, None], np.exp(log_scale)[:, :, None])
        shares = np.einsum("blvk,blk->blv", np.diff(below, axis=2), softmax(weights))
        np.testing.assert_allclose(shares.sum(-1), 1)
        return projected(np.log(shares))

    check_against(formula, total, {"x": ("batch length d_model", X)}, SPLIT[1])


def test_reversible_functions_have_ordinary_gradients_and_keep_their_assignments():
    def function(name):
        return lambda x: mtf.tanh(mtf_lib.batch_norm(x, name, training=True))

    def total(x):
        first, second = mtf_lib.reversible(x, x * 2, list(map(function, "fgh")), training=True)
        assert len(x.graph.take_assignments()) == 6
        return projected(first) + projected(second) * 3

    def formula(w):
        first, second = np.float64(X[0]), np.float64(X[0]) * 2
        for name in "fgh":
            first, second = second, first + np.tanh(oracles.batch_norm(second, w, name))
        return projected(first) + projected(second) * 3

    check_against(formula, total, {"x": ("batch channels", X[0])}, SPLIT[1])


def test_attacks_lower_a_linear_models_margin_by_epsilon_times_its_norm():
    image = np.random.default_rng(0).integers(20, 230, (4, 2, 2, 1), np.int32)
    image[3] = 0

    def fn(image, label):
        def classify(x):
            labels = mtf.Dimension("labels", 2)
            return mtf_lib.linear(x / 255, "matrix", x.shape.dims[1:], [labels])

        return {
            kind: parts.Attack(kind, steps=4)(classify, image, label, 8.0, image.graph.random)
            for kind in ("fgsm", "pgd", "random")
        }

    inputs = {"image": (IMAGE, image), "label": ("batch", np.zeros(4, np.int32))}
    found = check_splits(fn, inputs, ("batch:2,rows:2", "batch:batch,rows:rows"), gradients=False)
    margin = found["matrix"] @ [1, -1]
    loss = {k: np.sum((image - found[k]) * margin, (1, 2, 3)) for k in ("fgsm", "pgd", "random")}
    for kind in "fgsm", "pgd":
        np.testing.assert_allclose(loss[kind][:3], 8 * np.abs(margin).sum(), rtol=1e-5)
        assert loss[kind][3] == pytest.approx(8 * relu(-margin).sum(), rel=1e-5)
    assert loss["random"].mean() > 0
    assert np.abs(found["random"] - image).max() < 8


@pytest.mark.parametrize("method", ["loss", "logits"])
def test_a_subclass_of_a_classifier_is_trained_by_its_own_methods(method):
    def refuse(*_):
        raise NotImplementedError

    model = type("Own", (parts.ResNet,), {method: refuse})(image_size=8)
    with pytest.raises(NotImplementedError):
        training_step(model, parts.Update(), Placement(), 2, 1)
