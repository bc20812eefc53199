"""Images for tests, and small models of them."""

import numpy as np
from PIL import Image

from mtf_lib.checkpoint.reading import candidates
from mtf_lib.compat.tensorflow import tf
from tests.commands import mtf

PICTURES = np.random.default_rng(0).integers(0, 256, (12, 8, 8, 3), np.uint8)
LABELS = np.arange(12) % 3
NAMES = ["ant", "bee", "cicada é"]
TILES = ["--gin_file=layouts/image_tiles.gin", "--mesh=rows:2,columns:2"]
TINY_RESNET = [
    "--gin_file=models/resnet_small.gin",
    *(f"--gin_param={x}" for x in ("image_size=8", "batch_size=4", "ResNet.stem_filters=4")),
    *(f"--gin_param=ResNet.stage_{x}" for x in ("blocks=[1, 1]", "filters=[4, 8]")),
]


def tiled_transformer(**macros):
    usual = {"image_size": 8, "d_model": 8, "d_ff": 8, "num_heads": 2, "d_kv": 4, "num_layers": 1}
    settings = usual | {"TileAttention.size": [2, 4], "ImageTransformer.conditional": True} | macros
    bindings = [f"--gin_param={k}={v}" for k, v in settings.items()]
    return ["--gin_file=presets/mtf_image_transformer_tiny_spatial2d.gin", *bindings]


def write_npz(path, images=PICTURES, labels=LABELS):
    np.savez(path, image=images, label=labels)
    return path


def write_folders(folder):
    for number, (picture, label) in enumerate(zip(PICTURES, LABELS, strict=True)):
        (folder / NAMES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(folder / NAMES[label] / f"{number:02d}.png")
    return folder


def train_on_images(model_dir, data, *more):
    usual = [f"--model_dir={model_dir}", f"--data={data}", "--steps=4", "--log_every=1"]
    result = mtf("train", *usual, *more)
    assert result.status == 0, result.err
    return model_dir


def resnet_formula(run, images, training=False):
    """The tiny ResNet in TensorFlow's own operations."""
    read = candidates(str(run))[0].read

    def layer(x, name, stride=1):
        kernel = read(f"{name}/kernel")
        x = tf.nn.conv2d(x, kernel, stride, [[0, 0], *[[len(kernel) // 2] * 2] * 2, [0, 0]])
        own = [read(f"{name}/{k}") for k in ("moving_mean", "moving_variance", "bias", "scale")]
        moments = tf.nn.moments(x, [0, 1, 2]) if training else own[:2]
        return tf.nn.batch_normalization(x, *moments, *own[2:], 1e-5)

    x = tf.nn.relu(layer((np.float32(images) / 255 - 0.45) / 0.225, "stem"))
    for block, stride in ("stage_0/block_0", 1), ("stage_1/block_0", 2):
        y = layer(tf.nn.relu(layer(x, f"{block}/layer_0", stride)), f"{block}/layer_1")
        x = tf.nn.relu(y + (layer(x, f"{block}/shortcut", 2) if stride > 1 else x))
    return np.mean(x, (1, 2)) @ read("labels") + read("labels_bias")
