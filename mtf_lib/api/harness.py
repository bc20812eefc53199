"""A saved run as a model of lm-evaluation-harness."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from mtf_lib.api.opening import opened_run
from mtf_lib.compat.gin import PrivateBindings
from mtf_lib.config.frozen import weights_flags
from mtf_lib.jobs.evaluation.harness_tasks import import_harness


@contextmanager
def harness_model(
    model_dir: str | os.PathLike[str],
    *,
    checkpoint: str | int = "latest",
    gin_params: str | Sequence[str] = (),
    mesh: str | None = None,
    layout: str | None = None,
    batch_size: int | None = None,
    weights: str | None = None,
) -> Iterator[Any]:
    """Gives a run as an `lm_eval.api.model.LM`, for `lm_eval.simple_evaluate`. Use it in a `with`.

    The arguments are the flags of `mtf eval`. The default `batch_size` is the run's.
    """
    import_harness()
    from mtf_lib.jobs.evaluation.harness_model import HarnessModel

    flags = {"Run.mesh": mesh, "Run.layout": layout, **weights_flags(weights)}
    opening = opened_run(model_dir, checkpoint, gin_params, flags, None, batch_size)
    with PrivateBindings().active(), opening as run:
        yield HarnessModel(run)
