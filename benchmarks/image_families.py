"""Trains a small model of each family of images on digits, and gives held-out figures.

python benchmarks/image_families.py [NAME ...] [--sheets docs/pictures]
"""

import argparse
import functools
import json
import math
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import as_the_command  # noqa: F401
import digits
import numpy as np
from learning import mtf
from PIL import Image

from mtf_lib.data.images.pictures import as_png, contact_sheet

SMALL = (
    "image_size=8 colors=1 batch_size=64 learning_rate=0.004 warmup_steps=50 Training.pictures=0 "
    "Training.eval_every=0 Schedule.factors='linear_warmup*linear_decay' "
    "Schedule.decay_fraction=0.5"
)
RING = 127.5 + 100 * np.exp(2j * np.pi * np.arange(8) / 8).view(float).reshape(8, 2)
RING_STDDEV = 5


@dataclass(frozen=True)
class Check:
    """A model's gin file, bindings that go over `SMALL`, and what to compare its metric with.

    Attributes:
        sheets: For each sheet that it draws, the flags of `mtf sample`. HELD_OUT is some digits.
    """

    model: str
    steps: int
    bindings: str
    metric: str
    baseline: Callable[[], float]
    sheets: tuple[str, ...] = ()


def classifier(model: str, steps: int, bindings: str) -> Check:
    return Check(model, steps, bindings, "accuracy", digits.logistic_regression)


def of_numbers(model: str, bindings: str = "", *sheets: str) -> Check:
    """An autoencoder with 8 latents."""
    settings = f"{CODER} halvings=3 latent_size=8 {bindings}"
    pca = functools.partial(digits.pca, 8)
    return Check(f"autoencoder_{model}", 1000, settings, "error", pca, sheets)


def of_bits(model: str, bindings: str, *sheets: str) -> Check:
    """An autoencoder with 32 bits."""
    signs = functools.partial(digits.signs_of_pca, 32)
    return Check(f"autoencoder_{model}", 1000, f"{CODER} {bindings}", "error", signs, sheets)


def on_the_ring(model: str, bindings: str) -> Check:
    settings = f"image_size=(1,2) halvings=0 d_model=64 batch_size=128 GAN.noise_size=8 {bindings}"
    return Check(model, 6000, settings, "rarest_mode", lambda: 1 / 8)


CODER = "d_model=32 Autoencoder.max_channels=64 batch_size=32"
BITS = "halvings=3 latent_size=32 SignBottleneck.warmup_steps=300"
CODES = "halvings=2 latent_size=8 num_codes=256 VectorQuantizer.decay=0.95"
BLOCKS = "d_model=32 d_ff=64 num_heads=2 d_kv=16 num_layers=2 dropout_rate=0.0"
PIXELS = f"{BLOCKS} batch_size=16 Update.optimizer=@AdamW() FeedForward.dropout_rate=0.1"
DENSE = "dropout_rate=0.2"
GAN = "d_model=128 GAN.channels=32 GAN.noise_size=16 learning_rate=0.001"
DRAW = "--num_images=36"
MORPH = "--input=HELD_OUT --interpolate=6"
CHECKS = {
    "dense": classifier("basic_fc_relu", 1000, DENSE),
    "xception": classifier("xception", 400, "d_model=32 num_layers=1 dropout_rate=0.1"),
    "shake_shake": classifier(
        "shake_shake", 400, "d_model=16 ShakeShake.stage_blocks=1 learning_rate=0.2"
    ),
    "revnet": classifier(
        "revnet",
        400,
        "RevNet.stem='cifar' RevNet.stage_blocks=[1,1] RevNet.stage_filters=[8,16] "
        "RevNet.crop_share=1.0 learning_rate=0.2",
    ),
    "vit": classifier("vit", 1500, f"{BLOCKS} patch_size=4 d_model=64 d_ff=128 dropout_rate=0.1"),
    "attacked": Check("basic_fc_relu", 1000, DENSE, "under_attack", lambda: 0.1),
    "adversarial": Check(
        "basic_fc_relu",
        1000,
        f"{DENSE} Run.objective=@AdversarialTraining() AdversarialTraining.epsilon=32",
        "under_attack",
        lambda: 0.1,
    ),
    "plain": of_numbers("basic", "", MORPH),
    "residual": of_numbers("residual"),
    "autoregressive": of_numbers("autoregressive", "", DRAW),
    "vae": of_numbers("residual_vae", "GaussianBottleneck.warmup_steps=500", DRAW),
    "signs": of_bits("basic_discrete", BITS, DRAW),
    "ordered": of_bits("ordered_discrete", BITS),
    "hash": of_bits("semantic_hash", f"{BITS} SemanticHash.warmup_steps=300"),
    "stacked": of_bits(
        "stacked", f"{BITS} halvings=2 latent_size=16 stacked/SignBottleneck.size=32", DRAW
    ),
    "gumbel": of_bits("gumbel", f"{CODES} GumbelBottleneck.warmup_steps=1000"),
    "vq": of_bits("vq", CODES, "--input=HELD_OUT"),
    "em": of_bits("em", CODES),
    "dual": Check(
        "autoencoder_dual_discrete",
        1000,
        f"{CODER} {BITS} Autoencoder.shared_latents=24 Autoencoder.residual_blocks=0",
        "error_from_source",
        digits.mean_image,
        ("--input=HELD_OUT",),
    ),
    "ring": on_the_ring("gan", "learning_rate=0.001"),
    "sliced_ring": on_the_ring("sliced_gan", "GAN.directions=32 learning_rate=0.001"),
    "gan": Check("gan", 2000, GAN, "rarest_class", lambda: 0.1, (DRAW,)),
    "sliced_gan": Check(
        "sliced_gan", 2000, f"{GAN} GAN.directions=128", "rarest_class", lambda: 0.1, (DRAW,)
    ),
    "glow": Check(
        "glow",
        1000,
        "d_model=32 num_layers=4 Glow.num_levels=2 Glow.pixel_levels=17",
        "bits_per_dim",
        digits.gaussian,
        (f"{DRAW} --temperature=0.7", MORPH),
    ),
    "pixels": Check("image_transformer", 800, PIXELS, "bits_per_dim", digits.histograms),
    "logistics": Check(
        "image_transformer_dmol", 800, PIXELS, "bits_per_dim", digits.histograms, (DRAW,)
    ),
    "img2img": Check(
        "img2img_transformer",
        800,
        f"{PIXELS} source_size=4",
        "bits_per_dim",
        digits.histograms,
        ("--input=HELD_OUT --temperature=0.7",),
    ),
}


