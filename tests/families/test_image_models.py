"""Each family of images against its oracle, and split against whole with its noise on."""

import inspect
import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from mtf_lib import mtf, parts
from mtf_lib.api.runtime import named_arrays, step_inputs
from mtf_lib.config.configuration import Configuration
from mtf_lib.core.layout import Placement
from mtf_lib.interfaces.loss import MaskedBatch
from mtf_lib.jobs.loaded_objective import LoadedObjective
from mtf_lib.jobs.training.step import training_step
from mtf_lib.runners.choice import default_runner
from tests.families import image_oracles as oracles
from tests.families.checks import MESH, Draws, check_against, shake
from tests.families.oracles import dense
from tests.families.pictures import OF_IMAGES, bindings
from tests.formulas import log_softmax, under
from tests.images import LABELS, PICTURES
from tests.meshes import assert_same, build, make_runner, start, train_steps

pytestmark = pytest.mark.slow

DIMS = "batch rows columns _colors"
IMAGES = np.int32(PICTURES[:4])
LAYOUT = "batch:batch,channels:model,heads:model,vocab:model,directions:model"
SIZES = {"image_size": 8, "classes": 3}
REVNET = parts.RevNet(stage_blocks=[2, 0], stage_filters=[2, 2], **SIZES)
ATTENTION = parts.Stack(parts.Block([("attention", parts.SelfAttention(2, 4))]), 1)
CLASSIFIERS = {
    "dense": (parts.FullyConnected(d_model=4, **SIZES), oracles.fully_connected),
    "xception": (parts.Xception(d_model=4, num_layers=1, **SIZES), oracles.xception),
    "large xception": (
        parts.Xception(d_model=4, num_layers=1, image_size=(202, 2), classes=3),
        oracles.xception,
    ),
    "shake": (parts.ShakeShake(d_model=2, stage_blocks=1, **SIZES), oracles.shake_shake),
    "revnet": (replace(REVNET, stem="cifar"), oracles.revnet),
    "plain revnet": (replace(REVNET, bottleneck=False), oracles.revnet),
    "vit": (
        parts.VisionTransformer(d_model=8, encoder=ATTENTION, patch_size=4, **SIZES),
        oracles.vision_transformer,
    ),
}


def masked(**batch):
    rows = batch["image"].shape.dims[:1]
    return MaskedBatch(batch, mtf.greater(mtf.ones(batch["image"].mesh, rows), 0))


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifier_in_training(name):
    model, oracle = CLASSIFIERS[name]
    images, labels = np.resize(IMAGES, (4, *model.size, 3)), np.int32(LABELS[:4])
    draws = Draws()

    def total(**batch):
        return (
            model.predict_targets(masked(**batch), draws.on(batch["image"]))
            .cross_entropy()
            .minimized
        )

    def formula(w, fixed):
        more = [fixed] * ("fixed" in inspect.signature(oracle).parameters)
        features = oracle(model, w, (images / 255 - 0.45) / 0.225, draws.drawn, *more)
        return -log_softmax(dense(features, w, "labels"))[range(4), labels].mean()

    check_against(formula, total, {"image": (DIMS, images), "label": ("batch", labels)}, LAYOUT)


@pytest.mark.parametrize("form", ["residual", "autoregressive", "dual", "stacked"])
def test_an_autoencoder_in_training(form):
    settings = {
        "residual": {"residual_blocks": 1, "halvings": 2},
        "autoregressive": {"output": parts.PixelSoftmax(3)},
        "dual": {"shared_latents": 2},
        "stacked": {"stacked": parts.GaussianBottleneck(2)},
    }
    usual = {
        "image_size": 8,
        "d_model": 4,
        "halvings": 1,
        "bottleneck": parts.GaussianBottleneck(3),
    }
    model = parts.Autoencoder(**usual | settings[form])
    images = {"image": IMAGES, "source": 255 - IMAGES} if form == "dual" else {"image": IMAGES}
    levels = range(model.halvings)
    draws = Draws()

    def total(**batch):
        batch["image"].graph.random = draws.on(batch["image"])
        return mtf.reduce_mean(model.loss(masked(**batch), training=True)["objective"])

    def code(x, w, levels, number):
        x = oracles.encoded(x, w, levels)
        mean, log_variance = dense(x, w, "bottleneck/mean"), dense(x, w, "bottleneck/log_variance")
        divergence = np.sum(mean**2 + np.exp(log_variance) - 1 - log_variance) / 2
        return mean + draws.drawn["noise"][number] * np.exp(log_variance / 2), divergence

    def formula(w, fixed):
        codes = [
            code(x / 127.5 - 1, under(w, f"{part}/"), levels, number)
            for number, (part, x) in enumerate(images.items())
        ]
        values, nats, penalty = [x for x, _ in codes], sum(x for _, x in codes), 0
        if form == "dual":
            swapped = (draws.drawn["swap"][0] < 0.5) & (np.arange(3) < 2)
            values = np.where(swapped, values[::-1], values)
        for (part, x), value in zip(images.items(), values, strict=True):
            own = under(w, f"{part}/")
            nats += oracles.pixel_nats(oracles.decoded(value, own, levels), x, own)
        if form == "stacked":
            below, _ = code(IMAGES / 127.5 - 1, under(fixed, "image/"), levels, 0)
            own = under(w, "stacked/")
            above, divergence = code(below, own, [1], 1)
            again = oracles.conv(oracles.decoded(above, own, [1]), own, "decoder/output")
            nats, penalty = nats + divergence, np.square(again - below).mean()
        return nats / IMAGES.size / len(images) + penalty

    check_against(formula, total, {name: (DIMS, x) for name, x in images.items()}, LAYOUT)


