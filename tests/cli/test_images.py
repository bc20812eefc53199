"""Models of images through the commands."""

import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

import mtf_lib
from mtf_lib.checkpoint.reading import candidates
from mtf_lib.compat.tensorflow import tf, tf1
from tests.commands import losses, metrics, mtf, slow
from tests.images import (
    LABELS,
    NAMES,
    PICTURES,
    TILES,
    TINY_RESNET,
    resnet_formula,
    tiled_transformer,
    train_on_images,
    write_npz,
)

AUGMENTED = ["--gin_param=Data.augmentation=@Augmentation()", "--gin_param=Augmentation.shift=2"]
AUGMENTED += ["--gin_param=Augmentation.flip=True", "--gin_param=Augmentation.least_area=0.5"]


def test_classify_and_eval_follow_the_formula_on_tiles(resnet_run, tmp_path):
    data, expected = write_npz(tmp_path / "a.npz"), resnet_formula(resnet_run, PICTURES)
    usual = f"--model_dir={resnet_run}", *TILES
    found = mtf("classify", *usual, f"--input={data}", "--logits").records
    np.testing.assert_allclose([x["logits"] for x in found], expected, atol=1e-5)
    assert [x["output"] for x in found] == [NAMES[n] for n in expected.argmax(1)]

    (figures,) = mtf("eval", *usual, f"--data={data}").records
    assert figures["accuracy"] == pytest.approx(np.mean(expected.argmax(1) == LABELS))
    nats = -tf.nn.log_softmax(expected).numpy()[range(12), LABELS]
    assert figures["loss"] == pytest.approx(nats.mean(), rel=1e-5)


@pytest.mark.parametrize("more", [[], slow(AUGMENTED)])
def test_training_is_the_same_on_tiles_and_resumes_on_channels(
    more, resnet_run, image_folders, tmp_path
):
    whole, split, usual = resnet_run, tmp_path / "split", [image_folders, *TINY_RESNET, *more]
    if more:
        whole = train_on_images(tmp_path / "whole", *usual, "--mesh=batch:1")
        assert losses(whole) != pytest.approx(losses(resnet_run), rel=1e-3)
        train_on_images(split, *usual, "--mesh=batch:2,model:2", "--steps=2")
    assert losses(train_on_images(split, *usual, *TILES)) == pytest.approx(losses(whole), rel=1e-4)


@pytest.mark.slow
def test_fine_tuning_takes_the_new_datas_classes(resnet_run, image_folders, tmp_path):
    for old, new in zip(NAMES, ["maybe", "no", "yes"], strict=True):
        shutil.copytree(image_folders / old, tmp_path / "data" / new)
    more = f"--init_from={resnet_run}", "--steps=0", *TILES
    run = train_on_images(tmp_path / "run", tmp_path / "data", *more)
    assert not candidates(str(run))[0].read("labels_bias").any()
    line = mtf("classify", f"--model_dir={run}", f"--input={tmp_path}/data/no/01.png", "--top_k=5")
    assert sorted(line.out.split("\t")[1::2]) == ["maybe", "no", "yes"]


@pytest.mark.slow
def test_samples_are_the_same_on_any_mesh_in_files_and_in_tensorboard(image_folders, tmp_path):
    run = train_on_images(tmp_path / "run", image_folders, *tiled_transformer())
    assert metrics(run)[0]["bits_per_dim"] == pytest.approx(losses(run)[0] / np.log(2), rel=1e-5)
    usual = "sample", f"--model_dir={run}", "--json", "--num_images=3", "--label", "bee", "0"
    first = mtf(*usual, "--mesh=batch:1").records
    second = mtf(*usual, "--mesh=batch:2,model:2", f"--output={tmp_path}/out").records
    assert [x["input"] for x in first] == ["bee", "ant", "bee"]
    pictures = np.array([[Image.open(x["output"]) for x in found] for found in (first, second)])
    assert pictures.shape == (2, 3, 8, 8, 3)
    assert (pictures[0] == pictures[1]).all() and (pictures[0, 0] != pictures[0, 2]).any()

    *_, event = tf1.train.summary_iterator(str(next(run.glob("samples/events*"))))
    shown = [tf.io.decode_png(x.image.encoded_image_string) for x in event.summary.value]
    assert event.step == 4 and np.array_equal(shown, pictures[0])


