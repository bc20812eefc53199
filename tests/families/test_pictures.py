"""The commands, for the families of images: drawing, attacking, resuming and exporting."""

import numpy as np
import pytest
from PIL import Image

import mtf_lib
from mtf_lib.checkpoint.reading import checkpoints
from mtf_lib.compat.tensorflow import tf, tf1
from mtf_lib.runners.choice import default_runner
from tests.commands import losses, metrics, mtf
from tests.families.pictures import CLASSIFIERS, OF_IMAGES, train, write_pairs
from tests.images import PICTURES

pytestmark = pytest.mark.skipif(default_runner() != "xla", reason="the estimator takes too long")

SPLIT = "--mesh=batch:2,model:2"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def coder(tmp_path_factory, data):
    run = tmp_path_factory.mktemp("runs") / "vq"
    more = ["Autoencoder.residual_blocks=0", "Training.pictures=4"]
    return train("autoencoder_vq", run, data, f"--eval_data={data}", "--eval_every=2", more=more)


def sample(run, folder, *flags):
    result = mtf("sample", f"--model_dir={run}", f"--output={folder}", "--mesh=batch:1", *flags)
    assert result.status == 0, result.err
    return np.array([np.asarray(Image.open(path), int) for path in result.out.split()])


def refusal(*arguments):
    result = mtf(*arguments, "--mesh=batch:1")
    assert result.status == 2, result.err
    return result.err


def test_training_logs_its_codes_and_shows_its_pictures(coder):
    assert all(1 < line["codes_in_use"] <= 8 for line in metrics(coder))
    assert [1 < x["eval_codes_in_use"] <= 8 for x in metrics(coder, "eval_loss")] == [True] * 2
    shown = {
        (event.step, value.tag)
        for path in (coder / "samples").glob("events*")
        for event in tf1.train.summary_iterator(str(path))
        for value in event.summary.value
        if value.tag.startswith("sheets/")
    }
    assert shown == {(n, f"sheets/{x}") for n in (2, 4) for x in ("samples", "reconstructions")}


def test_frames_run_from_one_reconstruction_to_the_next(coder, data, tmp_path):
    rebuilt = sample(coder, tmp_path, f"--input={data}")
    error = metrics(coder, "eval_loss")[-1]["eval_squared_error"]
    assert np.square(rebuilt - PICTURES).mean() == pytest.approx(error, rel=1e-2)
    sheet = np.asarray(Image.open(tmp_path / "sheet.png"))
    np.testing.assert_array_equal(sheet[4:36:4, 4:36:4], PICTURES[0])
    np.testing.assert_array_equal(sheet[4:36:4, 40:72:4], rebuilt[0])
    frames = sample(coder, tmp_path, f"--input={data}", "--interpolate=3").reshape(11, 3, 8, 8, 3)
    np.testing.assert_array_equal(frames[:, 0], rebuilt[:-1])
    np.testing.assert_array_equal(frames[:, 2], rebuilt[1:])
    assert (frames[:, 1] != frames[:, 0]).any()
    again = "sample", f"--model_dir={coder}", f"--input={tmp_path}", f"--output={tmp_path}"
    message = refusal(*again)
    assert "holds images of --input" in message
    assert "Left out 1 file(s)" in message


def test_what_it_cannot_do_is_refused(coder, data, tmp_path):
    usual = "sample", f"--model_dir={coder}"
    assert "--top_k" in refusal(*usual, "--top_k=3")
    assert "as --input" in refusal(*usual, "--interpolate=3")
    assert "--temperature" in refusal(*usual, f"--input={data}", "--temperature=0.5")
    assert "classifier" in refusal("attack", f"--model_dir={coder}")
    Image.fromarray(PICTURES[0]).save(tmp_path / "sheet.png")
    assert "not marked as a sample" in refusal(*usual, "--num_images=4", f"--output={tmp_path}")


def test_an_attack_of_no_size_is_an_evaluation(resnet_run, image_folders, tmp_path):
    usual = f"--model_dir={resnet_run}", f"--data={image_folders}", "--mesh=batch:1"
    attack = "attack", *usual, "--attack=fgsm", "--epsilon", 0, 16
    none, some = mtf(*attack, f"--output={tmp_path}/examples.png").records
    (plain,) = mtf("eval", *usual).records
    assert none["loss"] == pytest.approx(plain["loss"], rel=1e-5)
    assert (none["accuracy"], none["examples"]) == (plain["accuracy"], 12)
    assert some["loss"] > none["loss"]
    sheet = np.asarray(Image.open(tmp_path / "examples.png"), int)
    assert np.abs(sheet[4:36, 4:36] - sheet[40:72, 4:36]).max() == 16


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["pgd", "random"])
def test_an_attack_is_the_same_split_and_weaker_through_a_surrogate(kind, data, tmp_path):
    run = train(
        "basic_fc_relu", tmp_path / "run", data, "--objective=adversarial", f"--eval_data={data}"
    )
    evaluation = metrics(run, "eval_loss")[-1]
    assert evaluation["eval_loss"] > evaluation["eval_clean_loss"]
    other = train("vit", tmp_path / "other", data)

    def loss(*flags):
        command = "attack", f"--model_dir={run}", f"--attack={kind}", "--epsilon=16"
        return mtf(*command, "--mesh=batch:1", *flags).records[0]["loss"]

    own = loss()
    assert loss(SPLIT, f"--surrogate={run}") == pytest.approx(own, rel=1e-3)
    assert loss(f"--surrogate={other}") < own


