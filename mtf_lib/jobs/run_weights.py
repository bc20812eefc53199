"""Keeping track of which of a run's weights are on the devices."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from mtf_lib.checkpoint.reading import Checkpoint
from mtf_lib.core.variable import Role, Variable
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.interfaces.frozen import FrozenRun
from mtf_lib.interfaces.model import BaseModel
from mtf_lib.jobs.loaded_objective import LoadedObjective
from mtf_lib.jobs.restoring import View, restore_first, restore_frozen, view_for
from mtf_lib.runners.base import Runner
from mtf_lib.system.errors import UserError


class RunWeights:
    """Restores variables when they are first needed, and again if the checkpoint has changed."""

    def __init__(
        self,
        runner: Runner,
        model: BaseModel,
        vocabulary: Vocabulary,
        objective: LoadedObjective,
        find_checkpoints: Callable[[], Sequence[Checkpoint]] | None,
    ) -> None:
        self.runner = runner
        self.model = model
        self.vocabulary = vocabulary
        self._objective = objective
        self._find_checkpoints = find_checkpoints
        self.is_training = False
        # How many updates the weights on the devices have had.
        self.step = 0
        self.forget_weights()

    def forget_weights(self) -> None:
        """Notes that the runner's variables have changed, so that they will be restored again."""
        self.checkpoint: Checkpoint | None = None
        self._first_choice: Checkpoint | None = None
        self._restored: set[str] = set()
        self._restored_frozen: set[str] = set()

    @contextmanager
    def while_training(self) -> Iterator[None]:
        """Inside, the runner holds newer weights than any checkpoint, so none is restored."""
        if self.is_training:
            raise UserError("This run is being trained already, so `train` cannot be called.")
        self.is_training = True
        try:
            yield
        finally:
            self.is_training = False
            self.forget_weights()

    def restore(
        self,
        variables: Mapping[str, Variable],
        choices: Sequence[Checkpoint],
        view: View | None = None,
    ) -> Checkpoint:
        """Puts these variables on the devices, from the first of `choices` that is intact.

        `view` chooses or transforms the checkpoint's values, as pruning does. Variables of frozen
        models, such as a teacher, come from their own runs. Returns the checkpoint that was used.
        """
        of_this_model = {name: x for name, x in variables.items() if x.role is not Role.FROZEN}
        view = view or view_for(self.model)
        self.checkpoint, _ = restore_first(
            self.runner, choices, of_this_model, self.vocabulary, view
        )
        self.step = self.checkpoint.step
        self._restore_frozen(variables)
        return self.checkpoint

    def frozen_run(self, name: str) -> FrozenRun:
        """The saved run of one of the objective's frozen models."""
        return self._objective.frozen_runs[name]()

    def _restore_frozen(self, variables: Mapping[str, Variable]) -> None:
        """Makes sure that those of `variables` which are of frozen models are on the devices."""
        names = {x.frozen_model for k, x in variables.items() if k not in self._restored_frozen}
        for name in sorted(filter(None, names)):
            restore_frozen(self.runner, self.frozen_run(name), variables)
        self._restored_frozen |= variables.keys()

    def first_checkpoint(self) -> Checkpoint:
        """The checkpoint that `load` tries first."""
        assert self._find_checkpoints
        return self._find_checkpoints()[0]

    def load(self, variables: Mapping[str, Variable]) -> None:
        """Makes sure that these variables are on the devices, as the run's checkpoint has them."""
        if self._find_checkpoints is None or self.is_training:
            return
        choices = self._find_checkpoints()
        if choices[0] != self._first_choice:
            self.forget_weights()
        if not variables.keys() <= self._restored:
            self.restore(variables, choices)
            self._first_choice = choices[0]
            self._restored |= variables.keys()

    def variables(self) -> dict[str, np.ndarray]:
        """A whole copy of each variable that is on the devices, the optimizer's too."""
        return self.runner.whole_variables()
