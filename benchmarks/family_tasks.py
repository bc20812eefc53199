"""Made-up data on which a family must use what is special about it."""

import functools
import json
import random
from collections.abc import Callable
from pathlib import Path

import numpy as np

LETTERS = "abcdefghijklmnop"
SIZES = {"train": 50_000, "held_out": 1_000}


def letters(draw: random.Random, least: int, most: int, alphabet: str = LETTERS) -> str:
    return "".join(draw.choices(alphabet, k=draw.randint(least, most)))


def trigram(draw: random.Random) -> tuple[str, str]:
    """Whether a text has `xyz`. Every other text has those letters in another order."""
    planted = draw.choice(["xyz", draw.choice(["xzy", "yxz", "yzx", "zxy", "zyx"])])
    return letters(draw, 0, 10) + planted + letters(draw, 0, 10), str(int(planted == "xyz"))


def correction(draw: random.Random) -> tuple[str, str]:
    """Deletes the one `x`, and turns the one `y` into `zz`."""
    text = letters(draw, 1, 8) + "x" + letters(draw, 1, 8) + "y" + letters(draw, 1, 8)
    return text, text.replace("x", "").replace("y", "zz")


def facts(draw: random.Random) -> tuple[str, str]:
    """Four facts give a letter a digit each, and the question is one of those letters.

    The answer states the fact.
    """
    known = {name: draw.choice("0123456789") for name in draw.sample(LETTERS, 4)}
    asked = draw.choice(list(known))
    return "".join(f"{name}{digit}\n" for name, digit in known.items()) + asked, asked + known[
        asked
    ]


def balance(draw: random.Random) -> tuple[str, str]:
    """The share of `a` less that of `b`."""
    text = letters(draw, 5, 20, "abcd")
    return text, f"{(text.count('a') - text.count('b')) / len(text):.4f}"


def cipher(draw: random.Random, are_pairs: bool) -> tuple[str, str]:
    """Eight letters of falling frequency, and their substitutes. Unpaired, each side is drawn."""

    def text() -> str:
        return "".join(draw.choices(LETTERS[:8], [0.75**n for n in range(8)], k=12))

    source = text()
    return source, (source if are_pairs else text()).translate(
        str.maketrans("abcdefgh", "nkpiomjl")
    )


def reachable(draw: np.random.Generator, count: int) -> dict[str, np.ndarray]:
    """Which of 16 nodes hear the marked one within three hops."""
    edges = (draw.random((count, 16, 16)) < 0.13).astype(np.int32)
    nodes = np.eye(16, dtype=np.int32)[draw.integers(16, size=count)]
    labels = nodes
    for _ in range(3):
        labels = (labels + np.einsum("gij,gj->gi", edges, labels) > 0).astype(np.int32)
    return {"nodes": nodes, "edges": edges, "labels": labels}


def motifs(draw: np.random.Generator, count: int) -> dict[str, np.ndarray]:
    """Counts whose rate is 1 in a bin of 128 bases, and 8 where a motif of 8 is planted in it."""
    bases = draw.integers(4, size=(count, 4, 128), dtype=np.int32)
    has_motif = draw.random((count, 4)) < 0.5
    for example, place in np.argwhere(has_motif):
        start = draw.integers(120)
        bases[example, place, start : start + 8] = [0, 1, 2, 3, 3, 0, 2, 2]
    counts = draw.poisson(np.where(has_motif, 8, 1)).astype(np.float32)
    return {"bases": bases.reshape(count, -1), "counts": counts[..., None]}


PAIRS: dict[str, Callable] = {x.__name__: x for x in (trigram, correction, facts, balance)}
ARRAYS: dict[str, Callable] = {x.__name__: x for x in (reachable, motifs)}


def data(task: str, split: str, folder: Path) -> str:
    """What to give as `--data` for 'train' or 'held_out'. Other tasks are the generated pairs."""
    seed = list(SIZES).index(split)
    if task in ARRAYS:
        path = folder / f"{task}.{split}.npz"
        np.savez(path, **ARRAYS[task](np.random.default_rng(seed), SIZES[split]))
    elif task in PAIRS or task == "unpaired":
        path = folder / f"{task}.{split}.jsonl"
        draw = random.Random(seed)
        make = PAIRS.get(task) or functools.partial(cipher, are_pairs=split == "held_out")
        pairs = (make(draw) for _ in range(SIZES[split]))
        path.write_text("".join(json.dumps({"inputs": a, "targets": b}) + "\n" for a, b in pairs))
    else:
        name, sign, lengths = task.partition("#")
        return f"generated:{name}@{'validation' if seed else 'train'}{sign}{lengths}"
    return str(path)
