"""One command's settings, in layers: a saved run, gin files, gin bindings, and flags."""

import copy
import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import gin

from mtf_lib.checkpoint.reading import candidates
from mtf_lib.checkpoint.writing import Retention
from mtf_lib.config import parsing
from mtf_lib.config.describing import FROM_PYTHON
from mtf_lib.config.frozen import load_objective, run_and_checkpoint
from mtf_lib.config.inheriting import OF_THE_JOB, forget_job, parse_saved, report_changes
from mtf_lib.config.registry import CONFIGURABLES, Run
from mtf_lib.core.layout import (
    AUTO,
    DEFAULT_LAYOUT,
    STANDARD_AXES,
    DeviceMesh,
    Layout,
    Placement,
)
from mtf_lib.core.narrow_form import FLOAT32
from mtf_lib.core.weight_settings import WeightSettings
from mtf_lib.data.readers.sources import absolute_pattern
from mtf_lib.data.settings import Data
from mtf_lib.data.vocabulary.kinds import IdVocabulary, Vocabulary
from mtf_lib.data.vocabulary.naming import to_train
from mtf_lib.data.vocabulary.saved import saved_vocabulary
from mtf_lib.interfaces.model import BaseModel, TokenModel
from mtf_lib.interfaces.objective import Objective
from mtf_lib.jobs.chat_settings import with_chat_settings
from mtf_lib.jobs.loaded_objective import LoadedObjective
from mtf_lib.jobs.training.config_file import CONFIG_FILE, read_config, with_header
from mtf_lib.jobs.training.plan import Training
from mtf_lib.jobs.training.step import Update
from mtf_lib.objectives.distillation import Distillation
from mtf_lib.system import files
from mtf_lib.system.checks import as_list
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

DEFAULT_MODEL = "models/lm_char.gin"
# The macro that `learning_rate` stands for under an objective, unless the user sets that.
_OBJECTIVE_RATE = "objective_learning_rate"
_OF_THE_UPDATE = re.compile(r"(Update|Schedule)\.\w+|(objective_)?learning_rate|Run\.lora")


def _parse_modules(modules: Sequence[str]) -> None:
    """Empties gin, and imports users' modules in a way that is saved with the run."""
    gin.clear_config()
    for module in modules:
        parsing.import_module(module)
        parsing.parse_binding(f"import {module}")


def _parse_files_and_bindings(gin_files: Sequence[str], bindings: Sequence[str]) -> None:
    for name in gin_files:
        parsing.parse_file(name)
    for binding in bindings:
        parsing.parse_binding(binding)


def _make_paths_absolute() -> None:
    """Rebinds the data's paths, so that the saved settings name the same files from any folder."""
    pattern = r"^((?:\w+/)*(?:Data|Task)\.(?:train|evaluation)) ="
    for name in re.findall(pattern, gin.config_str(), re.MULTILINE):
        with parsing.configuring():
            paths = as_list(
                name, copy.deepcopy(parsing.bound_value(name))
            )  # Copying resolves macros.
        gin.bind_parameter(name, list(map(absolute_pattern, paths)))


def _bound_classes(texts: Mapping[str, str]) -> dict[str, Any]:
    """The present values of the gin bindings and macros that set a classifier's class labels.

    `texts` maps the names of the bindings to look among to their values as gin text.
    """
    names = (x for x in texts if x.rpartition(".")[2] == "classes" and texts[x] != "%classes")
    return {name: parsing.bound_value(name) for name in (x if "." in x else f"%{x}" for x in names)}


def _report_default_model(base: str | None, gin_files: Sequence[str]) -> None:
    """Says why the default model is used, where the user may have expected another."""
    if base:
        log.warning(
            "%s has no %s, so its model is taken to be %s.", base, CONFIG_FILE, DEFAULT_MODEL
        )
    elif gin_files:
        log.info("No gin file sets Run.model, so they are laid over %s", DEFAULT_MODEL)