@pytest.mark.slow
@pytest.mark.parametrize("name", OF_IMAGES)
def test_it_trains_evaluates_and_gives_outputs_in_bfloat16(name, data, tmp_path):
    more = ["activation_dtype='bfloat16'", "Training.pictures=4"]
    run = train(name, tmp_path / "run", data, SPLIT, f"--eval_data={data}", more=more)
    assert np.isfinite([*losses(run), metrics(run, "eval_loss")[-1]["eval_loss"]]).all()
    if name in CLASSIFIERS:
        assert len(mtf("classify", f"--model_dir={run}", f"--input={data}", "--json").records) == 12
    else:
        sources = [f"--input={data}"] * ("_dual" in name or "img2img" in name)
        images = sample(run, tmp_path / "drawn", SPLIT, "--num_images=4", *sources)
        assert images.shape == (4, 8, 8, 3)
        assert (images[0] != images[1]).any()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["autoencoder_vq", "glow", "sliced_gan"])
def test_statistics_of_the_batch_survive_a_resume_on_another_mesh(name, data, tmp_path):
    more = ["Update.optimizer=@SGD()", "learning_rate=0.01", "Training.pictures=0"]
    whole = train(name, tmp_path / "whole", data, more=more)
    resumed = train(name, tmp_path / "resumed", data, "--steps=2", more=more)
    tiles = "--mesh=batch:2,rows:4", "--layout=batch:batch,rows:rows"
    train(name, resumed, data, *tiles, more=more)
    expected, found = (checkpoints(str(run))[-1] for run in (whole, resumed))
    for variable in expected.shapes:
        np.testing.assert_allclose(found.read(variable), expected.read(variable), 1e-3, 1e-4)
    drawn = [sample(whole, tmp_path / "drawn", "--num_images=6", *x) for x in ((), tiles)]
    assert np.abs(drawn[0] - drawn[1]).max() <= 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["xception", "autoencoder_autoregressive", "glow", "img2img_transformer"]
)
def test_a_saved_model_gives_what_the_commands_do(name, data, tmp_path):
    run = train(name, tmp_path / "run", data, more=["Training.pictures=0"])
    result = mtf("export", f"--model_dir={run}", f"--output={tmp_path}/saved", "--batch_size=2")
    assert "This is a SavedModel" in result.err
    saved = tf.saved_model.load(f"{tmp_path}/saved").signatures
    images = np.int32(PICTURES[:3])
    if "img2img" not in name:
        with mtf_lib.Predictor(run, mesh="batch:1") as predictor:
            expected = predictor({"image": images})
        np.testing.assert_allclose(
            saved["predict"](image=images)["prediction"], expected, atol=1e-4
        )
    if name != "xception":
        sources = {"source": images[:, :2, :2]} if "img2img" in name else {}
        np.savez(tmp_path / "sources.npz", image=images[:, :2, :2])
        flags = [f"--input={tmp_path}/sources.npz"] * len(sources)
        expected = sample(run, tmp_path / "drawn", "--seed=5", "--num_images=3", *flags)
        found = saved["sample"](seed=np.int32(5), number=np.int32(range(3)), **sources)["image"]
        assert np.abs(found.numpy() - expected).max() <= 1


@pytest.mark.slow
def test_python_draws_from_sources_and_interpolates(tmp_path):
    bottleneck = mtf_lib.parts.SignBottleneck(4)
    model = mtf_lib.parts.Autoencoder(
        image_size=8, d_model=4, halvings=1, bottleneck=bottleneck, shared_latents=4
    )
    with mtf_lib.Trainer(model, tmp_path, mesh="batch:1", batch_size=4) as trainer:
        with pytest.raises(mtf_lib.UserError, match="needs a source for each image"):
            trainer.train({"image": PICTURES}, steps=1)
        trainer.train({"image": PICTURES, "source": 255 - PICTURES}, steps=1)
        drawn = trainer.sample_images(3, sources=PICTURES[:2])
        np.testing.assert_array_equal(drawn[0], drawn[2])
        assert (drawn[0] != drawn[1]).any()
        frames = trainer.interpolate_images(PICTURES[:2], 4)
        np.testing.assert_allclose(frames[::3], trainer.predict({"image": PICTURES[:2]}), atol=0.51)


@pytest.mark.slow
def test_an_image_transformer_with_rectangles_draws(tmp_path, image_folders):
    more = ["Block.sublayers=[('attention',@SelfAttention())]", "Training.pictures=0"]
    more += [f"SelfAttention.{x}=2" for x in ("area_height", "area_width", "num_heads", "d_kv")]
    run = train("image_transformer_dmol", tmp_path / "run", image_folders, more=more)
    result = mtf("sample", f"--model_dir={run}", f"--output={tmp_path}/drawn", "--mesh=batch:1")
    assert result.status == 0, result.err


@pytest.mark.slow
def test_sft_evaluates_a_classifier_of_images(tmp_path, image_folders):
    flags = "--objective=sft", f"--eval_data={image_folders}"
    assert metrics(train("vit", tmp_path, image_folders, *flags), "eval_accuracy")
