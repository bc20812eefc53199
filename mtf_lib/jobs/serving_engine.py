"""A run's engine for serving: with whatever guesses its tokens, loaded and compiled."""

from dataclasses import replace

from mtf_lib.core.variable import Role
from mtf_lib.decoding.steps import decodes_at_once
from mtf_lib.engine.base import Engine
from mtf_lib.engine.choice import EngineSettings, Guessing
from mtf_lib.interfaces.frozen import FrozenRun
from mtf_lib.jobs.loaded_run import LoadedRun
from mtf_lib.jobs.restoring import restore_frozen
from mtf_lib.layers.guess_heads import GuessHeads
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log


def _check_draft(run: LoadedRun, draft: FrozenRun) -> None:
    """Refuses a draft whose guesses would mean nothing to the run's model."""
    folder = draft.checkpoint.model_dir
    ours, theirs = run.vocabulary, draft.vocabulary
    # Models of one family pad the same tokens to different sizes.
    if (ours.kind, ours.model, ours.usable) != (theirs.kind, theirs.model, theirs.usable):
        raise UserError(
            f"The draft {folder} has the vocabulary {theirs.fingerprint}, and the model has "
            f"{ours.fingerprint}. They must be the same."
        )
    if type(draft.model.example_format) is not type(run.model.example_format):
        raise UserError(
            f"The draft {folder} is a {type(draft.model).__name__}, and cannot guess for a "
            f"{type(run.model).__name__}."
        )


def ready_engine(
    run: LoadedRun,
    settings: EngineSettings,
    draft: FrozenRun | None = None,
    recipe: str | None = None,
) -> Engine:
    """An engine that will compile nothing more. `recipe` lets its programs be kept."""
    maker = run.engine_maker(settings)
    if decodes_at_once(maker.model.make_decoder()):
        raise UserError(f"This {type(maker.model).__name__} gives labels, and no text to serve.")
    if not run.runner.keeps_arrays:
        raise UserError("Serving needs the xla runner, on one host.")
    if draft:
        _check_draft(run, draft)
    guessing = Guessing(draft, GuessHeads.stored_in(run.first_checkpoint().shapes))
    engine = replace(maker, guessing=guessing, recipe=recipe).any()
    if not engine.batches_rows:
        log.warning("This model decodes one text at a time, so requests will take turns.")
    variables = dict(run.model_variables)
    for step in engine.all_steps():
        variables |= step.variables
    run.load({name: x for name, x in variables.items() if x.role is not Role.FROZEN})
    if draft:
        restore_frozen(run.runner, draft, variables)
    engine.make_ready()
    return engine
