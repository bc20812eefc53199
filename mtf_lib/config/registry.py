"""The names that gin files can use. Saved configurations hold them, so they are for good."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated

import gin

from mtf_lib import parts
from mtf_lib.compat.gin import MODULE
from mtf_lib.config.own_parts import own_part
from mtf_lib.core.layout import DEFAULT_LAYOUT
from mtf_lib.core.narrow_form import FLOAT32
from mtf_lib.core.weight_settings import Format, OptionalLoRA, WeightSettings
from mtf_lib.data.settings import Data
from mtf_lib.data.tasks import Task
from mtf_lib.interfaces.model import BaseModel
from mtf_lib.interfaces.objective import Objective
from mtf_lib.jobs.training.plan import Training
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import CountOrZero, InstanceOf, KnownAs, Settings

# A script may set these for any model, so one that a model does not use is no mistake.
STANDARD_MACROS = frozenset(
    {
        "activation",
        "activation_dtype",
        "batch_size",
        "classes",
        "colors",
        "d_ff",
        "d_kv",
        "d_model",
        "dropout_rate",
        "expert_hidden_size",
        "gated",
        "image_size",
        "learning_rate",
        "num_experts",
        "num_heads",
        "num_layers",
        "sequence_length",
        "target_length",
        "warmup_steps",
    }
)


@dataclass(frozen=True, kw_only=True)
class Run(Settings):
    """The model, and where it runs.

    Attributes:
        model: Bind it without parentheses: `@LanguageModel`. One of text is given `vocab_size`.
        objective: What to train it by. None is the model's own.
        seed: Every random number of the run follows from it.
        mesh: None puts the devices at hand along the axis `batch`.
        layout: Which dimensions are split over which axes of the mesh, or 'auto'.
        weights: The format of the matrices that are not being trained, such as 'int8'.
        narrow_variables: Patterns of those matrices. `mtf train` sets them.
        frozen_model_weights: The same format for a teacher or the like. None is that run's own.
        lora: Train adapters, and leave the model's own weights as they are.
        family: The Hugging Face `model_type` to export as, where several would do.
        imported_from: The name of the model that the run began as. An adapter's export gives it.
        imported_revision: The `--revision` of that model, if one was given.
    """

    model: Callable[..., BaseModel] | None = None
    objective: Annotated[Objective, InstanceOf(Objective)] | None = None
    seed: Annotated[CountOrZero, KnownAs("seed")] = 0
    mesh: str | None = None
    layout: str = DEFAULT_LAYOUT
    weights: Format = FLOAT32
    narrow_variables: str | Sequence[str] = "*"
    frozen_model_weights: Format | None = None
    lora: OptionalLoRA = None
    family: str | None = None
    imported_from: str | None = None
    imported_revision: str | None = None

    @property
    def weight_settings(self) -> WeightSettings:
        """Which of the model's matrices are narrow, and which have adapters."""
        return WeightSettings(self.weights, self.narrow_variables, self.lora or None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.model):
            raise UserError(f"Run.model must be like @LanguageModel, not {self.model!r}.")


_CLASSES = (Run, Data, Task, Training, *(getattr(parts, x) for x in parts.__all__))
with gin.unlock_config():  # The program that imports us may have finalized its own.
    CONFIGURABLES = {x.__name__: gin.external_configurable(x, module=MODULE) for x in _CLASSES}
    gin.external_configurable(own_part, "OwnPart", module=MODULE)
