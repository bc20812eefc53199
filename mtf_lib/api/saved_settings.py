"""The `config.gin` with which a `Trainer`'s run opens elsewhere."""

import copy
from typing import Any

from mtf_lib.config.describing import FROM_PYTHON, CannotDescribe, Description
from mtf_lib.interfaces.model import BaseModel
from mtf_lib.jobs.training.config_file import CONFIG_FILE, with_header
from mtf_lib.system import files
from mtf_lib.system.progress import log


class SavedSettings:
    """A model and its settings as gin bindings, described before training can change them."""

    def __init__(self, model: BaseModel, settings: list[Any], **of_the_run: Any) -> None:
        """Describes `model`, its `settings`, and the other fields of `Run` as gin bindings.

        If one of them cannot be written in gin, the reason is kept for a later warning.
        """
        self._description = Description()
        self._obstacle = ""
        try:
            self._description.add_run(model, **of_the_run)
            for part in settings:
                self._description.add(part)
        except CannotDescribe as error:
            self._obstacle = str(error)

    def text(self, model_dir: str, launch_settings: list[Any]) -> str | None:
        """The file's text for one launch of training. None if no file is to be written.

        A file that a `Trainer` did not write, such as that of `mtf train`, stays as it is.
        """
        path = f"{model_dir}/{CONFIG_FILE}"
        existing = files.read_if_present(path)
        if existing is not None and FROM_PYTHON.encode() not in existing:
            return None
        if self._obstacle:
            log.warning(
                "To open this run from the command line or in a Predictor, you will have to name "
                "its model again, since %s.",
                self._obstacle,
            )
            if existing is not None:  # It describes another model.
                files.remove(path)
            return None
        description = copy.deepcopy(self._description)
        for part in launch_settings:
            description.add(part)
        return with_header(description.text())
