"""A new run that has another's model, with other weights and no optimizer."""

from collections.abc import Iterable

from mtf_lib.checkpoint.progress import Progress
from mtf_lib.checkpoint.reading import Checkpoint
from mtf_lib.checkpoint.slices import Slice
from mtf_lib.data.vocabulary.saved import saved_vocabulary
from mtf_lib.jobs.training.run_folder import CONFIG_FILE, write_run
from mtf_lib.system import files, text_files


def write_derived(origin: Checkpoint, model_dir: str, slices: Iterable[Slice]) -> None:
    """Its one checkpoint has the step of `origin`."""
    path = f"{origin.model_dir}/{CONFIG_FILE}"
    config = text_files.read_text(path) if files.gfile.exists(path) else None
    progress = Progress(origin.progress.vocabulary, origin.step, origin.step, final=True)
    write_run(model_dir, saved_vocabulary(origin.model_dir), config, progress, slices)
