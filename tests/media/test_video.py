"""The models of video and their layers, against formulas, Keras and TensorFlow's own figures."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import norm

from mtf_lib import convolution, filtered_copies, parts, scope
from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.random import RandomStream
from mtf_lib.layers.frame_quality import psnr, ssim
from tests.commands import slow_except
from tests.families.checks import Draws, at_random_weights, check_against
from tests.families.image_oracles import conv
from tests.families.oracles import relu
from tests.formulas import under
from tests.media import video_oracles as oracles
from tests.meshes import check_splits, compute, normal

RANDOM = np.random.default_rng(0)
CLIPS = RANDOM.integers(256, size=(2, 4, 8, 8, 1), dtype=np.int32)
ACTIONS = RANDOM.integers(3, size=(2, 4), dtype=np.int32)
DIMS = "batch,_frames,rows,columns,_colors"
INPUTS = {"frames": (DIMS, CLIPS), "actions": ("batch,_frames", ACTIONS)}
PICTURE = "batch,rows,columns,_colors"
TILES = "batch:2,model:2", "rows:batch,columns:model"
SIZES = {"image_size": 8, "colors": 1, "input_frames": 2, "output_frames": 2, "num_actions": 3}
LATENT = parts.GaussianLatent(2, channels=2, kl_weight=0.3)
BITS = parts.DiscreteLatent(4, channels=2, group_size=2, units=4)
BASIC = parts.BasicNextFrame(**SIZES, d_model=4, halvings=2, middle_layers=1)
CELLS = {"channels": [4] * 7, "cell_window": 3, "num_kernels": 2, "latent": LATENT}
CODER = parts.FrameCoder(4, 4, 2)
MODELS = {
    "basic": (BASIC, oracles.basic),
    "recurrent": (replace(BASIC, latent=LATENT, memory=parts.ConvLSTM(2, 3)), oracles.basic),
    "sv2p": (parts.SV2P(**SIZES, **CELLS), oracles.sv2p),
    "savp": (parts.SAVP(**SIZES, **CELLS), oracles.savp),
    "emily": (
        parts.Emily(**SIZES, coder=CODER, units=4, latent_size=2, kl_weight=1),
        oracles.emily,
    ),
    "epva": (parts.EPVA(**SIZES, coder=CODER, units=4, warmup_steps=0), oracles.epva),
}
GLOW = parts.VideoGlow(**SIZES, num_levels=2, level_steps=1, d_model=4)
EVERY_MODEL = {name: model for name, (model, _) in MODELS.items()}
EVERY_MODEL |= {"discrete": replace(BASIC, latent=BITS), "glow": GLOW}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_values_and_gradients_are_the_formulas(name):
    model, oracle = MODELS[name]
    draws = Draws()

    def total(**batch):
        outputs = model.rollout(batch, draws.on(batch["frames"]), sees_future=True)
        return mtf.reduce_sum(model.figures(batch, outputs)["objective"])

    def formula(w):
        given = CLIPS.swapaxes(0, 1) / 255, np.eye(3)[ACTIONS.T], draws.drawn
        errors, penalties = zip(*oracle(model, under(w, "predictor/"), *given), strict=True)
        return (np.mean(errors[-2:], 0) + np.mean(penalties, 0)).sum()

    check_against(formula, total, INPUTS, "rows:batch,channels:model")


@pytest.mark.slow
def test_glows_loss_is_a_change_of_variables_under_its_prior_of_motion():
    """The flow itself is compared with its Jacobian among the tests of images."""
    model = replace(GLOW, output_frames=1, input_frames=3, num_actions=0)

    def parts_of_it(frames):
        found = {"nats": model.loss({"frames": frames}, training=False)["loss"]}
        noise = model._flow.noise_for(frames, False).uniform("within_level", frames.shape.dims)
        with scope("predictor"):
            for t, x in enumerate(mtf.unstack(model._flow.scaled(frames, noise), frames.shape[1])):
                latents, found[f"volume_{t}"] = model._flow.transform(x, False)
                found |= {f"z_{t}_{level}": z for level, z in enumerate(latents)}
        return found

    found, w = at_random_weights(parts_of_it, {"frames": (DIMS, CLIPS)})
    log_density = found["volume_3"]
    for level in range(2):
        *earlier, z = (np.float64(found[f"z_{t}_{level}"]) for t in range(4))
        own = under(w, f"predictor/level_{level}/motion/")
        x = relu(conv(oracles.joined(*earlier), own, "input"))
        for name in "first", "second":
            x = x + relu(conv(x, own, name))
        terms = norm.logpdf(z, conv(x, own, "mean"), np.exp(conv(x, own, "stddev")))
        log_density = log_density + oracles.flat(terms).sum(1)
    np.testing.assert_allclose(found["nats"][:, 0], np.log(256) - log_density / 64, rtol=1e-4)


@pytest.mark.parametrize("name", slow_except(list(EVERY_MODEL), "emily"))
def test_no_prediction_changes_with_a_future_frame(name):
    def predicted(frames, other_future, other_past, actions):
        clips = {"same": frames, "future": other_future, "past": other_past}
        return {
            key: EVERY_MODEL[name].predict({"frames": x, "actions": actions})["frames"]
            for key, x in clips.items()
        }

    is_future = (np.arange(4) >= 2).reshape(4, 1, 1, 1)
    others = {"other_future": is_future, "other_past": ~is_future}
    others = {key: (DIMS, np.where(x, 255 - CLIPS, CLIPS)) for key, x in others.items()}
    found, _ = at_random_weights(predicted, INPUTS | others)
    np.testing.assert_array_equal(found["future"], found["same"])
    assert (found["past"] != found["same"]).mean() > 0.2


@pytest.mark.slow
def test_the_prior_of_bits_draws_each_code_as_often_as_its_loss_says():
    rows = 4096

    def drawn(past):
        codes, nats = BITS._prior(
            past, None, RandomStream(mtf.constant(past.mesh, 3, [], tf.int32))
        )
        return {"codes": codes, "nats": nats, "given": BITS._prior(past, codes, None)[1]}

    found, _ = at_random_weights(
        drawn, {"past": ("batch,_x", np.tile(normal(1, 3) * 9, (rows, 1)))}
    )
    np.testing.assert_allclose(found["given"], found["nats"], atol=1e-5)
    _, first, counts = np.unique(found["codes"], axis=0, return_index=True, return_counts=True)
    np.testing.assert_allclose(counts / rows, np.exp(-found["nats"][first].sum(1)), atol=0.02)
    assert counts.max() > 1.5 * counts.min()


@pytest.mark.slow
def test_a_convolutional_lstm_is_that_of_keras():
    cell, x = parts.ConvLSTM(4, 3), normal(2, 3, 4, 6, 2)

    def last(x):
        frames = mtf.unstack(x, x.shape[1])
        state = cell.zeros(frames[0])
        for frame in frames:
            state, y = cell.step("gates", state, frame)
        return y

    found = check_splits(last, {"x": (DIMS, x)}, TILES, ("model:2", "channels:model"))
    # Theirs are in the order input, forget, candidate, output, each with all of its channels.
    kernel = found["gates"].reshape(3, 3, 6, 4, 4)[..., [0, 2, 1, 3]].swapaxes(3, 4)
    kernel = kernel.reshape(3, 3, 6, 16)
    layer = tf.keras.layers.ConvLSTM2D(4, 3, padding="same")
    layer.build(x.shape)
    layer.set_weights([kernel[:, :, :2], kernel[:, :, 2:], np.repeat([0, 1, 0, 0], 4)])
    np.testing.assert_allclose(found["y"], layer(x), atol=1e-5)


def test_a_critics_convolution_is_conv3d_with_a_kernel_over_its_spectral_norm():
    """After one power iteration, from the vector that it keeps."""
    x = normal(2, 3, 4, 8, 2)

    def total(x):
        names, channels = x.shape.dimension_names[1:4], mtf.Dimension("channels", 2)
        y = convolution(x, "kernel", names, channels, 3, stride=(1, 2, 2), spectral_norm=True)
        x.graph.take_assignments()
        return mtf.reduce_sum(mtf.sin(y))

    def formula(w, fixed):
        matrix = fixed["kernel"].reshape(-1, 2)
        left = matrix @ w["kernel_singular_vector"]
        right = left @ matrix
        size = left @ w["kernel"].reshape(-1, 2) @ right / np.sqrt((left @ left) * (right @ right))
        assert 0.5 < size / np.linalg.norm(matrix, 2) < 1.001
        return np.sin(
            tf.nn.conv3d(np.float64(x), w["kernel"] / size, [1, 1, 2, 2, 1], "SAME")
        ).sum()

    check_against(formula, total, {"x": (DIMS, x)}, "rows:batch,channels:model")


def test_a_one_hot_kernel_shifts_the_frame():
    frame, kernels = normal(2, 4, 6, 3), np.zeros((2, 1, 3, 3), np.float32)
    kernels[0, 0, 0, 1] = kernels[1, 0, 1, 2] = 1
    inputs = {"frame": (PICTURE, frame), "kernels": ("batch,_copies,_down,_across", kernels)}
    down, left = check_splits(filtered_copies, inputs, TILES)["y"][..., 0]
    np.testing.assert_array_equal(down, np.pad(frame[0, :-1], [(1, 0), (0, 0), (0, 0)]))
    np.testing.assert_array_equal(left, np.pad(frame[1, :, 1:], [(0, 0), (0, 1), (0, 0)]))


def test_psnr_and_ssim_are_tensorflows():
    x = np.float32(RANDOM.random((2, 14, 16, 3)))
    y = np.clip(x + 0.2 * normal(*x.shape), 0, 1)
    inputs = {"x": (PICTURE, x), "y": (PICTURE, y)}
    found = compute(lambda x, y: {"psnr": psnr(x, y), "ssim": ssim(x, y)}, inputs, *TILES)
    np.testing.assert_allclose(found["psnr"], tf.image.psnr(x, y, 1), rtol=1e-5)
    np.testing.assert_allclose(found["ssim"], tf.image.ssim(x, y, 1), rtol=1e-4)
