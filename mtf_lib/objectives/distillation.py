"""Training a student on a frozen teacher's predictions (Hinton et al., 2015)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from mtf_lib.core.random import RandomStream
from mtf_lib.data.examples.denoising import DenoisingExamples
from mtf_lib.interfaces.frozen import FrozenRun
from mtf_lib.interfaces.loss import Loss, MaskedBatch, Mean
from mtf_lib.interfaces.model import BaseModel
from mtf_lib.interfaces.objective import Frozen, Objective
from mtf_lib.interfaces.predictions import PredictsTargets
from mtf_lib.layers.losses import soft_cross_entropy
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Positive, Settings, Share


def _check_compatible(teacher: FrozenRun, student: BaseModel) -> None:
    """Refuses two models unless they predict the same targets from the same batch."""
    for model in student, teacher.model:
        draws_own_noise = isinstance(model.example_format, DenoisingExamples)
        if draws_own_noise or not isinstance(model, PredictsTargets):
            raise UserError(f"This {type(model).__name__} can neither teach nor be taught.")
    ours = student.example_format.traits()
    for trait, theirs in teacher.model.example_format.traits().items():
        if theirs != ours[trait]:
            raise UserError(
                f"The teacher {teacher.checkpoint.model_dir} and its student differ in their "
                f"{trait}: {str(theirs)[:80]}, and {str(ours[trait])[:80]}."
            )


@dataclass(frozen=True, kw_only=True)
class Distillation(Settings, Objective):
    """Minimizes `a * CE(labels) + (1 - a) * T^2 * CE(teacher / T, student / T)`.

    Attributes:
        teacher: Its model directory. None trains without one.
        checkpoint: Which of the teacher's: 'latest', 'best' or a step.
        label_weight: That is `a`, from 0 to 1.
        temperature: That is `T`.
    """

    teacher: str | None = None
    checkpoint: str | int = "latest"
    label_weight: Share = 0.5
    temperature: Positive = 2.0

    @property
    def frozen_models(self) -> Mapping[str, Any]:  # type: ignore[override]
        """The one run that it reads without training it: the teacher, with its checkpoint."""
        return {"teacher": (self.teacher, self.checkpoint)} if self.teacher else {}

    @property
    def evaluates_as_usual(self) -> bool:
        """True: evaluation uses the student's default objective, and so needs no teacher."""
        return True

    def losses(
        self, model: Any, batch: MaskedBatch, random: RandomStream | None, frozen: Frozen
    ) -> Loss:
        """The student's usual loss, mixed with its cross-entropy against the teacher.

        `model` is the student, and `frozen["teacher"]` the teacher. `random` is the source of
        dropout, and None in evaluation.
        """
        if not self.teacher:
            return model.default_objective().losses(model, batch, random, frozen)
        _check_compatible(frozen["teacher"].run, model)
        with frozen["teacher"] as teacher:
            taught = teacher.predict_targets(batch).logits
        student = model.predict_targets(batch, random)
        hard = student.cross_entropy(chunked=False)
        each = soft_cross_entropy(student.logits, taught, student.classes, self.temperature)
        soft = Mean.of(each * self.temperature**2, student.mask)
        mixed = hard.minimized * self.label_weight + soft.value * (1 - self.label_weight)
        return replace(hard, minimized=mixed, metrics={"distillation_loss": soft})
