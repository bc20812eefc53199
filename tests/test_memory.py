"""Memory that does not grow with what it should not. Run with -s to see the figures."""

import gc
import os
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import mtf_lib
from mtf_lib.runners.xla.program import Program
from tests.commands import ROOT
from tests.meshes import tiny_model

# The peak is read from inside, since a child's own count starts from its parent's size.
COMMAND = """
import atexit, re, sys
from mtf_lib.cli.main import main
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
main()
"""
TRAINERS = """
import gc, sys, tempfile, psutil, mtf_lib
from mtf_lib import parts
def model(number):
    experts = parts.MixtureOfExperts(2, parts.Experts(8), capacity_factor=None)
    last = experts if number % 10 == 0 else parts.FeedForward(8 + number)
    stack = parts.Stack(parts.Block([("last", last)]), 2, loop=number % 5 == 0)
    return parts.LanguageModel(vocab_size=258, max_length=8, d_model=8, decoder=stack)
closed, data = [], {"text": ["a-b-c", "x-y-z"]}
for number in range(200):
    with tempfile.TemporaryDirectory() as folder:
        with mtf_lib.Trainer(model(number), folder, "batch:2", batch_size=2) as trainer:
            trainer.train(data, steps=1)
            if number % 10 == 0:
                trainer.evaluate(data), trainer.sample("a", 2)
    closed.append(trainer)
    gc.collect()
    process = psutil.Process()
    print(process.memory_info().rss >> 20, process.num_threads(), process.num_fds())
"""


def output_of(program, *arguments, **environment):
    inherited = {name: x for name, x in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"}
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.check_output(command, env=inherited | environment, cwd=ROOT, text=True)


def peak_mib(*arguments, **environment):
    return int(output_of(COMMAND, *arguments, **environment).split()[-1]) >> 10


@pytest.mark.slow
def test_a_closed_trainer_holds_no_program_and_no_weights(tmp_path):
    import jax

    def alive():
        gc.collect()
        return sum(isinstance(x, Program) for x in gc.get_objects()), len(jax.live_arrays())

    before = alive()
    with mtf_lib.Trainer(tiny_model(vocab_size=258, layers=1), tmp_path) as trainer:
        trainer.train({"text": ["abc"]}, steps=1)
        assert alive() > before
    assert all(np.less_equal(alive(), before))
    with pytest.raises(mtf_lib.UserError, match="closed"):
        trainer.evaluate({"text": ["abc"]})


@pytest.mark.slow
def test_200_trainers_leave_memory_flat():
    memory, threads, files = np.loadtxt(output_of(TRAINERS).splitlines(), int).T
    print("MiB after 1, 20, 50, 100, 150 and 200 trainers:", memory[[0, 19, 49, 99, 149, 199]])
    assert memory[-20:].mean() < 1.05 * memory[40:60].mean()
    assert threads[-1] <= threads[20] + 2 and files[-1] <= files[20]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("experts", "sizes"),
    [
        ([], {"d_model": 8, "d_ff": 8192}),
        (["experts/top2.gin"], {"d_model": 8, "d_ff": 8192, "num_experts": 4}),
        (["experts/switch.gin"], {"d_model": 64, "d_ff": 4096, "num_experts": 16}),
    ],
    ids=["dense", "top-2", "switch"],
)
def test_evaluating_adds_at_most_a_tenth_to_the_peak(tmp_path, text_file, experts, sizes):
    sizes = sizes | {"num_layers": 1, "batch_size": 256, "sequence_length": 128}
    arguments = [f"--gin_file={name}" for name in ("models/lm_base.gin", *experts)]
    arguments += [f"--gin_param={k}={x}" for k, x in (sizes | {"Update.microbatches": 8}).items()]
    arguments += [f"--data={text_file}", "--steps=2", "--mesh=batch:1"]
    alone, evaluating = (
        peak_mib(
            "train",
            f"--model_dir={tmp_path}/{n}",
            *arguments,
            *more,
            MTF_CACHE_DIR=f"{tmp_path}/{n}c",
        )
        for n, more in enumerate([[], [f"--eval_data={text_file}", "--eval_every=1"]])
    )
    print(f"Training alone: {alone} MiB. With evaluation: {evaluating} MiB.")
    assert evaluating <= 1.1 * alone


def write_parquet(path, megabytes):
    """Random letters, which do not compress, in one row group: the worst case for a reader."""
    letters = np.random.default_rng(0).integers(97, 123, megabytes * 10**6, np.uint8)
    offsets = np.arange(0, len(letters) + 1, 2000, np.int32)
    texts = pa.StringArray.from_buffers(
        len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(letters)
    )
    pa.parquet.write_table(pa.table({"text": texts}), path, row_group_size=len(texts))


@pytest.mark.slow
def test_a_large_parquet_corpus_is_prepared_in_the_memory_of_a_small_one(tmp_path):
    peaks = []
    for megabytes in 100, 1000:
        write_parquet(path := tmp_path / "a.parquet", megabytes)
        assert path.stat().st_size > 0.99 * megabytes * 10**6
        peaks.append(peak_mib("prepare", f"--data={path}", f"--output={tmp_path}/shards"))
        shutil.rmtree(tmp_path / "shards")
        path.unlink()
    print("MiB for 100 MB and for 1 GB:", peaks)
    assert peaks[1] < 1.05 * peaks[0]
