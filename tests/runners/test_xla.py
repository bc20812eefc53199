import os
import subprocess
import sys

import numpy as np
import pytest

from mtf_lib.core.layout import Placement
from mtf_lib.jobs.training.step import Update, training_step
from mtf_lib.runners.xla import program_cache
from mtf_lib.runners.xla.lowering import lower
from mtf_lib.runners.xla.runner import XlaRunner
from tests.commands import ROOT, finish, losses, spawn, train
from tests.meshes import build, tiny_model
from tests.runners.test_collectives import INPUTS, PLACEMENT, X, collectives


def test_the_compiled_program_holds_real_collectives():
    runner = XlaRunner(Placement.parse(*PLACEMENT))
    text = runner.compile(build(collectives, INPUTS, runner.placement)).compiled.as_text()
    for name in "all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute":
        assert f" {name}(" in text


def test_variables_are_created_split_and_updated_in_place():
    runner = XlaRunner(Placement.parse("batch:2,model:4"))
    step = training_step(tiny_model(layers=1), Update(), runner.placement, 4, 8)
    runner.initialize(list(step.variables.values()), seed=0)
    before = dict(runner.variables)
    for name in "embedding", "optimizer/embedding/second_moment":
        assert [shard.data.shape for shard in before[name].addressable_shards] == [(32, 16)] * 8
    runner.run(step, {k: np.ones(x.shape.to_integer_list) for k, x in step.inputs.items()})
    assert all(x.is_deleted() for x in before.values())


def test_the_program_does_not_grow_with_the_mesh():
    few, many = (
        len(lower(training_step(tiny_model(layers=1), Update(), Placement.parse(mesh), 256, 8)).hlo)
        for mesh in ("batch:2,model:2", "batch:128,model:2")
    )
    assert many < 1.05 * few


RUN_WITHOUT_TENSORFLOW = """
import sys, numpy
from mtf_lib.runners.xla import devices
from mtf_lib.runners.xla.executable import Executable
from mtf_lib.runners.xla.program import Program
program = Program.from_json(sys.stdin.read())
executable = Executable(program, devices.arrange(program.mesh))
inputs = {spec.name: numpy.ones(spec.shape) for spec in program.inputs}
print(executable(executable.place(inputs), {})["count"], "tensorflow" in sys.modules)
"""


def test_a_lowered_program_runs_where_tensorflow_is_not_imported():
    program = lower(build(collectives, INPUTS, Placement.parse(*PLACEMENT)))
    command = [sys.executable, "-c", RUN_WITHOUT_TENSORFLOW]
    printed = subprocess.check_output(command, input=program.to_json(), text=True, cwd=ROOT)
    assert printed.split() == [str(len(X)), "False"]


@pytest.mark.slow
def test_a_second_launch_lowers_only_what_has_changed(tmp_path, text_file, monkeypatch):
    monkeypatch.setenv("MTF_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(program_cache, "lower", lambda x: names.append(x.name) or lower(x))

    def launch(name, *more):
        names.clear()
        return losses(train(tmp_path / name, text_file, "--mesh=batch:1", *more)), list(names)

    names = []
    expected, first = launch("first")
    assert first == ["initialization", "training"]
    assert launch("second") == (expected, [])
    assert launch("imports", "--module_import=json") == (expected, ["training"])
    changed, third = launch("changed", "--gin_param=Adafactor.decay_exponent=0.5")
    assert changed != expected and third == ["training"]
    for path in tmp_path.glob("cache/programs/*"):
        path.write_bytes(path.read_bytes()[:1000])
    assert launch("damaged") == (expected, first)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="it needs to choose a core")
def test_thousands_of_short_steps_with_collectives_do_not_hang_on_one_core(tmp_path, text_file):
    experts = "--gin_file=experts/top2.gin", "--gin_param=num_experts=8", "--gin_param=batch_size=8"
    run = train(tmp_path / "run", text_file, *experts, "--steps=1", "--mesh=batch:1")
    (tmp_path / "long.txt").write_text(text_file.read_text() * 100)
    process = spawn("eval", f"--model_dir={run}", f"--data={tmp_path}/long.txt", "--mesh=batch:8")
    os.sched_setaffinity(process.pid, [min(os.sched_getaffinity(0))])
    assert finish(process).records[0]["tokens"] > 300_000
