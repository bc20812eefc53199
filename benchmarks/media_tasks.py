"""Made-up recordings and pictures, on which the models of speech and of questions are checked."""

import csv
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image, ImageDraw

RATE = 16_000
LETTERS = "abcdefgh "
COLOURS = ("red", "lime", "blue", "yellow", "magenta", "cyan")
SHAPES = ("square", "ring", "bar", "cross")
# Each is said as the first form, and written as the second, which nobody would guess.
WORDS = {
    "zorbeck": "xorbeq",
    "flindoo": "phlyndu",
    "kwimsel": "qimzl",
    "trabney": "trabni",
    "voodrick": "vudryk",
    "snorvath": "snorvaph",
    "pelgrim": "pelgrym",
    "drazzle": "drazl",
}
VOICES = {"train": ("m1", "m3", "m5", "f1", "f3"), "held_out": ("m2", "f2")}


def _table(path: Path, rows: Iterable[Sequence[object]]) -> Path:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def _generator(split: str) -> np.random.Generator:
    return np.random.default_rng(int(split != "train"))


def write_tones(folder: Path, split: str, count: int) -> Path:
    """Two words of two or three letters. A letter is a noisy tone of 60 to 110 ms, then a pause."""
    random = _generator(split)
    rows = [("audio", "text")]
    for number in range(count):
        words = ("".join(random.choice(list(LETTERS[:-1]), random.integers(2, 4))) for _ in "ab")
        text = " ".join(words)
        sounds = []
        for letter in text:
            time = np.arange(random.integers(0.06 * RATE, 0.11 * RATE)) / RATE
            hertz = 300 * 1.35 ** LETTERS.index(letter)
            sounds += [0.3 * np.sin(2 * np.pi * hertz * time), np.zeros(RATE // 50)]
        samples = np.concatenate(sounds)
        name = f"{split}_{number}.wav"
        soundfile.write(folder / name, random.normal(samples, 0.05), RATE)
        rows.append((name, text))
    return _table(folder / f"{split}.csv", rows)


def write_made_up_words(folder: Path, split: str, count: int) -> Path:
    """Three of `WORDS`, spoken by espeak-ng. The splits share no voice and no sentence."""
    random = _generator(split)
    rows = [("audio", "text")]
    while len(rows) <= count:
        chosen = random.choice(len(WORDS), 3, replace=False)
        if (chosen.sum() % 4 == 0) == (split == "train"):
            continue
        said = [list(WORDS)[n] for n in chosen]
        name = f"{split}_{len(rows)}.wav"
        voice = f"en-us+{random.choice(VOICES[split])}"
        speed = str(random.integers(120, 170))
        command = "espeak-ng", "-v", voice, "-s", speed, "-w", str(folder / name), " ".join(said)
        subprocess.run(command, check=True)
        rows.append((name, " ".join(WORDS[word] for word in said)))
    return _table(folder / f"{split}.csv", rows)


def _drawn(
    shapes: Sequence[int], colours: Sequence[int], random: np.random.Generator
) -> Image.Image:
    """A picture of 16 by 16, with each shape in a quarter of its own."""
    image = Image.new("RGB", (16, 16))
    draw = ImageDraw.Draw(image)
    for shape, colour, quarter in zip(shapes, colours, random.permutation(4), strict=False):
        x, y = np.array(divmod(quarter, 2)) * 8 + random.integers(1, 3, 2)
        boxes = {
            "square": [(0, 0, 4, 4)],
            "ring": [(0, 0, 4, 0), (0, 4, 4, 4), (0, 0, 0, 4), (4, 0, 4, 4)],
            "bar": [(0, 2, 4, 2)],
            "cross": [(0, 2, 4, 2), (2, 0, 2, 4)],
        }
        for box in boxes[SHAPES[shape]]:
            draw.rectangle(np.add(box, (x, y, x, y)).tolist(), COLOURS[colour])
    return image


def write_single_shapes(folder: Path) -> Path:
    """Pictures of one shape, labelled by its kind and colour, for the frozen classifier."""
    random = np.random.default_rng(2)
    labels = random.integers(len(SHAPES) * len(COLOURS), size=4000)
    images = [_drawn([n % len(SHAPES)], [n // len(SHAPES)], random) for n in labels]
    np.savez(folder / "shapes.npz", image=np.stack(images), label=labels)
    return folder / "shapes.npz"


def write_questions(folder: Path, split: str, count: int, shuffled: bool = False) -> Path:
    """The colour of a named shape among three. If `shuffled`, each row names another's picture."""
    random = _generator(split)
    rows = [("image", "question", "answer")]
    for number in range(count):
        shapes, colours = random.permutation(len(SHAPES))[:3], random.permutation(len(COLOURS))[:3]
        _drawn(shapes, colours, random).save(folder / f"{split}_{number}.png")
        image = f"{split}_{(number + shuffled) % count}.png"
        rows.append((image, f"colour of {SHAPES[shapes[0]]}", COLOURS[colours[0]]))
    return _table(folder / f"{split}{'_shuffled' * shuffled}.csv", rows)
