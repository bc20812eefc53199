"""Measuring a classifier of images under attacks of several sizes."""

import math
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core.step import Step, building
from mtf_lib.core.variable import Role
from mtf_lib.data.features import IMAGE, LABEL, REAL
from mtf_lib.data.rows import Rows
from mtf_lib.interfaces.frozen import FrozenModel, FrozenRun
from mtf_lib.interfaces.loss import MaskedBatch, Mean
from mtf_lib.jobs.evaluation.totals import Totals
from mtf_lib.jobs.loaded_run import LoadedRun
from mtf_lib.jobs.restoring import restore_frozen
from mtf_lib.jobs.steps import batch_inputs
from mtf_lib.layers.attacks import Attack
from mtf_lib.layers.evaluation_noise import random_by_image
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import progress_bar

_SHOWN = 8


class Outcome(NamedTuple):
    """The model's figures under one attack, and the first few images as that has left them."""

    figures: dict[str, float]
    images: np.ndarray


def check_surrogate(surrogate: FrozenRun, model: Any) -> None:
    """Refuses a surrogate that does not read and label images as the model does."""
    folder = surrogate.checkpoint.model_dir
    if not surrogate.model.classifies_images:
        raise UserError(f"The surrogate {folder} is no classifier of images.")
    ours = model.example_format.traits()
    for trait, theirs in surrogate.model.example_format.traits().items():
        if theirs != ours[trait]:
            raise UserError(f"The surrogate {folder} and the model differ in their {trait}.")


class Attacker:
    """Attacks a run's classifier, or else a `surrogate`, and evaluates the first on the results."""

    def __init__(self, run: LoadedRun, attack: Attack, surrogate: FrozenRun | None = None) -> None:
        self._run = run
        self._batch_size = run.runner.placement.round_up("batch", run.microbatch.batch_size)
        self._step = self._build(attack, surrogate)
        variables = self._step.variables
        run.load({name: x for name, x in variables.items() if x.role is not Role.FROZEN})
        if surrogate:
            restore_frozen(run.runner, surrogate, variables)

    def _build(self, attack: Attack, surrogate: FrozenRun | None) -> Step:
        model = self._run.model
        with building(self._run.runner.placement, model.weight_settings) as graph:
            batch = batch_inputs(graph, model.example_format.features(1), self._batch_size)
            epsilon = graph.input("epsilon", dtype=tf.float32)
            random = random_by_image(batch[IMAGE]).keyed(graph.input("seed"))

            def classify(image: mtf.Tensor) -> mtf.Tensor:
                target: Any = FrozenModel(surrogate, graph) if surrogate else nullcontext(model)
                with target as classifier:
                    return classifier.predict_examples({IMAGE: image})

            image = attack(classify, batch[IMAGE], batch[LABEL], epsilon, random)
            changed = MaskedBatch({IMAGE: image, LABEL: batch[LABEL]}, batch[REAL])
            outputs = {IMAGE: image}
            for name, mean in model.default_objective().metrics(model, changed, {}).items():
                assert isinstance(mean, Mean)
                outputs |= {f"{name}/total": mean.total, f"{name}/count": mean.count}
            return graph.finish("attack", outputs)

    def __call__(self, rows: Rows, epsilon: float) -> Outcome:
        """Attacks every image of `rows`, by up to `epsilon` of its 255 levels."""
        runner = self._run.runner
        settings = {"epsilon": np.asarray(epsilon, np.float32), "seed": np.asarray(self._run.seed)}
        batches = rows.once(self._batch_size, runner.local_rows(self._batch_size))
        totals = Totals()
        shown: list[np.ndarray] = []
        numbers = range(math.ceil(len(rows) / self._batch_size))
        with runner.running(self._step, ({**x, **settings} for x in batches)) as advance:
            for _ in progress_bar("Attacking", iterable=numbers, unit=" batches", leave=False):
                with runner.hosts.deadline("attack"):
                    (outputs,) = advance(1)
                sums = dict(outputs)
                shown = [*shown, *sums.pop(IMAGE)][: min(_SHOWN, len(rows))]
                totals.add(sums)
        names = [key.removesuffix("/total") for key in sums if key.endswith("/total")]
        return Outcome({**totals.means(names), "examples": totals.count("loss")}, np.rint(shown))
