"""A new run that has another's model, with other weights and no optimizer."""

from collections.abc import Iterable
from dataclasses import replace

from mtf_lib.checkpoint.progress import Progress
from mtf_lib.checkpoint.reading import Checkpoint
from mtf_lib.checkpoint.roles import Roles
from mtf_lib.checkpoint.slices import Slice
from mtf_lib.data.vocabulary.saved import saved_vocabulary
from mtf_lib.jobs.training.config_file import read_config
from mtf_lib.jobs.training.run_folder import write_run


def write_derived(origin: Checkpoint, model_dir: str, slices: Iterable[Slice]) -> None:
    """Writes a run with the settings of `origin`, and one checkpoint of `slices` at its step.

    `slices` are the new weights, in pieces, such as averaged or pruned ones.
    """
    config = read_config(origin.model_dir)
    progress = Progress(origin.progress.vocabulary, origin.step, origin.step, final=True)
    if origin.roles.adapters:  # Only averaging takes a LoRA run, and that leaves its base as it is.
        progress = replace(progress, as_imported=origin.progress.as_imported)
    roles = Roles(adapters=origin.roles.adapters)
    write_run(model_dir, saved_vocabulary(origin.model_dir), config, progress, slices, roles)
