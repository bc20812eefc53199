"""A model of another run, which an objective reads and training never changes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from mtf_lib.checkpoint.reading import Checkpoint
from mtf_lib.core.step import StepGraph
from mtf_lib.core.variable import Role
from mtf_lib.core.variables import TRAINING_ONLY, scope
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.interfaces.model import BaseModel
from mtf_lib.layers.repetition import automatic_loops
from mtf_lib.system.own_settings import is_ours


@dataclass(frozen=True)
class FrozenRun:
    """A run's model, and the checkpoint that its weights come from.

    Attributes:
        name: What the objective calls it, such as 'teacher'.
        requested: The folder and the checkpoint as the objective has named them.
        own_settings: Inside this, its layers see their own run's gin bindings.
    """

    name: str
    model: BaseModel
    vocabulary: Vocabulary
    checkpoint: Checkpoint
    requested: tuple[str, str]
    own_settings: Callable[[], AbstractContextManager[object]] = nullcontext

    @property
    def record(self) -> dict[str, Any]:
        """Which folder and step this frozen model, such as a teacher, was loaded from.

        The trained model's checkpoints store it, so that later commands read the same weights.
        """
        folder = self.checkpoint.model_dir
        return {"requested": list(self.requested), "folder": folder, "step": self.checkpoint.step}

    @property
    def prefix(self) -> str:
        """The scope of this frozen model's variables, which keeps them apart from the trained ones.

        A variable's name in the graph is this, and then its name in the frozen run's checkpoint.
        """
        return f"{TRAINING_ONLY}/{self.name}"


@dataclass(frozen=True)
class FrozenModel:
    """A frozen run within one step. Use it as in `with frozen["teacher"] as teacher:`.

    The variables that are made inside are split as the trained model's are. They come from the
    run's checkpoint, get no gradient, and are not saved.
    """

    run: FrozenRun
    graph: StepGraph
    _entered: ExitStack = field(default_factory=ExitStack)

    def __enter__(self) -> Any:
        """Gives the frozen model, under its run's own settings and variable scope.

        Until the block ends, new variables are marked as that frozen model's.
        """
        self._entered.enter_context(self.run.own_settings())
        self._entered.enter_context(scope(self.run.prefix))
        self._entered.enter_context(self.graph.holding_weights_as(self.run.model.weight_settings))
        frozen = self.graph.declaring(role=Role.FROZEN, frozen_model=self.run.name)
        self._entered.enter_context(frozen)
        if not is_ours(self.run.model):
            self._entered.enter_context(automatic_loops(False))
        return self.run.model

    def __exit__(self, *_: object) -> None:
        self._entered.close()


@contextmanager
def base_model(model: BaseModel, graph: StepGraph) -> Iterator[Any]:
    """Gives a model under LoRA with its adapters off. It reads the same weights, and no copy."""
    graph.applies_adapters = False
    try:
        yield model
    finally:
        graph.applies_adapters = True
