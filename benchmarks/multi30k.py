"""Trains `translation_small` on Multi30k, English to German, and gives its BLEU on test2016.

The data is the folder data/multi30k-en-de of https://github.com/LividWo/Revisit-MMT. It is
lower-cased and tokenized, and is scored so. The length penalty is chosen on the validation set.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

PENALTIES = 0.6, 1.0, 1.5


def mtf(*arguments: object) -> str:
    command = [sys.executable, "-m", "mtf_lib", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def join_pieces(data: Path, folder: Path) -> None:
    """Copies the three splits, without the published cuts into subwords."""
    folder.mkdir(parents=True, exist_ok=True)
    for split in "train", "valid", "test.2016":
        for name in f"{split}.en", f"{split}.de":
            text = (data / name).read_text("utf-8")
            (folder / name).write_text(text.replace("@@ ", ""), "utf-8")


def train(folder: Path, steps: int) -> None:
    mtf(
        *("train", f"--model_dir={folder}/run", "--gin_file=models/translation_small.gin"),
        f"--data=aligned:{folder}/train.en,{folder}/train.de",
        f"--eval_data=aligned:{folder}/valid.en,{folder}/valid.de",
        *("--vocab=6000", f"--steps={steps}", "--eval_every=1000"),
    )


def bleu(folder: Path, split: str, penalty: float) -> float:
    translations = folder / f"{split}.{penalty}.de"
    sampled = mtf(
        *("sample", f"--model_dir={folder}/run", f"--input={folder}/{split}.en"),
        *("--beam_size=5", f"--length_penalty={penalty}"),
    )
    translations.write_text(sampled, "utf-8")
    files = f"--translation={translations}", f"--reference={folder}/{split}.de"
    return json.loads(mtf("bleu", *files, "--tokenize=none"))["bleu"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", required=True, type=Path, help="with train.en, train.de and so on"
    )
    parser.add_argument("--folder", required=True, type=Path, help="for the run, which resumes")
    parser.add_argument("--steps", type=int, default=6500)
    options = parser.parse_args()
    join_pieces(options.data, options.folder)
    start = time.monotonic()
    train(options.folder, options.steps)
    print(f"Trained for {(time.monotonic() - start) / 60:.0f} minutes", flush=True)
    scores = {penalty: bleu(options.folder, "valid", penalty) for penalty in PENALTIES}
    print(f"Validation BLEU by length penalty: {scores}", flush=True)
    best = max(scores, key=scores.__getitem__)
    print(f"test2016, with {best}: {bleu(options.folder, 'test.2016', best):.2f}")


if __name__ == "__main__":
    main()
