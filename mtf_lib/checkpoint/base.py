"""Where a LoRA run finds its base: the checkpoint that holds the weights which it does not train.

That is an imported run, which is only referred to, or else a copy in the run's own folder.
"""

import os
from dataclasses import dataclass

from mtf_lib.system import files
from mtf_lib.system.errors import UserError

OWN_BASE = "lora_base"


@dataclass(frozen=True)
class BaseRecord:
    """What each checkpoint of a LoRA run records of its base.

    Attributes:
        folder: The whole path of the base's run.
        relative: The same from the LoRA run's folder, so that the two can be moved together.
        digest: The hash of the base's index, which covers all its weights.
    """

    folder: str
    relative: str
    step: int
    digest: str

    @classmethod
    def seen_from(cls, model_dir: str, folder: str, step: int, digest: str) -> "BaseRecord":
        """The record, for the run in `model_dir`, of a base at that `step` of the run `folder`."""
        is_remote = files.is_remote(folder) or files.is_remote(model_dir)
        return cls(folder, "" if is_remote else os.path.relpath(folder, model_dir), step, digest)

    def places(self, model_dir: str) -> list[str]:
        """The folders in which to look for the base of the run in `model_dir`, in order."""
        places = [f"{model_dir}/{OWN_BASE}", self.folder]
        if self.relative and not files.is_remote(model_dir):
            places.insert(1, os.path.normpath(os.path.join(model_dir, self.relative)))
        return list(dict.fromkeys(places))

    def not_found(self, model_dir: str, changed: str | None) -> UserError:
        """The error for a base that is missing, or whose folder `changed` has other weights now."""
        if changed:
            problem = f"step {self.step} of {changed}, has changed since the adapters were trained"
        else:
            problem = f"step {self.step} of {self.folder}, is missing"
        return UserError(
            f"The base of the LoRA run {model_dir}, which is {problem}. Put it back, or import the "
            f"same model again, there or as {model_dir}/{OWN_BASE}."
        )
