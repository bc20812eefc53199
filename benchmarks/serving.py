"""Tokens a second for 16 clients on SmolLM2-135M, in turn with transformers and llama.cpp.

It needs the extras [peers] and [serve], and llama.cpp's `llama-server`.
"""

import argparse
import functools
import os
import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import as_the_command  # noqa: F401
import numpy as np
import torch
from as_gguf import write_gguf
from servers import MTF_SERVE, Job, Reply, complete_all, started
from smol_lm import MODEL, imported
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    ContinuousBatchingConfig,
    GenerationConfig,
)

CLIENTS = 16
PROMPT_TOKENS = 16, 256
NEW_TOKENS = 16, 128
# Which of its forms of attention and of cache is faster depends on the processor.
LLAMA_FORMS = {
    "llama.cpp": [],
    "llama.cpp, plain float32 attention": ["-fa", "off", "-ctk", "f32", "-ctv", "f32"],
}


def draw_jobs(ids: Sequence[int], count: int, seed: int) -> list[Job]:
    """Passages of a text, so that no turn finds another's prompts in a cache."""
    random = np.random.default_rng(seed)
    jobs = []
    for _ in range(count):
        start = random.integers(len(ids) - PROMPT_TOKENS[1])
        prompt = ids[start : start + random.integers(*PROMPT_TOKENS, endpoint=True)]
        jobs.append(Job(list(prompt), int(random.integers(*NEW_TOKENS, endpoint=True))))
    return jobs


class Transformers:
    """Its two ways to batch. Neither pays for HTTP, and neither gives a time to the first token."""

    def __init__(self) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.eos_token
        self._model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def _reply(self, ids: Sequence[int]) -> Reply:
        return Reply(self.tokenizer.decode(ids, skip_special_tokens=True), len(ids), np.nan)

    def in_batches(self, jobs: Sequence[Job]) -> list[Reply]:
        """`generate`, on each batch of as many jobs as there are clients."""
        replies = []
        for first in range(0, len(jobs), CLIENTS):
            batch = jobs[first : first + CLIENTS]
            inputs = self.tokenizer.pad(
                {"input_ids": [x.prompt for x in batch]}, return_tensors="pt"
            )
            longest = max(job.new_tokens for job in batch)
            settings = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
            ids = self._model.generate(**inputs, max_new_tokens=longest, **settings)
            new = ids[:, inputs["input_ids"].shape[1] :].tolist()
            replies += [self._reply(x[: job.new_tokens]) for x, job in zip(new, batch, strict=True)]
        return replies

    def continuously(self, jobs: Sequence[Job]) -> list[Reply]:
        """Its continuous batching, with as many jobs at once as there are clients."""
        generation = GenerationConfig(do_sample=False, eos_token_id=-1)
        sizes = ContinuousBatchingConfig(page_size=32, num_blocks=512, max_batch_tokens=128)
        manage = self._model.continuous_batching_context_manager
        results = {}
        with manage(generation, continuous_batching_config=sizes) as manager:
            for number in range(len(jobs) + CLIENTS):
                if number >= CLIENTS:
                    result = manager.get_result()
                    results[int(result.request_id)] = self._reply(result.generated_tokens)
                if number < len(jobs):
                    manager.add_request(jobs[number].prompt, str(number), jobs[number].new_tokens)
        return [results[number] for number in range(len(jobs))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", required=True, type=Path, help="such as Tiny Shakespeare")
    parser.add_argument("--folder", required=True, type=Path, help="for the models")
    parser.add_argument("--llama_server", default="llama-server")
    parser.add_argument("--requests", type=int, default=48, help="in each turn")
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    gguf = options.folder / "float32.gguf"
    run = imported(options.folder)
    if not gguf.exists():
        write_gguf(MODEL, gguf)
    theirs = Transformers()
    ids = theirs.tokenizer.encode(options.text.read_text(), verbose=False)
    llama = [options.llama_server, "--offline", "-m", gguf, "-np", CLIENTS, "-c", CLIENTS * 512]
    llama += ["-t", len(os.sched_getaffinity(0)), "--cache-ram", 0]
    commands = {"mtf_lib": [*MTF_SERVE, f"--model_dir={run}"]}
    commands |= {name: [*llama, *form] for name, form in LLAMA_FORMS.items()}

    with ExitStack() as stack:
        programs = {
            name: functools.partial(complete_all, stack.enter_context(started(x)), clients=CLIENTS)
            for name, x in commands.items()
        }
        programs["transformers"] = theirs.in_batches
        programs["transformers, continuous"] = theirs.continuously
        rates = {name: [] for name in programs}
        replies = {name: [] for name in programs}
        for program in programs.values():
            program([Job(ids[n * 40 : n * 40 + 40], 4) for n in range(CLIENTS)])
        for turn in range(options.turns):
            jobs = draw_jobs(ids, options.requests, turn)
            for name, program in programs.items():
                start = time.perf_counter()
                replies[name] += (new := program(jobs))
                rates[name].append(sum(x.tokens for x in new) / (time.perf_counter() - start))
                assert [x.tokens for x in new] == [job.new_tokens for job in jobs], name
                print(f"{name}: {rates[name][-1]:.1f}", flush=True)

    for name in programs:
        rate = statistics.median(rates[name])
        ratios = [x / y for x, y in zip(rates["mtf_lib"], rates[name], strict=True)]
        median, worst = np.percentile([x.first_token_seconds for x in replies[name]], [50, 99])
        pairs = zip(replies[name], replies["mtf_lib"], strict=True)
        print(
            f"{name}: {rate:.1f} tokens a second, ours {statistics.median(ratios):.2f} times that; "
            f"first token {median:.2f} s, and {worst:.2f} s at the 99th percentile; "
            f"{sum(x.text == y.text for x, y in pairs)} of {len(replies[name])} texts equal ours"
        )


if __name__ == "__main__":
    main()
