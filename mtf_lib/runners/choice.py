"""Choosing a runner that this installation can run, and starting it."""

import importlib
import importlib.metadata
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from mtf_lib.cluster.settings import Cluster
from mtf_lib.compat.tensorflow import HAS_ESTIMATOR, tf
from mtf_lib.core.layout import DeviceMesh, Placement
from mtf_lib.runners.base import Runner
from mtf_lib.system.checks import check_choice
from mtf_lib.system.errors import UserError

LEAST_JAX = (0, 6, 2)


def _why_unavailable(name: str) -> str | None:
    """A message that says why a runner cannot run in this installation, or None if it can.

    A runner is a backend that executes steps. Its `name` is 'xla' or 'estimator'.
    """
    if name == "estimator":
        if HAS_ESTIMATOR:
            return None
        return (
            f"The estimator runner needs TensorFlow 2.15, and this is {tf.__version__}. In a new "
            "environment of Python 3.10 or 3.11, and in a clone of mtf_lib, run: "
            "pip install '.[estimator]'"
        )
    version = importlib.metadata.version("jax")
    version_numbers = tuple(map(int, re.findall(r"\d+", version)))
    if version_numbers >= LEAST_JAX:
        return None
    return (
        f"The xla runner needs jax {'.'.join(map(str, LEAST_JAX))} or later, and this is "
        f"{version}. Install mtf_lib in a new environment, without the extra [estimator]."
    )


def check_installed(name: str) -> None:
    """Refuses a runner whose libraries are missing, and says how to install them."""
    if obstacle := _why_unavailable(name):
        raise UserError(obstacle)


def default_runner() -> str:
    """The name of the runner to use: 'xla', unless only 'estimator' is installed."""
    if _why_unavailable("xla") and not _why_unavailable("estimator"):
        return "estimator"
    return "xla"


@contextmanager
def start_runner(
    name: str | None,
    mesh: DeviceMesh | None,
    place: Callable[[DeviceMesh], Placement],
    cluster: Cluster,
    spare: bool = False,
) -> Iterator[Runner]:
    """Joins the job's other hosts and starts a runner, which is closed when the block ends.

    Args:
        name: 'xla' or 'estimator'. None chooses one.
        mesh: None puts all devices on one axis, `batch`.
        place: Gives the layout, once the mesh is known.
        spare: Divides a CPU finely enough for a larger mesh later in this process.
    """
    name = name or ("estimator" if cluster.tpu else default_runner())
    check_choice("runner", name, ["xla", "estimator"])
    check_installed(name)
    if spare and name == "xla":
        importlib.import_module("mtf_lib.runners.xla.devices").reserve()
    module = importlib.import_module(f"mtf_lib.runners.{name}.runner")
    with (
        module.connect(cluster) as hosts,
        closing(module.start(mesh, place, cluster, hosts)) as runner,
    ):
        yield runner