@pytest.mark.parametrize("directions", [0, 6])
def test_the_losses_of_a_gan(directions):
    model = parts.GAN(image_size=8, noise_size=3, d_model=4, channels=4, directions=directions)
    draws = Draws()

    def total(image):
        image.graph.random = draws.on(image)
        losses = model.default_objective().losses(model, masked(image=image), draws, {})
        if directions:
            return losses.minimized
        return losses["generator"].mean.value + losses["critic"].mean.value * 3

    def formula(w, fixed):
        fake, still = (oracles.generator(model, k, draws.drawn["noise"][0]) for k in (w, fixed))
        fake = 2 * still - fake if directions else fake
        features = [oracles.critic(model, w, x) for x in (IMAGES / 127.5 - 1, fake)]
        if not directions:
            real, fake = (dense(x, w, "critic/logit") for x in features)
            softplus = np.logaddexp(0, [-fake, -real, fake]).mean(1)
            return softplus @ [1, 3, 3]
        axes = draws.drawn["normal"][0] / np.linalg.norm(draws.drawn["normal"][0], axis=0)
        real, fake = (np.sort(x / np.linalg.norm(x, axis=1)[:, None] @ axes, 0) for x in features)
        return -np.square(real - fake).mean()

    check_against(formula, total, {"image": (DIMS, IMAGES)}, LAYOUT)


def test_glow_has_the_density_of_its_full_jacobian_and_an_exact_inverse():
    model = parts.Glow(image_size=4, num_levels=2, level_steps=2, d_model=4, pixel_levels=32)
    images = IMAGES[:2, :4, :4]
    x = np.float32((images // 8 + 0.5) / 32 - 0.5)

    def fn(image, x):
        latents, log_determinant = model.transform(x, training=False)
        return {
            "log_determinant": log_determinant,
            "inverse": model.inverse(latents),
            "image": model.predict({"image": image}),
            "bits": model.loss({"image": image}, training=False)["bits_per_dim"],
            "noise": model.noise_for(image, False).uniform("within_level", image.shape.dims),
        }

    runner = make_runner("batch:2,rows:2,model:2", "batch:batch,rows:rows,channels:model")
    step = build(fn, {"image": (DIMS, images), "x": (DIMS, x)}, runner.placement)
    start(runner, step, 0, None)
    weights = shake(runner, step.variables)
    found = runner.run(step, step_inputs(named_arrays({"image": (DIMS, images), "x": (DIMS, x)})))

    def forward(x):
        return oracles.glow(model, weights, x)

    expected = [oracles.log_determinant(forward, np.float64(one)) for one in x]
    np.testing.assert_allclose(found["log_determinant"], expected, atol=1e-3)
    print(np.abs(found["log_determinant"] - expected).max(), np.abs(found["inverse"] - x).max())
    np.testing.assert_allclose(found["inverse"], x, atol=1e-4)
    np.testing.assert_allclose(found["image"], images // 8 * 255 / 31, rtol=1e-6)
    noisy = (images // 8 + np.float64(found["noise"])) / 32 - 0.5
    log_density = stats.norm.logpdf(forward(noisy)).sum(1)
    log_density += [oracles.log_determinant(forward, one) for one in noisy]
    np.testing.assert_allclose(found["bits"], 5 - log_density / 48 / math.log(2), rtol=1e-4)


def trained(name, mesh, layout, *more):
    config = Configuration([f"models/{name}.gin"], bindings(name, *more))
    model = config.any_model(config.vocabulary())
    runner = make_runner(mesh, layout or config.run.layout)
    # Adam would make much of the rounding in a gradient that is nearly 0.
    update = parts.Update(parts.SGD(), parts.Schedule("constant", 0.05))
    objective = LoadedObjective(config.objective)
    step = training_step(model, update, runner.placement, 4, 1, objective=objective)
    batches = []
    for number in range(3):
        images = np.int32(PICTURES[4 * number :][:4])
        rows, columns = model.source_shape or model.size
        arrays = {"image": images, "label": LABELS[:4], "source": images[::-1, :rows, :columns]}
        arrays |= {"_real": np.ones(4, bool), "seed": 1, "step": number, "total_steps": 3}
        batches.append({key: np.asarray(arrays[key]) for key in step.inputs})
    return train_steps(runner, step, batches)


@pytest.mark.parametrize("name", [*OF_IMAGES, "adversarial"])
def test_no_layout_changes_three_steps(name):
    more = ["Run.objective=@AdversarialTraining()", "Attack.steps=2"] * (name == "adversarial")
    more += ["GAN.critic_optimizer=@SGD()"] * (name == "gan")
    name = name.replace("adversarial", "shake_shake")
    whole = trained(name, "", "", *more)
    if "transformer" in name:
        split = trained(name, MESH, "", *more)
    else:
        layout = f"{LAYOUT},d_ff:model,codes:model,rows:rows"
        split = trained(name, f"{MESH},rows:2", layout, *more)
    assert_same(split, whole, tolerance=2e-4)


@pytest.mark.skipif(default_runner() != "xla", reason="only XLA's compiler gives the figures")
def test_revnets_memory_does_not_grow_with_its_depth():
    def working_memory(blocks):
        model = parts.RevNet(image_size=32, stem="cifar", stage_blocks=[blocks], stage_filters=[8])
        runner = make_runner()
        update = parts.Update(parts.SGD(), parts.Schedule("constant", 0.1))
        step = training_step(model, update, Placement(), 16, 1)
        return runner.compile(step).compiled.memory_analysis().temp_size_in_bytes

    shallow, deep = working_memory(2), working_memory(6)
    print(shallow, deep)
    assert deep < 1.1 * shallow
