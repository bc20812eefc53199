"""Times routing and dispatch, forward and backward, at 1, 10 and 100 times W's tokens.

The experts are made so narrow that their own work does not count.
"""

import statistics
import timeit

import as_the_command  # noqa: F401
import numpy as np
from workload import Workload

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.layout import Placement
from mtf_lib.core.random import RandomStream
from mtf_lib.core.step import building
from mtf_lib.layers.context import Context
from mtf_lib.moe.experts import Experts
from mtf_lib.moe.layer import MixtureOfExperts
from mtf_lib.moe.routers.switch import Switch
from mtf_lib.runners.xla import devices
from mtf_lib.runners.xla.runner import XlaRunner

CASES = {
    "groups of 1024": {},
    "one group": {"group_size": 2**20},
    "dropless": {"capacity_factor": None},
}
FACTORS = (1, 10, 100)
ROUNDS = 9


def prepare(layer: MixtureOfExperts, rows: int):
    """A function that runs one pass, and the bytes of scratch memory that it needs."""
    runner = XlaRunner(Placement())
    dims = mtf.convert_to_shape(
        f"batch:{rows},length:{Workload.length},d_model:{Workload.d_model}"
    ).dims
    with building(runner.placement) as graph:
        x, ones = graph.input("x", dims, tf.float32), graph.input("ones", dims[:2])
        y = layer(x, Context.of_rows(ones, ones, RandomStream(graph.input("seed")))).value
        (slope,) = mtf.gradients([mtf.reduce_sum(mtf.square(y))], [x])
        step = graph.finish("dispatch", {"total": mtf.reduce_sum(slope)})
    runner.initialize(list(step.variables.values()), seed=0)
    executable, shape = runner.compile(step), [dim.size for dim in dims]
    batch = {
        "x": np.random.default_rng(0).normal(size=shape),
        "ones": np.ones(shape[:2]),
        "seed": 0,
    }
    inputs = executable.place(batch)
    scratch = executable.compiled.memory_analysis().temp_size_in_bytes
    return lambda: float(executable(inputs, runner.variables)["total"]), scratch


def main() -> None:
    devices.start(None)
    for name, settings in CASES.items():
        layer = MixtureOfExperts(32, Experts(4), Switch(), **settings)
        for factor in FACTORS:
            run, scratch = prepare(layer, Workload.rows * factor)
            run()
            median = statistics.median(timeit.repeat(run, number=1, repeat=ROUNDS))
            tokens = factor * Workload.rows * Workload.length
            print(f"{name:15}{tokens:8} tokens {1000 * median:8.1f} ms {scratch / 1e6:8.1f} MB")


if __name__ == "__main__":
    main()
