"""The records that a sweep keeps: one of its settings, and one in the folder of each trial."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from mtf_lib.cluster.lease import LEASE_FILE
from mtf_lib.system import files, stored
from mtf_lib.system.errors import UserError

FORMAT_VERSION = 2
SETTINGS_FILE = "sweep.json"
RUNNING, COMPLETE, STOPPED, FAILED = "running", "complete", "stopped early", "failed"


@dataclass(frozen=True)
class Trial:
    """One choice of values, and what training has made of it.

    Attributes:
        curve: The step and the metric of each evaluation.
        problem: For one that has failed, the message.
    """

    number: int
    values: dict
    state: str = RUNNING
    curve: list = field(default_factory=list)
    problem: str = ""


class SweepFolder:
    """Each trial has a run, `trial-N/`, and beside it a record, `trial-N.json`."""

    def __init__(self, path: str) -> None:
        self.path = path

    def run_of(self, number: int) -> str:
        """The model directory of a trial."""
        return f"{self.path}/trial-{number:04d}"

    def trials(self) -> list[Trial]:
        """All that have begun, in order."""
        trials: list[Trial] = []
        while True:
            path = f"{self.run_of(len(trials))}.json"
            fields = stored.read_record(path, FORMAT_VERSION)
            if fields is None:
                return trials
            trials.append(stored.as_dataclass(Trial, fields, path))

    def save(self, trial: Trial) -> None:
        """Replaces a trial's record in one step."""
        path = f"{self.run_of(trial.number)}.json"
        stored.write_record(path, FORMAT_VERSION, dataclasses.asdict(trial))

    def check_is_ours(self) -> None:
        """Refuses a folder that holds anything but a sweep."""
        names = [x for x in files.list_folder(self.path) if not x.startswith((LEASE_FILE, "."))]
        if names and not any(name.startswith(SETTINGS_FILE) for name in names):
            raise UserError(f"{self.path} holds files, and no sweep. Choose another --model_dir.")

    def begin(self, settings: dict[str, Any]) -> None:
        """Records the settings that all trials share. Refuses others, unless all have failed."""
        path = f"{self.path}/{SETTINGS_FILE}"
        earlier = stored.read_record(path, FORMAT_VERSION) or {}
        changed = [name for name, value in earlier.items() if settings.get(name, value) != value]
        if changed and any(trial.state != FAILED for trial in self.trials()):
            raise UserError(
                f"The sweep in {self.path} began with --{changed[0]} {earlier[changed[0]]}, and "
                "its trials must be comparable. Give that again, or choose another --model_dir."
            )
        stored.write_record(path, FORMAT_VERSION, settings)