class Configuration:
    """The settings of one command. Making one replaces whatever gin had been told before.

    Attributes:
        is_from_python: They start from those that a `Trainer` has saved.
        inherits_classes: The model's classes are still those of `base`.

    Args:
        base: A model directory whose saved configuration comes first, without its mesh.
        new_job: `base` gives only its model, optimizer and vocabulary.
        start: Gin files and then bindings that come first, in the place of a `base`.
        flags: Bindings that come last. Those that are None are left out.
    """

    def __init__(
        self,
        gin_files: Sequence[str] = (),
        bindings: Sequence[str] = (),
        flags: Mapping[str, Any] | None = None,
        modules: Sequence[str] = (),
        base: str | None = None,
        new_job: bool = False,
        start: tuple[Sequence[str], Sequence[str]] = ((), ()),
    ) -> None:
        """Gives gin all the settings, each source over those before, and makes their objects.

        The order is the run saved in the folder `base`, `start` (more gin files and bindings),
        `gin_files`, `bindings` and `flags` (values by binding name). `modules` are imported first.
        With `new_job`, the saved data, objective and training length are dropped. If nothing names
        a model, all is parsed again over the default one.
        """
        self._base = base
        self._is_new_job = new_job
        given = {name: value for name, value in (flags or {}).items() if value is not None}
        parsing.search_current_folder()
        saved_text = read_config(base) if base else None
        self.is_from_python = saved_text is not None and FROM_PYTHON in saved_text
        if self.is_from_python:
            # A model that is named again is meant to stand by itself.
            _parse_modules(modules)
            _parse_files_and_bindings(gin_files, bindings)
            if parsing.bound_value("Run.model") is not None:
                saved_text = None
                self.is_from_python = False
        # The second round, with the default model, comes only if the first has named none.
        for default in [], [str(parsing.SHIPPED / DEFAULT_MODEL)]:
            _parse_modules(modules)
            if base and saved_text:
                parse_saved(saved_text, base)
            _parse_files_and_bindings(*start)
            if new_job:
                forget_job()
            saved = parsing.bound_texts() if base else {}
            inherited = {name: parsing.bound_value(name) for name in ("Run.layout", "Data.vocab")}
            classes = _bound_classes(saved)
            _parse_files_and_bindings([*default, *gin_files], bindings)
            if parsing.bound_value("Run.model") is not None:
                break
            _report_default_model(base, gin_files)
        for name, value in given.items():
            gin.bind_parameter(name, value)
        for name, value in classes.items():
            if (
                parsing.bound_value(name) is None
            ):  # That stands for those of the data, which the run has found.
                gin.bind_parameter(name, value)
        self.inherits_classes = bool(classes) and classes == _bound_classes(saved)
        # Which of the layout and the vocabulary the user has set, and not just inherited.
        self._chosen = {
            name for name, x in inherited.items() if name in given or parsing.bound_value(name) != x
        }
        named = {binding.split("=")[0].strip() for binding in bindings}
        for name in parsing.unused_macros({*saved.keys() - named, _OBJECTIVE_RATE}) & named:
            log.warning("This model does not use the gin macro '%s'.", name)
        parsing.check_references()
        parsing.warn_of_scoped(named)
        if base:
            # A new job's optimizer starts afresh, so a change to it is no surprise.
            expected = filter(_OF_THE_UPDATE.fullmatch, saved) if new_job else ()
            report_changes(base, saved, {*named, *given, *expected})
        self._instantiate()

    def _instantiate(self) -> None:
        """Makes the objects of settings that every command needs, from gin's bindings."""
        with parsing.configuring():
            self.run: Run = CONFIGURABLES["Run"]()
            self.data: Data = CONFIGURABLES["Data"]()
            self.plan: Training = CONFIGURABLES["Training"]()
            self.update: Update = CONFIGURABLES["Update"]()
            self.retention: Retention = CONFIGURABLES["Retention"]()
            distillation: Distillation = CONFIGURABLES["Distillation"]()
        self.objective: Objective | None = self.run.objective
        if distillation.teacher and self.objective not in (None, distillation):
            raise UserError(
                "--teacher is for the objective Distillation, but Run.objective is "
                f"{type(self.objective).__name__}."
            )
        self._has_teacher = bool(distillation.teacher)
        if self._has_teacher:
            self.objective = distillation
        self.mesh = None if self.run.mesh is None else DeviceMesh.parse(self.run.mesh)
        self.chooses_layout = self.run.layout == AUTO
        self._layout = Layout() if self.chooses_layout else Layout.parse(self.run.layout)

    def recipe(self) -> str | None:
        """A cache key for the lowered training step: the gin bindings that it may depend on.

        None if a user's code is involved, which could change while the bindings stay the same.
        """
        if re.search(r"(?m)^(import|from) |OwnPart", gin.config_str()):
            return None
        return repr({k: x for k, x in parsing.bound_texts().items() if not OF_THE_JOB.fullmatch(k)})

    def placement(self, mesh: DeviceMesh) -> Placement:
        """Joins `mesh` with the configured layout, which splits tensor dimensions over its axes.

        A layout that was inherited from a saved run, and does not suit the mesh, gives way to the
        default. An axis that splits nothing is an error, or a warning if the user chose the layout.
        """
        if self.chooses_layout:
            raise UserError("The layout 'auto' is for train and plan, which time a training step.")
        layout = self._layout
        chosen = "Run.layout" in self._chosen
        suits = (
            set(layout.axis_names) <= {*mesh.names, *STANDARD_AXES}
            and not Placement.of(mesh, layout).idle_axes
        )
        if not chosen and not suits and str(layout) != DEFAULT_LAYOUT:
            log.info("The saved layout '%s' is for another mesh, so the default applies", layout)
            layout = Layout.parse(DEFAULT_LAYOUT)
        placement = Placement.of(mesh, layout)
        for axis in placement.idle_axes:
            message = (
                f"Layout '{layout}' splits nothing over axis '{axis}' of mesh '{mesh}', so its "
                "devices would all do the same work."
            )
            if not chosen:
                raise UserError(f"{message} Rename the axis, or give a --layout.")
            log.warning(message)
        return placement

    @property
    def _vocabulary_origin(self) -> str | None:
        """The folder of the run whose vocabulary is the default: the saved run, or a teacher's."""
        if self._base:
            return files.absolute(self._base)
        if self.objective and self.objective.frozen_models:
            first = next(iter(self.objective.frozen_models))
            folder, _ = run_and_checkpoint(self.objective, first, None)
            return folder
        return None

    @functools.cached_property
    def _saved_vocabulary(self) -> Vocabulary | None:
        origin = self._vocabulary_origin
        return saved_vocabulary(origin) if origin else None

    def vocabulary(self) -> Vocabulary:
        """The run's vocabulary: a saved run's own or its teacher's, unless another is asked for."""
        existing = self._saved_vocabulary
        is_kept = existing and "Data.vocab" not in self._chosen
        vocabulary = existing if existing and is_kept else self.data.vocabulary(existing)
        run = None if self._is_new_job else self._base
        return with_chat_settings(vocabulary, self.data.chat_template, run)

    def sized_vocabulary(self) -> Vocabulary:
        """The run's vocabulary, or where that would have to be trained, a stand-in of its size."""
        is_saved = self._vocabulary_origin and "Data.vocab" not in self._chosen
        wanted = to_train(self.data.vocab)
        if is_saved or wanted is None:
            return self.vocabulary()
        return IdVocabulary(wanted.size + self.data.extra_ids)

    def any_model(self, vocabulary: Vocabulary) -> BaseModel:
        """Makes the model that `Run.model` names. One of text gets the vocabulary's size."""
        make: Any = self.run.model
        arguments = {}
        if getattr(make, "takes_vocab_size", True):
            name = f"{getattr(make, '__name__', '')}.vocab_size"
            size = parsing.bound_value(name)
            if size not in (None, vocabulary.size):
                raise UserError(
                    f"{name} is {size}, but the vocabulary has {vocabulary.size} ids. Leave it "
                    "unbound: --vocab and Data.extra_ids decide it."
                )
            arguments["vocab_size"] = vocabulary.size
        with parsing.configuring():
            model = make(**arguments)
        if not isinstance(model, BaseModel):
            raise UserError(
                f"Run.model gives a {type(model).__name__}. A model of your own is a subclass of "
                "mtf_lib.Model or mtf_lib.TextModel."
            )
        return model.with_weight_settings(self.run.weight_settings)

    def model(self, vocabulary: Vocabulary) -> TokenModel:
        """Makes the model, for a command that needs one of text."""
        return self.any_model(vocabulary).as_token_model("do this, which is for models of text")

    def loaded_objective(self, model_dir: str | None) -> LoadedObjective:
        """The objective of the run in `model_dir`, with the means to open its frozen models."""
        run = self.run
        return load_objective(
            self.objective, model_dir, run.frozen_model_weights, self.plan.init_from, run.lora
        )

    def bind(self, bindings: Mapping[str, Any]) -> None:
        """Changes some settings of the model or the update, by their gin names."""
        for name, value in bindings.items():
            gin.bind_parameter(name, value)
        with parsing.configuring():
            self.update = CONFIGURABLES["Update"]()

    def bind_objective_rate(self) -> None:
        """Binds the objective's own learning rate, if `parts/post_training.gin` leaves it open."""
        if self.objective and parsing.bound_value(f"%{_OBJECTIVE_RATE}") == 0:
            rate = self.objective.default_rate(self.any_model(self.sized_vocabulary()))
            gin.parse_config(f"{_OBJECTIVE_RATE} = {rate or 0}")
            self._instantiate()

    def pin_teacher(self, model_dir: str) -> None:
        """Binds a teacher by its whole path and its step, so that a resumed run has the same."""
        if self.objective and self._has_teacher:
            folder, which = run_and_checkpoint(self.objective, "teacher", model_dir)
            gin.bind_parameter("Distillation.teacher", folder)
            gin.bind_parameter("Distillation.checkpoint", candidates(folder, which)[0].step)
            self._instantiate()

    def narrow_only_untrained(self, is_asked_for: bool) -> None:
        """For training, limits `Run.weights` to LoRA's base, or else to the frozen weights.

        With neither it is dropped. That is an error if it `is_asked_for`, and there is no teacher.
        """
        settings = self.run.weight_settings.for_training(self.update.frozen)
        has_frozen_models = bool(self.loaded_objective(None).frozen_runs)
        if settings.format != FLOAT32 and not settings.narrow_variables:
            if is_asked_for and not has_frozen_models:
                raise UserError(
                    f"--weights {settings.format} is for weights that are not trained, and this "
                    "run trains them all. Give --lora RANK or --freeze."
                )
            log.info("The model's own weights are all trained, so they are held in float32")
            settings = WeightSettings()
        gin.bind_parameter("Run.weights", settings.format)
        gin.bind_parameter("Run.narrow_variables", settings.narrow_variables)
        self.run = dataclasses.replace(
            self.run, weights=settings.format, narrow_variables=settings.narrow_variables
        )

    def set_classes(self, model: BaseModel, classes: int | Sequence[str]) -> None:
        """Binds a classifier's `classes`, a count or names, through any gin macro for them."""
        setting = f"{type(model).__name__}.classes"
        by_macro = parsing.bound_texts().get(setting) == "%classes"
        gin.parse_config(f"{'classes' if by_macro else setting} = {classes!r}")

    def text(self, placement: Placement | None = None) -> str:
        """The `config.gin` to save with a run: each binding, and `placement`'s mesh and layout.

        Call it once the model has been made, so that the defaults that it used are included.
        """
        parsing.bind_defaults()
        if placement:
            gin.bind_parameter("Run.mesh", str(placement.mesh))
            gin.bind_parameter("Run.layout", str(placement.layout))
        _make_paths_absolute()
        return with_header(gin.config_str())
