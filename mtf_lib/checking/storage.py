"""Saving a checkpoint from all the hosts, and reading it back on each."""

import math
import time
import uuid

import numpy as np

from mtf_lib.checking.comparison import seeded_value
from mtf_lib.checking.report import Finding
from mtf_lib.checkpoint.progress import Progress
from mtf_lib.checkpoint.reading import Checkpoint
from mtf_lib.checkpoint.writing import CheckpointWriter, Retention
from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.layout import ON_AXIS
from mtf_lib.core.variable import Variable
from mtf_lib.core.variables import Constant
from mtf_lib.runners.base import Runner
from mtf_lib.system import files
from mtf_lib.system.errors import JobError, UserError

_NAME = "save and restore"
_ELEMENTS = 2**20


def _variables(runner: Runner) -> list[Variable]:
    """One that is split over every axis, and a few that every device has whole."""
    mesh = runner.placement.mesh
    split = [mtf.Dimension(ON_AXIS + axis, size) for axis, size in mesh.axes if size > 1]
    shapes = {"split": [*split, mtf.Dimension("_values", math.ceil(_ELEMENTS / mesh.size))]}
    shapes |= {f"whole_{n}": [mtf.Dimension("_values", _ELEMENTS // 4)] for n in range(4)}
    return [
        Variable(name, mtf.Shape(dims), tf.float32, Constant(0)) for name, dims in shapes.items()
    ]


def _save_and_restore(runner: Runner, folder: str) -> Finding:
    """Saves seeded values under `folder`, puts the saved ones on the devices, and compares."""
    variables = _variables(runner)
    values = {x.name: seeded_value(x.name, tuple(x.shape.to_integer_list)) for x in variables}
    runner.restore(variables, lambda name, index: values[name][index])
    start = time.monotonic()
    CheckpointWriter(folder, Retention(), runner.hosts).write(Progress(""), runner.snapshot())
    seconds = time.monotonic() - start
    failure = None
    try:
        runner.restore(variables, Checkpoint(folder, 0).read)
    except (UserError, JobError) as error:
        failure = f"host {runner.hosts.index} cannot read it back: {error}"
    if failure := next(filter(None, runner.hosts.exchange("restore", failure)), None):
        return Finding(_NAME, False, failure)
    restored = runner.whole_variables()
    wrong = [name for name, x in values.items() if not np.array_equal(restored[name], x)]
    if wrong:
        return Finding(_NAME, False, f"'{wrong[0]}' came back with other values")
    size = sum(x.nbytes for x in values.values())
    return Finding(_NAME, True, f"exact, and {size / 2**20:.0f} MiB were saved in {seconds:.2g} s")


def check_storage(runner: Runner, model_dir: str) -> Finding:
    """Tries a checkpoint in a new folder under `model_dir`, which is then deleted."""
    hosts = runner.hosts
    folder = f"{model_dir}/check-{hosts.exchange('check', uuid.uuid4().hex)[0]}"
    try:
        finding = _save_and_restore(runner, folder)
    except (UserError, JobError) as error:
        finding = Finding(_NAME, False, f"{error} All hosts must be able to write to one folder.")
    hosts.exchange("check")
    if hosts.is_leader and files.exists(folder):
        files.retrying(f"delete {folder}", lambda: files.gfile.rmtree(folder))
    return finding
