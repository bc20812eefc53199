"""`mtf sample`."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from mtf_lib.cli.common import configure, started_runner, trained_run
from mtf_lib.core import files
from mtf_lib.core.errors import UserError
from mtf_lib.core.progress import log
from mtf_lib.decoding.choice import Sampling
from mtf_lib.jobs.restoring import agreed_candidates, restore_first
from mtf_lib.jobs.sampling import Generation, Sampler


def _prompts(options: Namespace) -> list[str]:
    if options.input is None:
        for number, prompt in enumerate(options.prompt or [], 1):
            files.check_text("--prompt", prompt, number)
        return options.prompt or [""]
    if options.prompt:
        raise UserError("Give --prompt or --input, not both.")
    lines = [line for _, line in files.read_lines(files.absolute(options.input))]
    prompts = [line for line in lines if line.strip()]
    if not prompts:
        raise UserError(f"{options.input} is empty: it holds no prompt.")
    if len(prompts) < len(lines):
        log.warning("Left out %d blank line(s) of %s.", len(lines) - len(prompts), options.input)
    return prompts


@contextmanager
def _destination(path: str | None) -> Iterator[IO[str]]:
    if path is None:
        yield sys.stdout
        return
    try:
        with files.gfile.GFile(files.absolute(path), "w") as file:
            file.write("")  # Opens it, so that a bad path is reported before the work.
            yield file
    except files.STORAGE_ERRORS as error:
        raise UserError(f"Cannot write {path}: {files.reason(error)}.") from error


def _line(options: Namespace, prompt: str, output: str) -> str:
    if options.json:
        return json.dumps({"input": prompt, "output": output})
    if options.input is None:
        return prompt + output
    return output.replace("\\", "\\\\").replace("\n", "\\n").replace("\r", "\\r")


def run(options: Namespace) -> None:
    sampling = Sampling(options.temperature, options.top_k, options.top_p)
    generation = Generation(options.max_new_tokens, sampling, options.truncate)
    prompts = _prompts(options)
    if (
        options.input
        and options.output
        and files.absolute(options.input) == files.absolute(options.output)
    ):
        raise UserError(f"--output would overwrite the prompts in {options.input}.")
    model_dir = trained_run(options)
    config = configure(options, {}, model_dir)
    with started_runner(options, config) as runner:
        vocabulary = config.vocabulary()
        model = config.model(vocabulary)
        sampler = Sampler(runner, model, vocabulary, generation, config.data.batch_size)
        choices = agreed_candidates(runner, model_dir, options.checkpoint)
        restore_first(runner, choices, sampler.variables, vocabulary)

        leads = runner.hosts.leads
        with _destination(options.output if leads else None) as file:
            for prompt, output in zip(prompts, sampler(prompts, config.run.seed), strict=True):
                if leads:
                    file.write(_line(options, prompt, output) + "\n")
