"""Which of a node's GPUs belong to a Slurm task. JAX by itself takes one, by the task's number."""

import re
from collections.abc import Mapping


def _tasks_on_this_node(environment: Mapping[str, str]) -> int:
    """Reads Slurm's list of tasks by node, in which '8(x2),4' stands for 8, 8 and 4."""
    listed = environment.get("SLURM_STEP_TASKS_PER_NODE", "1")
    counts = []
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed):
        counts += [int(tasks)] * int(nodes or 1)
    return counts[int(environment.get("SLURM_NODEID", 0))]


def own_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """The numbers, among the GPUs that this task sees, of those that it should use.

    None outside Slurm, without GPUs, or if the user has named them in JAX_LOCAL_DEVICE_IDS.
    """
    visible = environment.get("CUDA_VISIBLE_DEVICES", "")
    if "SLURM_LOCALID" not in environment or "JAX_LOCAL_DEVICE_IDS" in environment or not visible:
        return None
    count = len(visible.split(","))
    tasks = _tasks_on_this_node(environment)
    per_task = environment.get("SLURM_TRES_PER_TASK", "")
    is_bound = "SLURM_GPUS_PER_TASK" in environment or "gpu" in per_task or count < tasks
    if is_bound:  # Slurm shows the task only its own.
        return list(range(count))
    share = count // tasks
    first = int(environment["SLURM_LOCALID"]) * share
    return list(range(first, first + share))
