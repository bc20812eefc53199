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
    """Switches TensorFlow to the loops of its version 1, for the whole process.

    Upstream creates variables from inside the TPU's training loop, which only those allow.
    """
    tf1.disable_control_flow_v2()


@dataclass(frozen=True)
class Tpu:
    """The addresses of a TPU's workers. There are none if its chips are in this machine."""

    workers: tuple[str, ...] = ()

    @classmethod
    def find(cls, cluster: Cluster) -> "Tpu":
        """Looks up the workers of the TPU that `--tpu` names."""
        if cluster.tpu == cloud_tpu.LOCAL:
            return cls()
        client = cloud_tpu.make_client(cluster)
        return cls(tuple(cloud_tpu.worker_addresses(client)))

    @property
    def master(self) -> str:
        """The address to open a session at: the first worker's, or "" for this machine."""
        return f"grpc://{self.workers[0]}" if self.workers else ""

    def count_cores(self) -> int:
        """Connects to the TPU, and asks how many cores it has."""
        cluster_def = _session_config(self).cluster_def if self.workers else None
        try:
            metadata = tpu_metadata(self.master, cluster_def)
        except (ValueError, RuntimeError, tf.errors.OpError) as error:
            raise JobError(f"Cannot reach the TPU at '{self.master}': {error}") from error
        if not metadata.num_cores:
            raise JobError(
                "TensorFlow sees no TPU core. On a TPU VM, keep the TensorFlow that came with its "
                "runtime: the one from PyPI cannot drive the chips."
            )
        return metadata.num_cores


def _session_config(tpu: Tpu | None) -> Any:
    """The settings of a session, which list the workers of a remote TPU."""
    config = tf1.ConfigProto(allow_soft_placement=True)
    if tpu and tpu.workers:
        config.cluster_def.CopyFrom(tf.train.ClusterSpec({_JOB: tpu.workers}).as_cluster_def())
    return config


def make_estimator(
    model_fn: Callable[..., Any], tpu: Tpu | None, iterations_per_loop: int, scratch: str
) -> Any:
    """Makes a TPUEstimator that neither saves nor logs. With no `tpu`, it runs on CPUs or GPUs.

    Its batch size is 1, since one of its examples is all the inputs of a step. `scratch` is a
    folder for the files that it writes all the same.
    """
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
    estimator = api.TPUEstimator(
        model_fn,
        config=config,
        use_tpu=bool(tpu),
        export_to_tpu=False,
        train_batch_size=1,
        eval_batch_size=1,
        predict_batch_size=1,
    )
    drop_unwanted_hooks(estimator)
    return estimator
