"""Putting a checkpoint's values on the devices, once they are known to fit the model."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mtf_lib.checkpoint.reading import Checkpoint, candidates
from mtf_lib.checkpoint.slices import Index
from mtf_lib.core.narrow_form import SCALES, NarrowForm
from mtf_lib.core.variable import Role, Variable, as_weights
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.interfaces.frozen import FrozenRun
from mtf_lib.interfaces.model import BaseModel
from mtf_lib.optim.guard import AVERAGE_NORM_VARIABLE
from mtf_lib.runners.base import Runner
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log
from mtf_lib.system.stored import DamagedError

_LISTED = 4


@dataclass(frozen=True)
class StoredVariables:
    """The values that a checkpoint offers a model.

    Attributes:
        read: Gives a part of a variable.
        fresh: The model's variables that it leaves to be initialized.
        advice: What to tell the user if the shapes do not fit the model.
        unchanged: For each that is just as the checkpoint has it, its name there.
    """

    shapes: Mapping[str, tuple[int, ...]]
    read: Callable[[str, Index], np.ndarray]
    fresh: Collection[str] = ()
    advice: str = "A new model needs a new --model_dir."
    unchanged: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def as_saved(
        cls, checkpoint: Checkpoint, shapes: Mapping[str, tuple[int, ...]]
    ) -> "StoredVariables":
        """Those of a checkpoint's variables that `shapes` lists, with their values as they are."""
        return cls(shapes, checkpoint.read, unchanged={name: name for name in shapes})


# Chooses what of a checkpoint to offer a model that has these variables. Both have their
# narrow weights as floats.
View = Callable[[Checkpoint, Mapping[str, Variable]], StoredVariables]


def everything(checkpoint: Checkpoint, variables: Mapping[str, Variable]) -> StoredVariables:
    """Selects a checkpoint's weights and optimizer state, for a run that resumes training.

    `variables` are those of the training step. State that a checkpoint may lack, such as the
    optimizer's at step 0, is listed to be initialized.
    """
    shapes = checkpoint.shapes
    stored_state = set(checkpoint.roles.optimizer)
    if checkpoint.step == 0:  # An imported model has no optimizer, and at this step needs none.
        weights = {name: x for name, x in shapes.items() if name not in stored_state}
        state = {name for name, x in variables.items() if x.role is Role.OPTIMIZER}
        new_adapters = {name for name, x in variables.items() if x.adapter} - weights.keys()
        return replace(StoredVariables.as_saved(checkpoint, weights), fresh=state | new_adapters)
    # Skipping spikes may be turned on or off in the middle of a run.
    fresh = {AVERAGE_NORM_VARIABLE} & variables.keys() - shapes.keys()
    if AVERAGE_NORM_VARIABLE not in variables:
        shapes.pop(AVERAGE_NORM_VARIABLE, None)
    source = replace(StoredVariables.as_saved(checkpoint, shapes), fresh=fresh)
    if not stored_state or bool(checkpoint.roles.adapters) != any(
        x.adapter for x in variables.values()
    ):
        advice = "To train on from weights alone, give them as --init_from of a new --model_dir."
        return replace(source, advice=advice)
    return source


def weights_only(checkpoint: Checkpoint, variables: Mapping[str, Variable]) -> StoredVariables:
    """Selects a checkpoint's model weights, without optimizer state or training-only variables.

    Any of the latter that `variables` asks for are kept.
    """
    spare = {*checkpoint.roles.optimizer, *checkpoint.roles.training_only} - variables.keys()
    shapes = {name: shape for name, shape in checkpoint.shapes.items() if name not in spare}
    return StoredVariables.as_saved(checkpoint, shapes)


def only_these(checkpoint: Checkpoint, variables: Mapping[str, Variable]) -> StoredVariables:
    """Just those of the checkpoint's variables that are asked for. The rest do not matter."""
    shapes = {name: shape for name, shape in checkpoint.shapes.items() if name in variables}
    return StoredVariables.as_saved(checkpoint, shapes)


def view_for(model: BaseModel) -> View:
    """The function that selects which of a checkpoint's variables a model loads for inference.

    All the stored weights must match the model's, unless it may use only some of them.
    """
    return only_these if model.may_skip_variables else weights_only


def _differences(
    stored: Mapping[str, tuple[int, ...]], wanted: Mapping[str, Variable]
) -> list[str]:
    """Each way in which the `stored` shapes do not fit the `wanted` variables, in words."""
    differences = []
    for name, variable in wanted.items():
        if name not in stored:
            differences.append(f"it lacks '{name}'")
        elif list(stored[name]) != variable.shape.to_integer_list:
            dims = ", ".join(f"{dim.name}={dim.size}" for dim in variable.shape)
            differences.append(f"its '{name}' is {list(stored[name])}, not [{dims}]")
    return differences + [f"it has an extra '{name}'" for name in stored if name not in wanted]


def _check_vocabulary(checkpoint: Checkpoint, vocabulary: Vocabulary) -> None:
    if checkpoint.progress.vocabulary != vocabulary.fingerprint:
        raise UserError(
            f"The vocabulary {vocabulary.fingerprint} does not match that of the checkpoint "
            f"{checkpoint.folder}, which is {checkpoint.progress.vocabulary}."
        )


def _check_shapes(
    checkpoint: Checkpoint, source: StoredVariables, wanted: Mapping[str, Variable]
) -> None:
    """Refuses a checkpoint whose variables, as `source` offers them, do not fit those `wanted`."""
    differences = _differences(source.shapes, wanted)
    if differences:
        more = f"; and {len(differences) - _LISTED} more" if len(differences) > _LISTED else ""
        raise UserError(
            f"The checkpoint {checkpoint.folder} does not fit this configuration: "
            f"{'; '.join(differences[:_LISTED])}{more}. {source.advice}"
        )


