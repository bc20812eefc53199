"""The `config.gin` with which a `Trainer`'s run opens elsewhere."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

from mtf_lib.checkpoint.reading import checkpoints
from mtf_lib.config.describing import FROM_PYTHON, CannotDescribe, Description
from mtf_lib.interfaces.model import BaseModel
from mtf_lib.jobs.training.config_file import CONFIG_FILE, is_unedited, with_header
from mtf_lib.system import files
from mtf_lib.system.progress import log


class SavedSettings:
    """A model and its settings as gin bindings."""

    def __init__(self, model: BaseModel, settings: list[object], **of_the_run: object) -> None:
        """Records a model and its settings for `config.gin`, before training can change them.

        `settings` are objects such as the optimizer's. `of_the_run` are arguments of the gin
        configurable `Run`, such as `seed`. What gin cannot express is reported only when saving.
        """
        self._obstacle = self._describe(model, settings, of_the_run)
        # Such as a reward that is a lambda. The model can be used without its objective.
        if self._obstacle and not self._describe(model, settings, of_the_run | {"objective": None}):
            log.warning("%s will name no objective, since %s.", CONFIG_FILE, self._obstacle)
            self._obstacle = ""

    def _describe(
        self, model: BaseModel, settings: list[object], of_the_run: dict[str, object]
    ) -> str:
        """Makes the description afresh. Returns what stands in its way, or ''."""
        self._description = Description()
        try:
            self._description.add_run(model, **of_the_run)
            for part in settings:
                self._description.add(part)
        except CannotDescribe as error:
            return str(error)
        return ""

    def _text(self, launch_settings: list[object]) -> str:
        """The text of `config.gin`, with the `launch_settings` (data, steps) of a `train` call."""
        if self._obstacle:
            raise CannotDescribe(self._obstacle)
        description = copy.deepcopy(self._description)
        for part in launch_settings:
            description.add(part)
        return with_header(description.text())

    @contextmanager
    def for_launch(self, model_dir: str, launch_settings: list[object]) -> Iterator[str | None]:
        """A context around one `train` call, which gives the `config.gin` text to save, or None.

        `launch_settings` are that call's data and training settings. It gives None if gin cannot
        express the settings, or if the existing file was edited or not written by a `Trainer`.
        """
        path = f"{model_dir}/{CONFIG_FILE}"
        existing = files.read_if_present(path)
        if existing is not None and not (
            FROM_PYTHON.encode() in existing and is_unedited(existing)
        ):
            log.info("%s is left as it is, and may not describe this Trainer's settings", path)
            yield None
            return
        try:
            text = self._text(launch_settings)
        except CannotDescribe as obstacle:
            text = None
            log.warning(
                "To open this run from the command line or in a Predictor, you will have to name "
                "its model again, since %s.",
                obstacle,
            )
        is_outdated = text is None and existing is not None
        before = checkpoints(model_dir) if is_outdated else []
        try:
            yield text
        finally:
            if is_outdated and checkpoints(model_dir) != before:  # They are another model's now.
                files.remove(path)