@pytest.mark.slow
def test_from_python_with_no_gin(tmp_path):
    parts, data = mtf_lib.parts, {"image": PICTURES, "label": LABELS}
    sizes = {"image_size": 8, "classes": 3}
    resnet = parts.ResNet(stage_blocks=[1], stage_filters=[4], stem="cifar", **sizes)
    with mtf_lib.Trainer(resnet, tmp_path / "a", "batch:2", batch_size=4) as trainer:
        trainer.train(data, 2)
        right = trainer.predict({"image": PICTURES}).argmax(1) == LABELS
        assert trainer.evaluate(data)["accuracy"] == pytest.approx(right.mean())
    stack = parts.Stack(parts.Block([("attention", parts.BlockAttention(2, 4, size=24))]), 1)
    model = parts.ImageTransformer(d_model=8, decoder=stack, **sizes)
    with mtf_lib.Trainer(model, tmp_path / "b", "batch:2", batch_size=4) as trainer:
        trainer.train(data, 2)
        assert trainer.sample_images(3).shape == (3, 8, 8, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sample"], "use mtf classify"),
        (["classify", "--input={text}"], "holds no .npz and no image"),
        (["score", "--input={text}"], "for models of text"),
        (["eval", "--data={images}", "--gin_param=classes=['a', 'b']"], "the model lacks: ant"),
    ],
)
def test_a_mistake_is_named(arguments, message, resnet_run, image_folders, text_file):
    given = (x.format(text=text_file, images=image_folders) for x in arguments)
    result = mtf(*given, f"--model_dir={resnet_run}")
    assert result.status == 2 and message in result.err


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    """The images, and files of 1,437 to train on and of 360 held out."""
    bundled, folder = load_digits(), tmp_path_factory.mktemp("digits")
    images = np.uint8(bundled.images * 15)
    held, kept = np.split(np.random.default_rng(0).permutation(len(images)), [360])
    paths = (
        write_npz(folder / f"{name}.npz", images[part], bundled.target[part])
        for name, part in (("kept", kept), ("held", held))
    )
    return images[kept], images[held], *paths


@pytest.mark.slow
def test_a_small_resnet_reads_digits_on_tiles(digits, tmp_path):
    model = ["--gin_file=models/resnet_small.gin", "--gin_param=image_size=8", *TILES]
    more = "--gin_param=colors=1", "--steps=400", f"--eval_data={digits[3]}"
    train_on_images(tmp_path, digits[2], *model, *more)
    print(accuracy := metrics(tmp_path, "eval_loss")[-1]["eval_accuracy"])
    assert accuracy >= 0.97


@pytest.mark.slow
def test_the_image_transformer_beats_a_histogram_for_each_pixel(digits, tmp_path):
    kept, held, kept_file, held_file = digits
    counts = (kept[..., None] == np.arange(0, 241, 15)).sum(0) + 0.5  # It knows the 17 values.
    shares = counts / counts.sum(-1, keepdims=True)
    histogram = -np.log2(np.take_along_axis(shares[None], held[..., None] // 15, -1)).mean()

    sizes = {"colors": 1, "d_model": 32, "d_ff": 64, "d_kv": 16, "num_layers": 2, "batch_size": 32}
    model = tiled_transformer(**sizes, warmup_steps=1000, **{"ImageTransformer.conditional": False})
    train_on_images(tmp_path, kept_file, *model, *TILES, "--steps=800", f"--eval_data={held_file}")
    print(bits := metrics(tmp_path, "eval_loss")[-1]["eval_bits_per_dim"], histogram)
    assert bits < histogram - 0.05