def _reading_narrow(
    checkpoint: Checkpoint, source: StoredVariables, variables: Mapping[str, Variable]
) -> Callable[[str, Index], np.ndarray]:
    """A reader of `variables`, which also gives the arrays of narrow weights.

    They come straight from the `checkpoint` if it has them in that form. Otherwise they are rounded
    from the floats of `source`.
    """

    # A stack reads the values of all its layers, and only then their scales, which are small.
    scales: dict[tuple[str, tuple], np.ndarray] = {}

    @functools.lru_cache(1)
    def rounded(weight: str, form: NarrowForm, bounds: tuple) -> dict[str, np.ndarray]:
        """The arrays for one block of a weight. Its `bounds` are pairs, as slices have no hash."""
        return form.encode(source.read(weight, tuple(slice(*pair) for pair in bounds)))

    def read(name: str, index: Index) -> np.ndarray:
        """The part `index` of the variable `name`."""
        form = variables[name].narrow
        if form is None:
            return source.read(name, index)
        weight = variables[name].weight_name
        (part,) = [part for part, x in form.array_names(weight).items() if x == name]
        saved_name = source.unchanged.get(weight)
        if saved_name and checkpoint.narrow.get(saved_name) == form:
            return checkpoint.read_array(form.array_names(saved_name)[part], index)
        block, within = form.block_around_array(index)
        bounds = tuple((x.start, x.stop) for x in block)
        if part == SCALES and (weight, bounds) in scales:
            return np.ascontiguousarray(scales[weight, bounds][within])
        arrays = rounded(weight, form, bounds)
        if SCALES in arrays:
            scales[weight, bounds] = arrays[SCALES]
        return np.ascontiguousarray(arrays[part][within])

    return read


def check_none_is_narrow(fresh: Collection[Variable]) -> None:
    """Refuses variables that are about to get random first values, if any of them is narrow."""
    narrow = next((x for x in fresh if x.narrow), None)
    if narrow:
        raise UserError(
            f"--weights rounds weights that exist already, but '{narrow.weight_name}' would start "
            "afresh. Give --init_from a run that has it."
        )


def fitting_source(
    checkpoint: Checkpoint,
    variables: Mapping[str, Variable],
    vocabulary: Vocabulary,
    view: View = weights_only,
) -> StoredVariables:
    """The shapes and a reader of a checkpoint's values, checked against a model's `variables`.

    `view` selects the stored values to use. Another vocabulary or other shapes are an error.
    """
    _check_vocabulary(checkpoint, vocabulary)
    weights = as_weights(variables)
    source = view(checkpoint, weights)
    check_none_is_narrow([x for x in variables.values() if x.weight_name in source.fresh])
    _check_shapes(checkpoint, source, {k: x for k, x in weights.items() if k not in source.fresh})
    return replace(source, read=_reading_narrow(checkpoint, source, variables))


def restore_first(
    runner: Runner,
    choices: Sequence[Checkpoint],
    variables: Mapping[str, Variable],
    vocabulary: Vocabulary,
    view: View = weights_only,
) -> tuple[Checkpoint, StoredVariables]:
    """Loads `variables` onto the devices from the first of `choices` that is intact on all hosts.

    `view` selects the stored values to use. Returns that checkpoint, and the selection.
    """
    for checkpoint in choices:
        damage = None
        try:
            source = fitting_source(checkpoint, variables, vocabulary, view)
            log.info("Restoring %s", checkpoint.folder)
            runner.restore([x for k, x in variables.items() if k not in source.fresh], source.read)
        except DamagedError as error:
            damage = str(error)
        damage = next(filter(None, runner.hosts.exchange("restore", damage)), None)
        if damage is None:
            return checkpoint, source
        if checkpoint is not choices[-1]:
            log.warning("%s Trying the checkpoint before it.", damage)
    raise DamagedError(damage)


def restore_frozen(runner: Runner, run: FrozenRun, variables: Mapping[str, Variable]) -> None:
    """Loads those of a step's `variables` that belong to a frozen model, such as a teacher.

    They come from the checkpoint of `run`, that model's own saved run.
    """
    prefix = f"{run.prefix}/"
    wanted = {name: x for name, x in variables.items() if x.frozen_model == run.name}

    def under_prefix(checkpoint: Checkpoint, weights: Mapping[str, Variable]) -> StoredVariables:
        """The frozen run's stored variables, under the names that they have in this step."""
        unprefixed = {name.removeprefix(prefix): x for name, x in weights.items()}
        stored = view_for(run.model)(checkpoint, unprefixed)
        return StoredVariables(
            {prefix + name: shape for name, shape in stored.shapes.items()},
            lambda name, index: checkpoint.read(name.removeprefix(prefix), index),
            advice=f"The {run.name}'s config.gin does not describe its checkpoint.",
            unchanged={prefix + name: name for name in stored.shapes},
        )

    if wanted:
        restore_first(runner, [run.checkpoint], wanted, run.vocabulary, under_prefix)


def agreed_candidates(runner: Runner, model_dir: str, which: str = "latest") -> list[Checkpoint]:
    """The checkpoints to try, as the leading host sees them, since a trainer may add more.

    `which` is 'latest', 'best' or a step. Every host gets the same list, the first choice first.
    """
    steps = [c.step for c in candidates(model_dir, which)] if runner.hosts.is_leader else None
    return [Checkpoint(model_dir, step) for step in runner.hosts.exchange("restore", steps)[0]]
