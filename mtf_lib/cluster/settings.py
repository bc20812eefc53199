"""Where a job's other hosts, or its TPU, are found."""

import re
from dataclasses import dataclass
from typing import Annotated

from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Count, KnownAs, Settings

AUTO = "auto"


@dataclass(frozen=True)
class Cluster(Settings):
    """The machines of one launch, and how long to wait for them. It is never saved with a run.

    Attributes:
        coordinator: `HOST:PORT` of host 0, or 'auto' to ask Slurm or the TPU runtime.
        host_timeout: Seconds that a host may be silent.
        stall_timeout: Seconds that a step, a compilation or a save may take.
        tpu: For the estimator runner: a Cloud TPU's name, `grpc://HOST:PORT`, or 'local'.
        iterations_per_loop: For the estimator runner: the most steps that a TPU runs at once.
    """

    coordinator: str | None = None
    num_hosts: int | None = None
    host_id: int | None = None
    host_timeout: Annotated[Count, KnownAs("--host_timeout")] = 60
    stall_timeout: Annotated[Count, KnownAs("--stall_timeout")] = 1800
    tpu: str | None = None
    tpu_zone: str | None = None
    gcp_project: str | None = None
    iterations_per_loop: Annotated[Count, KnownAs("--iterations_per_loop")] = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.coordinator in (None, AUTO):
            if self.num_hosts is not None or self.host_id is not None:
                raise UserError("--num_hosts and --host_id need --coordinator HOST:PORT.")
            return
        if not re.fullmatch(r".+:\d{1,5}", str(self.coordinator)):
            raise UserError(f"--coordinator must be HOST:PORT or {AUTO}, not '{self.coordinator}'.")
        check_count("--num_hosts", self.num_hosts)
        check_count("--host_id", self.host_id, least=0, most=(self.num_hosts or 1) - 1)
