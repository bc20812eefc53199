"""What guessing gains in greedy decoding for one client, each server in turn with a plain one.

Two larger SmolLM2s have SmolLM2-135M-Instruct as their draft. SmolLM2-135M gets heads, which are
trained on a text while the model stays as it is.
"""

import statistics
import time
import urllib.request
from collections.abc import Sequence
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families
from servers import MTF_SERVE, Job, complete, started
from smol_lm import ROWS, imported, mtf, prepare
from transformers import AutoTokenizer

LARGER = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 64
QUESTIONS = [
    "Write a Python function that tells whether a number is prime.",
    "Why is the sky blue?",
    "Tell a short story about a lighthouse.",
    "Give three tips for sleeping well.",
    "Write an email that asks for a day off.",
    "What is the difference between a list and a tuple?",
]


def accepted_share(url: str) -> float:
    with urllib.request.urlopen(f"{url}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    counts = {family.name: family.samples[0].value for family in families if family.samples}
    return counts["mtf_accepted_tokens"] / counts["mtf_guessed_tokens"]


def compare(name: str, run: Path, flags: Sequence[str], prompts: Sequence[list[int]]) -> None:
    """Prints the speeds of `run` with no guesses and with `flags`, and whether the texts agree."""
    serve = [
        *MTF_SERVE,
        f"--model_dir={run}",
        "--batch_size=1",
        "--chunk_size=32",
        "--context_length=256",
    ]
    with started([*serve, "--guesses=0"]) as plain, started([*serve, *flags]) as guessing:
        rates = {plain: [], guessing: []}
        texts = {plain: [], guessing: []}
        for prompt in prompts:
            for url in rates:
                start = time.perf_counter()
                reply = complete(url, Job(prompt, NEW_TOKENS), ignore_eos=False)
                rates[url].append(reply.tokens / (time.perf_counter() - start))
                texts[url].append(reply.text)
        gains = [x / y for x, y in zip(rates[guessing], rates[plain], strict=True)]
        print(
            f"{name}: {statistics.median(rates[plain]):.1f} tokens a second without guesses;",
            f"{statistics.median(gains):.2f} times that with them,",
            f"from {min(gains):.2f} to {max(gains):.2f}; {accepted_share(guessing):.0%} accepted;",
            f"equal texts: {texts[plain] == texts[guessing]}",
            flush=True,
        )


def with_a_draft(large: str, folder: Path) -> None:
    runs = {name: folder / name.partition("/")[2] for name in (large, SMALL)}
    for name, run in runs.items():
        if not run.exists():
            mtf("import", f"--from={name}", f"--model_dir={run}")
    tokenizer = AutoTokenizer.from_pretrained(SMALL)
    conversations = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(conversations, add_generation_prompt=True)["input_ids"]
    compare(f"{large} with a draft", runs[large], [f"--draft={runs[SMALL]}"], prompts)


def with_heads(steps: int, folder: Path) -> None:
    heads = folder / "heads"
    training = f"--init_from={imported(folder)}", f"--data={folder}/train.txt", *ROWS
    settings = "--objective=block_parallel", f"--steps={steps}", "--gin_param=Stack.loop=True"
    mtf("train", f"--model_dir={heads}", *training, *settings, "--freeze", "decoder", "embedding")
    tokenizer = AutoTokenizer.from_pretrained(SMALL)
    held_out = tokenizer.encode((folder / "held_out.txt").read_text(), verbose=False)
    compare("heads", heads, [], [held_out[n * 1000 : n * 1000 + 30] for n in range(len(QUESTIONS))])


def main() -> None:
    options, folder = prepare(__doc__)
    for large in LARGER:
        with_a_draft(large, folder)
    with_heads(options.steps, folder)


if __name__ == "__main__":
    main()