def drawn(run: list[str], folder: Path, *flags: str) -> np.ndarray:
    paths = mtf("sample", *run, f"--output={folder}/drawn", *flags).split()
    return np.array([np.asarray(Image.open(path), float) for path in paths])


def measure(metric: str, run: list[str], held_out: Path) -> dict[str, float]:
    """The figures of a trained run."""
    if metric == "rarest_mode":
        points = drawn(run, held_out.parent, "--num_images=2000")
        is_near = np.linalg.norm(points - RING, axis=-1) < 3 * RING_STDDEV
        return {metric: is_near.mean(0).min(), "near_a_mode": is_near.mean(0).sum()}
    if metric == "rarest_class":
        images = drawn(run, held_out.parent, "--num_images=1000").reshape(-1, 64)
        shares = digits.classifier().predict_proba(images / 255)
        counts = np.bincount(shares.argmax(1), minlength=10)
        return {metric: counts.min() / len(images), "confidence": shares.max(1).mean()}
    if metric == "error_from_source":
        images = drawn(run, held_out.parent, f"--input={held_out}")
        return {metric: math.sqrt(np.mean(np.square(images - digits.split("held_out")["image"])))}
    if metric == "under_attack":
        attack = "attack", *run, f"--data={held_out}", "--epsilon", 0, 32
        lines = (
            mtf(*attack, f"--attack={kind}").splitlines() for kind in ("random", "fgsm", "pgd")
        )
        records = [json.loads(line) for some in lines for line in some]
        return {x["attack"] if x["epsilon"] else "clean": x["accuracy"] for x in records}
    found = json.loads(mtf("eval", *run, f"--data={held_out}"))
    found["error"] = math.sqrt(found.get("squared_error", 0))
    return {name: found[name] for name in (metric, "loss", "codes_in_use") if name in found}


def figures(name: str, folder: Path, sheets: Path | None) -> dict[str, float]:
    """Trains one check's model, measures it, and writes its sheets into the folder `sheets`."""
    check = CHECKS[name]
    train, held_out = (digits.write(x, folder, name == "dual") for x in ("train", "held_out"))
    if check.metric == "rarest_mode":
        points = np.random.default_rng(0).normal(np.tile(RING, (1000, 1)), RING_STDDEV)
        np.savez(train, image=points[:, None])
    run = [f"--model_dir={folder}/run", "--mesh=batch:1"]
    mtf(
        *("train", *run, f"--gin_file=models/{check.model}.gin", f"--steps={check.steps}"),
        *(f"--data={train}", *(f"--gin_param={x}" for x in f"{SMALL} {check.bindings}".split())),
    )
    for number, flags in enumerate(check.sheets if sheets else ()):
        count = 7 if "--interpolate" in flags else 18
        np.savez(folder / "few.npz", **{k: x[:count] for k, x in np.load(held_out).items()})
        images = drawn(run, folder, *flags.replace("HELD_OUT", f"{folder}/few.npz").split())
        # A sheet shows only what the model has made. Glow's first and last frames are the data.
        rows = images.reshape(-1, 6, 8, 8, 1)[:, slice(1, -1) if flags == MORPH else slice(None)]
        sheet = contact_sheet(list(np.concatenate(rows)), columns=rows.shape[1])
        Path(f"{sheets}/{name}{'_between' * number}.png").write_bytes(as_png(sheet))
    return measure(check.metric, run, held_out) | {"baseline": check.baseline()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(CHECKS)}")
    parser.add_argument("--sheets", type=Path, metavar="DIR")
    options = parser.parse_args()
    for name in options.names or CHECKS:
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            results = figures(name, Path(folder), options.sheets)
        listed = ", ".join(f"{key} {value:.4g}" for key, value in results.items())
        print(f"{name}: {listed}, {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
