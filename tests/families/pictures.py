"""Tiny models of each family of images, as gin files and bindings, and data for them."""

import numpy as np

from tests.commands import mtf
from tests.images import LABELS, PICTURES

_SMALL = "image_size=8 batch_size=4 d_model=4 num_layers=1 warmup_steps=1 dropout_rate=0.1"
_BLOCKS = "d_model=8 d_ff=8 num_heads=2 d_kv=4"
_CODES = "halvings=1 latent_size=4 num_codes=8"
_AUTOENCODERS = "basic autoregressive residual residual_vae basic_discrete residual_discrete "
_AUTOENCODERS += "ordered_discrete stacked semantic_hash gumbel vq em"
CLASSIFIERS = {
    "basic_fc_relu": "",
    "xception": "",
    "shake_shake": "ShakeShake.stage_blocks=1",
    "revnet": "RevNet.stage_blocks=[1,0] RevNet.stage_filters=[2,2] RevNet.stem='cifar'",
    "vit": f"{_BLOCKS} patch_size=4",
}
GENERATORS = {
    **{f"autoencoder_{name}": _CODES for name in _AUTOENCODERS.split()},
    "autoencoder_dual_discrete": f"{_CODES} Autoencoder.shared_latents=2",
    "gan": "GAN.channels=4 GAN.noise_size=4 halvings=1",
    "sliced_gan": "GAN.channels=4 GAN.noise_size=4 GAN.directions=6 halvings=1",
    "glow": "Glow.num_levels=2",
    "img2img_transformer": f"{_BLOCKS} source_size=2",
    "image_transformer_dmol": _BLOCKS,
}
OF_IMAGES = CLASSIFIERS | GENERATORS


def bindings(name, *more):
    return [*_SMALL.split(), *OF_IMAGES[name].split(), *more]


def write_pairs(folder):
    np.savez(folder / "pairs.npz", image=PICTURES, label=LABELS, source=255 - PICTURES)
    return folder / "pairs.npz"


def train(name, run, data, *flags, more=()):
    settings = (f"--gin_param={x}" for x in bindings(name, *more))
    usual = f"--model_dir={run}", f"--data={data}", "--steps=4", "--log_every=1", "--mesh=batch:1"
    result = mtf("train", *usual, f"--gin_file=models/{name}.gin", *settings, *flags)
    assert result.status == 0, result.err
    return run
