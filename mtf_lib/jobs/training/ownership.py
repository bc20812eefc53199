"""Telling the files that a run has written from those of the same names that are someone else's."""

import json

from mtf_lib.checkpoint.reading import STATE_FILE, all_checkpoints, check_markers, checkpoints
from mtf_lib.cluster.lease import LEASE_FILE
from mtf_lib.data.tokenizing import is_prepared
from mtf_lib.data.vocabulary import saved
from mtf_lib.jobs.metrics_log import METRICS_FILE, SamplesLog
from mtf_lib.jobs.training import config_file
from mtf_lib.system import files
from mtf_lib.system.errors import UserError


def _read_record(path: str) -> dict[str, object]:
    """The fields of a JSON file with a `format_version`, as a run writes. Empty for any other."""
    try:
        fields = json.loads(files.read_if_present(path) or "{}")
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) and "format_version" in fields else {}


def _foreign_files(model_dir: str) -> list[str]:
    """The names of the files in a folder that no run wrote, and that a new run would replace.

    A run writes its lease (a lock file) first, and then `vocab.json`. So without `vocab.json`, only
    the lease can be a run's.
    """
    names = files.list_folder(model_dir)
    vocabulary_kind = _read_record(f"{model_dir}/{saved.RECORD_FILE}").get("kind")
    foreign = []
    if vocabulary_kind is None:
        foreign += [saved.RECORD_FILE, METRICS_FILE, SamplesLog.file_name, STATE_FILE]
        if "holder" not in _read_record(f"{model_dir}/{LEASE_FILE}"):
            foreign.append(LEASE_FILE)
    if vocabulary_kind not in saved.KINDS_WITH_A_MODEL:
        foreign.append(saved.MODEL_FILE)
    foreign = [name for name in foreign if name in names]
    if vocabulary_kind is None:
        foreign += [
            checkpoint.folder.removeprefix(f"{model_dir}/")
            for checkpoint in all_checkpoints(model_dir)
        ]
    return foreign


def check_may_train_in(model_dir: str, saves_config: bool, flag: str = "--model_dir") -> None:
    """Refuses a folder in which a run would replace or delete what no run has written.

    `saves_config` says that the run will write a `config.gin`. `flag` is the option that named the
    folder, for the error message.
    """
    if is_prepared(model_dir):
        raise UserError(f"{model_dir} holds a prepared corpus. Choose another {flag}.")
    foreign = []
    if saves_config and config_file.is_foreign(model_dir):
        foreign.append(config_file.CONFIG_FILE)
    if not checkpoints(model_dir):
        foreign += _foreign_files(model_dir)
    if foreign:
        raise UserError(
            f"{model_dir} holds {', '.join(foreign)}, which mtf_lib did not write and a run "
            f"would replace. Choose another {flag}, or move that away."
        )
    check_markers(model_dir)


def check_unused(model_dir: str, flag: str = "--model_dir") -> None:
    """Refuses a folder that a new run cannot be written to."""
    if checkpoints(model_dir):
        raise UserError(f"{model_dir} already holds a run. Choose a new {flag}.")
    check_may_train_in(model_dir, saves_config=True, flag=flag)
