"""Latent Transformers beside an autoregressive one of the same size: accuracy, and time to decode.

python benchmarks/latent_transformers.py [NAME ...]
"""

import argparse
import random
import statistics
import tempfile
import time

import as_the_command  # noqa: F401
from families import SMALL
from family_tasks import LETTERS
from learning import mtf

from mtf_lib import Predictor

LENGTH = 31
SHIFTED = str.maketrans(LETTERS, LETTERS[5:] + LETTERS[:5])
STEPS = 1200
SIZES = f"{SMALL} num_layers=2 batch_size=16 sequence_length={LENGTH + 1} learning_rate=0.002"
CODED = "LatentTransformer.warmup_steps=300"
MODELS = {
    "transformer": "EncoderDecoder.embedding_stddev=0.125",
    "transformer_ae": f"{CODED} SemanticHash.size=6 SemanticHash.warmup_steps=300",
    "transformer_nat": f"{CODED} VectorQuantizer.num_codes=64 VectorQuantizer.decay=0.95",
    "transformer_vae_flow_prior": "FlowTransformer.warmup_steps=300 FlowTransformer.flow_steps=2 "
    "FlowTransformer.latent_size=16",
}


def trained(name: str, folder: str) -> str:
    mtf(
        *("train", f"--model_dir={folder}/{name}", "--mesh=batch:1", f"--steps={STEPS}"),
        *(f"--gin_file=models/{name}.gin", f"--data=generated:shift#{LENGTH}"),
        *(f"--gin_param={x}" for x in f"{SIZES} {MODELS[name]}".split()),
    )
    return f"{folder}/{name}"


def milliseconds(predictors: dict[str, Predictor], texts: list[str]) -> dict[str, float]:
    """For each predictor, the median time of a call. They take turns."""
    times: dict[str, list[float]] = {name: [] for name in predictors}
    for _ in range(31):
        for name, predictor in predictors.items():
            start = time.perf_counter()
            predictor(texts)
            times[name].append(1000 * (time.perf_counter() - start))
    return {name: statistics.median(each) for name, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(MODELS)}")
    draw = random.Random(0)
    texts = ["".join(draw.choices(LETTERS, k=LENGTH)) for _ in range(512)]
    with tempfile.TemporaryDirectory() as folder:
        runs = {name: trained(name, folder) for name in parser.parse_args().names or MODELS}
        for rows in 1, 32:
            settings = {
                "batch_size": rows,
                "input_length": LENGTH + 1,
                "max_new_tokens": LENGTH + 1,
            }
            predictors = {k: Predictor(x, mesh="batch:1", **settings) for k, x in runs.items()}
            for name, spent in milliseconds(predictors, texts[:rows]).items():
                print(f"{name}: {spent:.2f} ms for {rows}", flush=True)
        for name, predictor in predictors.items():
            pairs = list(zip(predictor(texts), (x.translate(SHIFTED) for x in texts), strict=True))
            tokens = sum(a == b for pair in pairs for a, b in zip(*pair, strict=False)) / LENGTH
            exact = sum(output == target for output, target in pairs)
            print(f"{name}: {tokens / len(texts):.3f} of tokens, {exact / len(texts):.3f} exact")


if __name__ == "__main__":
    main()
