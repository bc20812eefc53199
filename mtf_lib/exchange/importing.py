"""Making a run of another program's model, one tensor at a time."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mtf_lib.checkpoint.progress import Progress
from mtf_lib.checkpoint.slices import Slice
from mtf_lib.config.configuration import Configuration
from mtf_lib.core.layout import Placement
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.exchange.links import Links, check_links
from mtf_lib.exchange.settings import Recipe
from mtf_lib.jobs.steps import model_variables, parameter_count
from mtf_lib.jobs.training.run_folder import write_run
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log, progress_bar, summary

Shapes = Mapping[str, tuple[int, ...]]
_FINE_TUNING = "parts/fine_tuning.gin"
_LISTED = 4


@dataclass(frozen=True)
class Foreign:
    """Another program's model.

    Attributes:
        idle: Tensors that their program does not compute with, such as an optimizer's.
        tied: Tensors that, if no link reads them, must be copies of the ones named here.
    """

    name: str
    recipe: Recipe
    vocabulary: Vocabulary
    links: Callable[[Any], Links]
    shapes: Shapes
    read: Callable[[str], np.ndarray]
    idle: Collection[str] = ()
    tied: Mapping[str, str] = field(default_factory=dict)


def configured(
    recipe: Recipe,
    gin_files: Sequence[str] = (),
    bindings: Sequence[str] = (),
    modules: Sequence[str] = (),
) -> Configuration:
    """The recipe's model, with the user's settings over it."""
    start = [recipe.gin_file, _FINE_TUNING], recipe.lines
    return Configuration(gin_files, bindings, modules=modules, start=start)


def _check_tensors(foreign: Foreign, links: Links, ours: Shapes) -> None:
    check_links(links, ours, foreign.name)
    wanted = {
        tensor: links[name].their_shape(shape[expert is not None :], foreign.vocabulary.size)
        for name, shape in ours.items()
        for tensor, expert in links[name].names(shape)
    }
    problems = []
    if missing := [name for name in wanted if name not in foreign.shapes]:
        problems.append(f"it lacks {summary(missing)}")
    misshapen = [
        f"its {name} is {list(foreign.shapes[name])}, not {list(shape)}"
        for name, shape in wanted.items()
        if foreign.shapes.get(name, shape) != shape
    ]
    problems += misshapen[:_LISTED] + [f"{len(misshapen) - _LISTED} more differ"] * (
        len(misshapen) > _LISTED
    )
    rest = [name for name in foreign.shapes if name not in wanted]
    if unknown := [name for name in rest if name not in foreign.idle and name not in foreign.tied]:
        problems.append(f"mtf_lib has no place for {summary(unknown)}")
    problems = problems or [
        f"its settings tie {name} to {foreign.tied[name]}, but the two differ"
        for name in rest
        if name in foreign.tied
        and not np.array_equal(foreign.read(name), foreign.read(foreign.tied[name]))
    ]
    if problems:
        raise UserError(f"Cannot import {foreign.name}: {'; '.join(problems)}.")
    if rest:
        log.info(
            "Left out %d tensor(s) that the model does not compute with: %s",
            len(rest),
            summary(rest),
        )


def _slices(foreign: Foreign, links: Links, ours: Shapes) -> Iterator[Slice]:
    for name, shape in progress_bar(
        "Importing", iterable=ours.items(), unit=" variables", leave=False
    ):
        for tensor, expert in links[name].names(shape):
            start, part = ([], shape) if expert is None else ([expert], (1, *shape[1:]))
            value = links[name].to_ours(foreign.read(tensor), shape[len(start) :])
            yield Slice(
                name, shape, (*start, *[0] * (len(shape) - len(start))), value.reshape(part)
            )


def import_model(foreign: Foreign, config: Configuration, model_dir: str) -> int:
    """Writes it as step 0, with no optimizer. Returns the number of parameters."""
    model, placement = config.any_model(foreign.vocabulary), Placement()
    variables = model_variables(model, placement)
    ours = {name: tuple(x.shape.to_integer_list) for name, x in variables.items()}
    links = foreign.links(model)
    _check_tensors(foreign, links, ours)
    progress, slices = (
        Progress(foreign.vocabulary.fingerprint, final=True),
        _slices(foreign, links, ours),
    )
    write_run(model_dir, foreign.vocabulary, config.text(), progress, slices)
    return parameter_count(variables)
