"""Making a run of another program's model, one tensor at a time."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mtf_lib.checkpoint.progress import Progress
from mtf_lib.checkpoint.roles import Roles
from mtf_lib.checkpoint.slices import Slice
from mtf_lib.config.configuration import Configuration
from mtf_lib.config.frozen import weights_flags
from mtf_lib.core.layout import Placement
from mtf_lib.core.narrow_form import NarrowForm
from mtf_lib.core.variable import as_weights, narrow_forms
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.exchange.links import Links, check_links
from mtf_lib.exchange.settings import Recipe
from mtf_lib.jobs.steps import model_variables, parameter_count
from mtf_lib.jobs.training.run_folder import write_run
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log, progress_bar, summarize_names

Shapes = Mapping[str, tuple[int, ...]]
_MAX_LISTED = 4


@dataclass(frozen=True)
class ForeignModel:
    """Another program's model, opened for importing.

    Attributes:
        name: What messages call it.
        recipe: The gin settings that describe the same model here.
        links: Given the model that `recipe` builds, says which tensor holds each of its variables.
        shapes: The shape of each tensor in their checkpoint, by name.
        read: Reads a tensor by name.
        idle: Tensors that their program does not compute with, such as an optimizer's.
        tied: Maps a tensor to the one that it must be a copy of, unless a link reads it.
    """

    name: str
    recipe: Recipe
    vocabulary: Vocabulary
    links: Callable[[Any], Links]
    shapes: Shapes
    read: Callable[[str], np.ndarray]
    idle: Collection[str] = ()
    tied: Mapping[str, str] = field(default_factory=dict)


def recipe_configuration(
    recipe: Recipe,
    gin_files: Sequence[str] = (),
    bindings: Sequence[str] = (),
    modules: Sequence[str] = (),
    weights: str | None = None,
) -> Configuration:
    """The configuration of an imported model: the gin file and bindings of its `recipe`.

    The defaults for fine-tuning are added, and the user's `gin_files` and `bindings` go over all.
    `modules` are the user's Python modules to import, and `weights` is a format for its matrices.
    """
    return Configuration(
        gin_files, bindings, weights_flags(weights), modules, start=recipe.as_start
    )


def _expected_shapes(links: Links, our_shapes: Shapes, vocab_size: int) -> Shapes:
    """The tensors that an imported checkpoint must hold to fill our variables, with their shapes.

    `links` says which tensor holds each variable, and how it is laid out.
    """
    expected = {}
    for name, shape in our_shapes.items():
        for tensor, expert in links[name].names(shape):
            part_shape = shape if expert is None else shape[1:]
            expected[tensor] = links[name].their_shape(part_shape, vocab_size)
    return expected


def _mismatches(foreign: ForeignModel, expected: Shapes, unlinked: Sequence[str]) -> list[str]:
    """Phrases that name the checkpoint's missing, misshapen and unexplained tensors.

    `foreign` is the model being imported, and `expected` has the shapes that our variables need.
    `unlinked` names its tensors that none of our variables reads.
    """
    problems = []
    missing = [name for name in expected if name not in foreign.shapes]
    if missing:
        problems.append(f"it lacks {summarize_names(missing)}")
    misshapen = [
        f"its {name} is {list(foreign.shapes[name])}, not {list(shape)}"
        for name, shape in expected.items()
        if name in foreign.shapes and foreign.shapes[name] != shape
    ]
    problems += misshapen[:_MAX_LISTED]
    if len(misshapen) > _MAX_LISTED:
        problems.append(f"{len(misshapen) - _MAX_LISTED} more differ")
    unknown = [name for name in unlinked if name not in foreign.idle and name not in foreign.tied]
    if unknown:
        problems.append(f"mtf_lib has no place for {summarize_names(unknown)}")
    return problems


def _broken_ties(foreign: ForeignModel, unlinked: Sequence[str]) -> list[str]:
    """Phrases that name the tensors which should be copies of another, and are not.

    `foreign` is the model being imported. Only its `unlinked` tensors, which none of our variables
    reads, are compared.
    """
    return [
        f"its settings tie {name} to {foreign.tied[name]}, but the two differ"
        for name in unlinked
        if name in foreign.tied
        and not np.array_equal(foreign.read(name), foreign.read(foreign.tied[name]))
    ]


def _check_tensors(foreign: ForeignModel, links: Links, our_shapes: Shapes) -> None:
    """Refuses a checkpoint whose tensors do not match our variables, and logs those left out.

    `foreign` is the model being imported, and `links` says which tensor holds each variable.
    """
    check_links(links, our_shapes, foreign.name)
    expected = _expected_shapes(links, our_shapes, foreign.vocabulary.size)
    unlinked = [name for name in foreign.shapes if name not in expected]
    # Ties are compared by reading the tensors, which needs them all to be there.
    problems = _mismatches(foreign, expected, unlinked) or _broken_ties(foreign, unlinked)
    if problems:
        raise UserError(f"Cannot import {foreign.name}: {'; '.join(problems)}.")
    if unlinked:
        log.info(
            "Left out %d tensor(s) that the model does not compute with: %s",
            len(unlinked),
            summarize_names(unlinked),
        )


def _read_slices(foreign: ForeignModel, links: Links, our_shapes: Shapes) -> Iterator[Slice]:
    """Reads an imported model's tensors one at a time, as slices for our checkpoint.

    Each is a whole variable of ours, or one expert's part of it. `links` says which of `foreign`'s
    tensors holds each variable.
    """
    for name, shape in progress_bar(
        "Importing", iterable=our_shapes.items(), unit=" variables", leave=False
    ):
        link = links[name]
        for tensor, expert in link.names(shape):
            start = [0] * len(shape)
            if expert is None:
                value = link.to_ours(foreign.read(tensor), shape)
            else:
                start[0] = expert
                value = link.to_ours(foreign.read(tensor), shape[1:])[np.newaxis]
            yield Slice(name, shape, tuple(start), value)


def _narrowed(slices: Iterable[Slice], forms: Mapping[str, NarrowForm]) -> Iterator[Slice]:
    """The slices, with each of a weight that has a narrow form rounded to that form's arrays.

    A slice must be a whole weight, or some whole experts of it.
    """
    for part in slices:
        form = forms.get(part.name)
        if form is None:
            yield part
            continue
        names = form.array_names(part.name)
        for kind, value in form.encode(part.value).items():
            start = (part.start[0], *[0] * (value.ndim - 1))
            yield Slice(names[kind], form.array_shape(kind), start, value)


def import_model(foreign: ForeignModel, config: Configuration, model_dir: str) -> int:
    """Writes the model as step 0 of a run, with no optimizer. Returns its number of parameters.

    `foreign` is another program's model, opened for importing, and `config` describes the same
    model here.
    """
    model, placement = config.any_model(foreign.vocabulary), Placement()
    variables = model_variables(model, placement)
    model.weight_settings.check_patterns(variables)
    our_shapes = {name: tuple(x.shape.to_integer_list) for name, x in as_weights(variables).items()}
    links = foreign.links(model)
    _check_tensors(foreign, links, our_shapes)
    progress = Progress(foreign.vocabulary.fingerprint, final=True, as_imported=True)
    slices = _narrowed(_read_slices(foreign, links, our_shapes), narrow_forms(variables))
    roles = Roles.of(variables.values(), model.weight_settings)
    write_run(model_dir, foreign.vocabulary, config.text(), progress, slices, roles)
    return parameter_count(variables)
