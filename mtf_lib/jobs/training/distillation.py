"""Training a student on a frozen teacher's predictions (Hinton et al., 2015)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from mtf_lib.checkpoint.reading import Checkpoint
from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.core.microbatches import Batch, divisor
from mtf_lib.core.variable import Role, Variable
from mtf_lib.core.variables import scope
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.jobs.restoring import StoredVariables, restore_first, weights_only
from mtf_lib.layers.context import Report
from mtf_lib.layers.losses import soft_cross_entropy
from mtf_lib.models.any_model import AnyModel
from mtf_lib.models.array_model import averaged
from mtf_lib.models.form import IMAGE, LABEL, REAL, Kind
from mtf_lib.models.loss import Loss
from mtf_lib.models.resnet import ResNet
from mtf_lib.models.transformer import Transformer
from mtf_lib.runners.base import Runner
from mtf_lib.system.checks import check_number
from mtf_lib.system.errors import UserError

FIGURE = "distillation_loss"
TEACHER = "training_only/teacher"


@dataclass(frozen=True, kw_only=True)
class Distillation:
    """Minimizes `a * CE(labels) + (1 - a) * T^2 * CE(teacher / T, student / T)`.

    Attributes:
        teacher: Its model directory. None trains without one.
        checkpoint: Which of the teacher's: 'latest', 'best' or a step.
        label_weight: That is `a`, from 0 to 1.
    """

    teacher: str | None = None
    checkpoint: str | int = "latest"
    label_weight: float = 0.5
    temperature: float = 2.0

    def __post_init__(self) -> None:
        check_number("Distillation.label_weight", self.label_weight)
        if self.label_weight > 1:
            raise UserError(f"Distillation.label_weight is at most 1, not {self.label_weight}.")
        check_number("Distillation.temperature", self.temperature, positive=True)


@dataclass(frozen=True)
class Teacher:
    """It computes as in evaluation. Its variables are split as the student's, and never saved."""

    model: AnyModel
    vocabulary: Vocabulary
    checkpoint: Checkpoint
    settings: Distillation

    def _check(self, student: AnyModel) -> None:
        for model in student, self.model:
            if not isinstance(model, Transformer | ResNet) or model.form.kind is Kind.DENOISED:
                raise UserError(f"This {type(model).__name__} can neither teach nor be taught.")
        theirs, ours = self.model.form, student.form
        for what, their, our in (
            ("way to read an example", theirs.kind.value, ours.kind.value),
            (
                "image_size and colors",
                *([x.shape for x in form.features[:1]] for form in (theirs, ours)),
            ),
            ("classes", list(theirs.labels), list(ours.labels)),
            ("label_each", theirs.label_each, ours.label_each),
        ):
            if their != our:
                raise UserError(
                    f"The teacher {self.checkpoint.model_dir} and its student differ in their "
                    f"{what}: {str(their)[:80]}, and {str(our)[:80]}."
                )

    def _soft(self, logits: mtf.Tensor, taught: mtf.Tensor, classes: int) -> mtf.Tensor:
        temperature = self.settings.temperature
        return soft_cross_entropy(logits, taught, classes, temperature) * temperature**2

    def _mixed(self, hard: mtf.Tensor, soft: mtf.Tensor) -> mtf.Tensor:
        return hard * self.settings.label_weight + soft * (1 - self.settings.label_weight)

    def _by_class(self, teacher: ResNet, student: ResNet, batch: Batch) -> Loss:
        with scope(TEACHER), batch[IMAGE].graph.declaring(role=Role.FROZEN, frozen_model="teacher"):
            taught = teacher.logits(batch[IMAGE], training=False)
        logits = student.logits(batch[IMAGE], training=True)
        figures = dict(student.figures(logits, batch[LABEL], training=True))
        figures[FIGURE] = self._soft(logits, taught, logits.shape[-1].size)
        figures["objective"] = self._mixed(figures["objective"], figures[FIGURE])
        return averaged(student, figures, batch[REAL], Report())

    def _by_token(self, teacher: Transformer, student: Transformer, batch: Batch) -> Loss:
        with (
            scope(TEACHER),
            batch["inputs"].graph.declaring(role=Role.FROZEN, frozen_model="teacher"),
        ):
            taught = teacher.loss(batch).logits
        loss = student.loss(batch, taught.graph.random, chunked=False)
        soft = ops.select(loss.scored, self._soft(loss.logits, taught, student.class_count), 0)
        soft = mtf.reduce_sum(soft) / divisor(loss.tokens)
        # The layers' own losses are in the objective, and keep their whole weight.
        objective = self._mixed(loss.objective, mtf.add_n([soft, *loss.report.losses.values()]))
        return replace(loss, objective=objective, report=loss.report | Report({}, {FIGURE: soft}))

    def loss(self, student: AnyModel, batch: Batch) -> Loss:
        self._check(student)
        if isinstance(self.model, ResNet) and isinstance(student, ResNet):
            return self._by_class(self.model, student, batch)
        assert isinstance(self.model, Transformer) and isinstance(student, Transformer)
        return self._by_token(self.model, student, batch)

    def restore(self, runner: Runner, variables: Mapping[str, Variable]) -> None:
        def view(checkpoint: Checkpoint, _: Mapping[str, Variable]) -> StoredVariables:
            shapes = {f"{TEACHER}/{k}": x for k, x in weights_only(checkpoint, {}).shapes.items()}
            return StoredVariables(
                shapes,
                lambda name, index: checkpoint.read(name.removeprefix(f"{TEACHER}/"), index),
                advice="The teacher's config.gin does not describe its checkpoint.",
            )

        restore_first(runner, [self.checkpoint], variables, self.vocabulary, view)
