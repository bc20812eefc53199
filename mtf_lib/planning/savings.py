"""The settings that trade a step's time against its memory, and leave its results alone."""

import dataclasses
from dataclasses import dataclass, replace
from typing import Any

from mtf_lib.interfaces.model import BaseModel
from mtf_lib.layers.stack import Stack
from mtf_lib.moe.layer import MixtureOfExperts
from mtf_lib.system.own_settings import is_ours, parts_of


@dataclass(frozen=True)
class Savings:
    """Changes to a job's own settings. None leaves one as it is."""

    recompute: bool | None = None
    microbatches: int | None = None
    stage_rounds: int | None = None

    @property
    def bindings(self) -> dict[str, Any]:
        """The changes by their gin names."""
        values = {
            "Stack.recompute": self.recompute,
            "Update.microbatches": self.microbatches,
            "Stack.stage_rounds": self.stage_rounds,
        }
        return {name: x for name, x in values.items() if x is not None}

    def __str__(self) -> str:
        return " ".join(f"--gin_param {name}={x}" for name, x in self.bindings.items())


def stacks_of(model: Any) -> dict[str, Stack]:
    """The fields of a model that are stacks of layers, such as its encoder, by name."""
    fields = dataclasses.fields(model) if dataclasses.is_dataclass(model) else ()
    values = {field.name: getattr(model, field.name) for field in fields}
    return {name: x for name, x in values.items() if isinstance(x, Stack)}


def with_stacks(model: Any, stacks: dict[str, Stack]) -> BaseModel:
    """A copy of a model in which these fields hold these stacks."""
    if not stacks:
        return model
    return replace(model, **stacks).with_weight_settings(model.weight_settings)


def treats_rows_apart(model: BaseModel) -> bool:
    """Whether microbatches that cut no routing group are known to leave a model's results alone.

    Nothing is known of a model or a layer of the user's own.
    """
    routers = [x.router for x in parts_of(model) if isinstance(x, MixtureOfExperts)]
    has_statistics = model.uses_batch_statistics or any(x.uses_batch_statistics for x in routers)
    return is_ours(model) and not has_statistics
