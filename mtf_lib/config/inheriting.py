"""What a command takes over from the settings of a saved run."""

import dataclasses
import re
from collections.abc import Collection, Mapping

import gin

from mtf_lib.config import parsing
from mtf_lib.config.registry import CONFIGURABLES
from mtf_lib.core.layout import (
    without_private_rules,
)
from mtf_lib.data.settings import Data
from mtf_lib.interfaces.model import TokenModel
from mtf_lib.interfaces.objective import Objective
from mtf_lib.jobs.training.config_file import CONFIG_FILE
from mtf_lib.jobs.training.plan import Training
from mtf_lib.jobs.training.step import Update
from mtf_lib.system.progress import log

# The settings that say what to do with a model, and not what it computes.
OF_THE_JOB = re.compile(
    r"(\w+/)*(Data|Task|Training|Distillation)\.\w+|Run\.(mesh|layout|imported_\w+)"
)


def parse_saved(text: str, model_dir: str) -> None:
    """Gives gin the `text` of a run's saved settings, without its mesh."""
    parsing.parse_text(text, f"{model_dir}/{CONFIG_FILE}")
    gin.bind_parameter("Run.mesh", None)
    layout = parsing.bound_value("Run.layout")
    if isinstance(layout, str) and without_private_rules(layout) != layout.replace(";", ","):
        log.warning(
            "The saved layout '%s' splits a private dimension, which changed the model's results. "
            "That rule is left out.",
            layout,
        )
        gin.bind_parameter("Run.layout", without_private_rules(layout))


def forget_job() -> None:
    """Resets the gin bindings of a saved run's data, objective and training length.

    Those of the model and the optimizer stay, for a new run that starts from its weights.
    """
    parsing.unbind(r"(\w+/)*Task\.\w+")
    for field in dataclasses.fields(Training):
        gin.bind_parameter(f"Training.{field.name}", field.default)
    for name in "train", "evaluation", "holdout", "fields", "preprocessor", "tasks":
        gin.bind_parameter(f"Data.{name}", getattr(Data, name))
    for name in "encoding", "sheet", "quotes":
        gin.bind_parameter(f"Data.{name}", None)
    gin.bind_parameter("Update.frozen", Update.frozen)
    if parsing.bound_value("Stack.loop") is False:  # Earlier releases saved that as their default.
        gin.bind_parameter("Stack.loop", None)
    gin.bind_parameter("Data.chat_loss", Data.chat_loss)
    gin.bind_parameter("Data.eval_stride", None)
    objectives = [
        name
        for name, cls in CONFIGURABLES.items()
        if issubclass(cls, Objective) and not cls.stays_with_the_model
    ]
    parsing.unbind(rf"({'|'.join(objectives)})\.\w+|Run\.frozen_model_weights")
    chosen = re.fullmatch(r"@(?:.*\W)?(\w+)\(\)", parsing.bound_texts().get("Run.objective", ""))
    if not (chosen and getattr(CONFIGURABLES.get(chosen[1]), "stays_with_the_model", False)):
        parsing.unbind(r"Run\.objective")


def report_changes(base: str, saved: Mapping[str, str], named: Collection[str]) -> None:
    """Warns of settings of the run in `base` that gin files have changed.

    `saved` has the run's bindings, and `named` those that the user set outright, which need no
    warning. A setting such as `activation` changes results although the weights still load.
    """
    now = parsing.bound_texts()
    changed = [name for name, x in saved.items() if now.get(name, x) != x]
    of_classifiers = [
        f"{name}.classes" for name, x in CONFIGURABLES.items() if issubclass(x, TokenModel)
    ]
    for name in set(of_classifiers).intersection(changed):
        log.warning(
            "%s was %s in %s, and each label's weights are found by its place. To "
            "start them afresh, give --init_from and Training.reinitialize=['labels*'].",
            name,
            saved[name],
            base,
        )
    by_files = [x for x in changed if x not in named and not OF_THE_JOB.fullmatch(x)]
    if by_files:
        listed = (
            f"{x} ({saved[x]} to {now[x]})" if len(saved[x] + now[x]) < 60 else x for x in by_files
        )
        log.warning("The gin files change these settings of %s: %s.", base, ", ".join(listed))
