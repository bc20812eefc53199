"""Times decoding of t5-small here and in `transformers`, text in and text out, in turn."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import as_the_command  # noqa: F401

MODEL, NEW_TOKENS = "google-t5/t5-small", 64
SENTENCES = [
    "The museum opens at nine, and the first guided tour leaves half an hour later.",
    "We could not find the keys.",
    "After three weeks of rain the river rose above its banks and flooded the lower town.",
    "She teaches mathematics at a small school in the mountains.",
    "Prices have risen faster than wages, so many families are spending less on holidays.",
    "Please close the window before you leave.",
    "The committee will publish its report in March, once all the witnesses have been heard.",
    "My neighbour repairs old bicycles and gives them to children.",
]
LANGUAGES = "German", "French"
PROMPTS = [f"translate English to {name}: {text}" for name in LANGUAGES for text in SENTENCES]
# The batch size, the beam size, and our length penalty and theirs. The two have different
# formulas, so only with none do they run the same search. The last rows have both defaults.
CASES = [(1, 1, 0, 1), (16, 1, 0, 1), (1, 4, 0, 0), (16, 4, 0, 0), (1, 4, 0.6, 1), (16, 4, 0.6, 1)]


def their_decoder(batch_size: int, beams: int, penalty: float) -> Callable[[], list[str]]:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL).eval()

    @torch.inference_mode()
    def decode() -> list[str]:
        texts = []
        for first in range(0, len(PROMPTS), batch_size):
            given = tokenizer(PROMPTS[first:][:batch_size], return_tensors="pt", padding=True)
            ids = model.generate(
                **given, num_beams=beams, length_penalty=penalty, max_new_tokens=NEW_TOKENS
            )
            texts += tokenizer.batch_decode(ids, skip_special_tokens=True)
        return texts

    return decode


def timed(work: Callable, *arguments: object, **options: object) -> tuple[float, object]:
    start = time.perf_counter()
    result = work(*arguments, **options)
    return time.perf_counter() - start, result


def compare(model_dir: str, case: tuple, rounds: int) -> str:
    import mtf_lib

    batch_size, beams, our_penalty, their_penalty = case
    theirs = their_decoder(batch_size, beams, their_penalty)
    options = {"batch_size": batch_size, "beam_size": beams, "length_penalty": our_penalty}
    ready, predict = timed(
        mtf_lib.Predictor, model_dir, input_length=32, max_new_tokens=NEW_TOKENS, **options
    )
    with predict:
        same = sum(a == b for a, b in zip(predict(PROMPTS), theirs(), strict=True))
        times = [(timed(theirs)[0], timed(predict, PROMPTS)[0]) for _ in range(rounds)]
    peer, ours = map(statistics.median, zip(*times, strict=True))
    return (
        f"batch {batch_size:2}, beam {beams}, penalties {our_penalty} and {their_penalty}: "
        f"transformers {peer:.2f} s, mtf_lib {ours:.2f} s, {peer / ours:.2f}x as fast; "
        f"{same} of {len(PROMPTS)} texts equal; {ready:.0f} s to load and compile"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        importing = ["import", f"--from={MODEL}", f"--model_dir={folder}"]
        subprocess.run([sys.executable, "-m", "mtf_lib", *importing], check=True)
        for case in CASES:
            print(compare(folder, case, options.rounds), flush=True)


if __name__ == "__main__":
    main()
