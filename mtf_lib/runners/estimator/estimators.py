"""Finding the TPU, and making the TPUEstimator."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mtf_lib.cluster import cloud_tpu
from mtf_lib.cluster.settings import Cluster
from mtf_lib.compat.estimator import drop_unwanted_hooks, tpu_metadata
from mtf_lib.compat.tensorflow import tf, tf1
from mtf_lib.system.errors import JobError

_JOB = "worker"


def use_loops_of_version_1() -> None:
    """Upstream creates variables from inside the TPU's training loop, which only those allow."""
    tf1.disable_control_flow_v2()


@dataclass(frozen=True)
class Tpu:
    """The addresses of a TPU's workers. There are none if its chips are in this machine."""

    workers: tuple[str, ...] = ()

    @classmethod
    def find(cls, cluster: Cluster) -> "Tpu":
        if cluster.tpu == cloud_tpu.LOCAL:
            return cls()
        client = cloud_tpu.make_client(cluster)
        return cls(tuple(cloud_tpu.worker_addresses(client)))

    @property
    def master(self) -> str:
        return f"grpc://{self.workers[0]}" if self.workers else ""

    def count_cores(self) -> int:
        cluster_def = _session_config(self).cluster_def if self.workers else None
        try:
            found = tpu_metadata(self.master, cluster_def)
        except (ValueError, RuntimeError, tf.errors.OpError) as error:
            raise JobError(f"Cannot reach the TPU at '{self.master}': {error}") from error
        if not found.num_cores:
            raise JobError(
                "TensorFlow sees no TPU core. On a TPU VM, keep the TensorFlow that came with its "
                "runtime: the one from PyPI cannot drive the chips."
            )
        return found.num_cores


def _session_config(tpu: Tpu | None) -> Any:
    config = tf1.ConfigProto(allow_soft_placement=True)
    if tpu and tpu.workers:
        config.cluster_def.CopyFrom(tf.train.ClusterSpec({_JOB: tpu.workers}).as_cluster_def())
    return config


def make_estimator(
    model_fn: Callable[..., Any], tpu: Tpu | None, iterations_per_loop: int, scratch: str
) -> Any:
    """One that neither saves nor logs. A "batch" of it is all the inputs of one step."""
    api = tf1.estimator.tpu
    config = api.RunConfig(
        master=tpu.master if tpu else None,
        model_dir=scratch,
        session_config=_session_config(tpu),
        save_checkpoints_steps=None,
        save_checkpoints_secs=None,
        save_summary_steps=0,
        log_step_count_steps=None,
        tpu_config=api.TPUConfig(
            iterations_per_loop=iterations_per_loop,
            num_cores_per_replica=1,
            per_host_input_for_training=api.InputPipelineConfig.BROADCAST,
        ),
    )
    sizes = {f"{mode}_batch_size": 1 for mode in ("train", "eval", "predict")}
    estimator = api.TPUEstimator(
        model_fn, config=config, use_tpu=bool(tpu), export_to_tpu=False, **sizes
    )
    drop_unwanted_hooks(estimator)
    return estimator
