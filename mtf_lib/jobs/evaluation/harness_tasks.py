"""Running tasks of lm-evaluation-harness on a loaded run."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any

from mtf_lib.compat.datasets import import_datasets
from mtf_lib.jobs.loaded_run import LoadedRun
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import JobError, UserError, suggest
from mtf_lib.system.extras import import_extra


def import_harness() -> Any:
    """The module `lm_eval`, with the telemetry of the libraries that it uses off."""
    harness = import_extra("lm_eval", "harness", "Running a benchmark's tasks")
    import_datasets()
    return harness


@contextmanager
def _reporting_errors() -> Iterator[None]:
    """Sends what the harness prints to standard error, and reports its failures as one message."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (UserError, JobError):
        raise
    except Exception as error:  # A task's files, its data and the network have their own.
        is_outage = isinstance(error, ConnectionError | TimeoutError)
        message = f"lm-evaluation-harness fails with {type(error).__name__}: {error}"
        raise (JobError if is_outage else UserError)(message) from error


def _figures(result: Mapping[str, Any]) -> dict[str, Any]:
    """A task's numbers by name, without the ',none' that stands for no filter."""
    numbers = {k: x for k, x in result.items() if isinstance(x, int | float)}
    return {name.removesuffix(",none"): x for name, x in numbers.items()}


class HarnessTasks:
    """Some tasks, by their names or as YAML files. Making this checks that they exist.

    Args:
        include_path: A folder with further tasks.
        num_fewshot: How many solved examples stand before each. None is the task's own number.
        limit: The most examples of each task.
    """

    def __init__(
        self,
        names: Sequence[str],
        include_path: str | None,
        num_fewshot: int | None,
        limit: int | None,
    ) -> None:
        for flag, value, least in ("--num_fewshot", num_fewshot, 0), ("--limit", limit, 1):
            if value is not None:
                check_count(flag, value, least=least)
        if include_path and not os.path.isdir(include_path):
            raise UserError(f"--include_path {include_path} is no folder.")
        self._harness = import_harness()
        from lm_eval.tasks import TaskManager

        files = [name for name in names if os.path.isfile(name)]
        with _reporting_errors():
            # Listing the harness's own tasks takes seconds.
            manager = TaskManager(include_path=include_path, include_defaults=files != list(names))
        for name in names:
            if name not in files and name not in manager.all_tasks:
                raise UserError(f"There is no task '{name}'.{suggest(name, manager.all_tasks)}")
        self._settings = {"tasks": list(names), "task_manager": manager}
        self._settings |= {"num_fewshot": num_fewshot, "limit": limit}

    def results(self, run: LoadedRun, chat: bool) -> list[dict[str, Any]]:
        """Each task's name and figures. With `chat`, prompts go through the chat template."""
        from mtf_lib.jobs.evaluation.harness_model import HarnessModel

        model = HarnessModel(run)
        os.environ.pop("LOCAL_RANK", None)  # Under any but 0, the harness returns nothing.
        with _reporting_errors():
            report = self._harness.simple_evaluate(
                model, **self._settings, apply_chat_template=chat, log_samples=False
            )
        return [{"task": name, **_figures(x)} for name, x in report["results"].items()]
