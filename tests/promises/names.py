"""The names that users' programs and runs hold. `python -m tests.promises.names` adds new ones."""

import argparse
import inspect
import re
import sys
from dataclasses import fields
from pathlib import Path
from unittest import mock

import mtf_lib
from mtf_lib.cli.arguments import build_parser
from mtf_lib.config.configuration import Configuration
from mtf_lib.config.parsing import SHIPPED
from mtf_lib.config.registry import CONFIGURABLES, STANDARD_MACROS
from mtf_lib.core.layout import STANDARD_AXES, STANDARD_DIMENSIONS, Placement
from mtf_lib.core.variable import Variable
from mtf_lib.core.variables import Initializer
from mtf_lib.data.vocabulary.kinds import ByteVocabulary
from mtf_lib.jobs.training.plan import Training
from mtf_lib.jobs.training.step import training_step
from mtf_lib.layers.context import Tokens
from mtf_lib.objectives.answering import Answering
from tests.commands import MACROS

PINNED = Path(__file__).parent / "pinned"
# By the first word of a model's name, what it cannot be built without.
_NEEDED = {"feed": {"Environment.name": "'mtf/Catch-v0'"}, "next": {"image_size": 64}}
_REPEATS = re.compile(r"block_[2-9]|stage_[1-9]|^optimizer/.*block_")


# Of these classes and signatures, the rest is for our own layers and models, and may change.
_OF_ROW_MODELS = ["d_model", "dropout_rate", "embed", "max_length", "vocab", "vocab_size"]
_OF_IMAGE_MODELS = ["centred", "check_halves", "colors", "dtype", "size"]
_MEMBERS = {
    "Context": ["cache_size", "causal", "dropout", "tokens", "training"],
    "PairModel": [
        *_OF_ROW_MODELS,
        "decode",
        "default_objective",
        "encode",
        "pair_form",
        "predict_targets",
    ],
    "AlignedModel": [*_OF_ROW_MODELS, "transform"],
    "TextClassifier": [*_OF_ROW_MODELS, "classes", "represent"],
    "Pass": [
        "add_loss",
        "apply",
        "context",
        "is_real",
        "masked",
        "over",
        "recur",
        "report",
        "with_segment",
    ],
    **{name: [] for name in ("Count", "Rate", "NonNegative", "Whole", "OneOf", "InstanceOf")},
    "ImageClassifier": [*_OF_IMAGE_MODELS, "represent"],
    "ImageGenerator": [
        *_OF_IMAGE_MODELS,
        "default_objective",
        "draw",
        "from_latents",
        "loss",
        "noise_for",
        "to_latents",
    ],
    "OnePassModel": [*_OF_ROW_MODELS, "encode", "generate", "greedy", "reconstruct"],
    "VideoModel": [*_OF_IMAGE_MODELS, "begin", "frame_error", "next_frame", "window"],
    "QuestionModel": ["combine", "d_model", "dropout_rate"],
    "SpeechModel": ["d_model", "subsample"],
    "Moment": ["action", "frames", "is_known", "modulated", "random", "target"],
    "Forecast": ["features", "frame", "penalty", "state"],
    "Code": ["nats", "number", "penalty", "value"],
    "RandomStream": ["bernoulli", "gumbel", "normal", "uniform"],
    "Output": ["state", "value"],
    "Model": ["default_objective", "inputs", "loss", "predict"],
    "TextModel": [
        "make_decoder",
        "max_length",
        "predict",
        "predict_targets",
        "vocab",
        "vocab_size",
    ],
    "Objective": ["draw_batch", "extra_inputs", "frozen_models", "losses", "metrics", "on_policy"],
    "Loss": ["mean", "metrics", "minimized"],
    "Predictions": [
        "classes",
        "cross_entropy",
        "log_probabilities",
        "logits",
        "mask",
        "of",
        "report",
    ],
    "Decoder": ["prefill", "step"],
    "Prompts": ["ids", "max_new_tokens", "tokens"],
    "Slots": ["accumulate", "average", "get", "set", "variable"],
    "LoadedRun": ["evaluate", "make_batch", "model", "predict", "sample", "variables"],
}
_ARGUMENTS = {
    "Context.dropout": ["x", "rate"],
    "Output": ["value", "state"],
    "TextModel": ["vocab_size", "max_length"],
    "Predictions.cross_entropy": [],
    "Pass.over": ["segment", "random"],
    "attention_weights": ["logits", "visible", "area_width"],
    **{name: [] for name in ("Count", "Rate", "NonNegative", "Pass", "Settings")},
    **{name: [] for name in ("Moment", "RandomStream")},
    "RandomStream.bernoulli": ["name", "dims", "probability"],
    "PairModel": [*_OF_ROW_MODELS, "activation_dtype"],
    "AlignedModel": [*_OF_ROW_MODELS, "activation_dtype"],
    "TextClassifier": [*_OF_ROW_MODELS, "activation_dtype", "classes"],
    # These are given to a user's code, which does not make them.
    **{name: [] for name in ("Context", "Predictions", "Prompts", "Slots", "Clock", "LoadedRun")},
    # These are subclassed, and take whatever the subclass does.
    **{name: [] for name in ("Model", "Objective", "Optimizer", "Decoder")},
}


def _arguments(owner, function):
    """One that can be given by position keeps its place."""
    parameters = (x for x in inspect.signature(function).parameters.values() if x.name != "self")
    for place, x in enumerate(parameters):
        if x.kind != x.VAR_KEYWORD and x.name in _ARGUMENTS.get(owner, [x.name]):
            yield owner, f"{place}:{x.name}" if x.kind == x.POSITIONAL_OR_KEYWORD else x.name


def _members(name, cls):
    found = {x for base in cls.__mro__ for x in (*vars(base), *inspect.get_annotations(base))}
    public = {x for x in found if not x.startswith("_") or x in ("__call__", "__enter__")}
    for member in sorted(public.intersection(_MEMBERS.get(name, public))):
        yield name, f".{member}"
        if inspect.isfunction(method := getattr(cls, member, None)):
            yield from _arguments(f"{name}.{member}", method)


def python():
    for name in mtf_lib.__all__:
        yield "mtf_lib", name
        value = getattr(mtf_lib, name)
        if inspect.isclass(value) and issubclass(value, Exception):
            continue
        if callable(value):
            yield from _arguments(name, value)
        if inspect.isclass(value) and not issubclass(value, Initializer):
            yield from _members(name, value)
    yield from (("Context.tokens", f".{x.name}") for x in fields(Tokens)[:2])
    described = {x.name for x in fields(Variable)} | set(vars(Variable))
    yield from (
        ("Slots.variable", f".{x}") for x in ("inputs", "is_matrix", "use") if x in described
    )
    yield from (("Trainer.train", x.name) for x in fields(Training) if x.kw_only)
    yield from (("parts", name) for name in mtf_lib.parts.__all__)


def flags(parser=None):
    parser = parser or build_parser()
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            yield from (x for sub in action.choices.values() for x in flags(sub))
        elif action.dest != "help":
            for flag in action.option_strings:
                yield parser.prog, flag
                yield from ((parser.prog, f"{flag}={x}") for x in action.choices or [])


def gin():
    yield from (("macros", name) for name in sorted(STANDARD_MACROS))
    yield from (("axes", name) for name in sorted(STANDARD_AXES))
    yield from (("dimensions", name) for name in sorted(STANDARD_DIMENSIONS))
    yield from ((f"{x.parent.name}/", x.stem) for x in sorted(SHIPPED.glob("*/*.gin")))
    for name, cls in CONFIGURABLES.items():
        yield from _arguments(name, inspect.unwrap(cls).__init__)


def _blank_regions(_objective, image, _frozen):
    """In the place of a frozen classifier's features."""
    dims = mtf_lib.mtf.Dimension("regions", 4), mtf_lib.mtf.Dimension("_features", 4)
    return mtf_lib.mtf.zeros(image.mesh, [image.shape[0], *dims])


def variables(model):
    """A dimension that begins with an underscore is private: only its place is promised."""
    sizes = MACROS | {"num_layers": 2, "image_size": 32, "classes": 3}
    sizes |= _NEEDED.get(model.partition("_")[0], {})
    config = Configuration([f"models/{model}.gin"], [f"{k} = {x}" for k, x in sizes.items()])
    with mock.patch.object(Answering, "_regions", _blank_regions):
        step = training_step(config.any_model(ByteVocabulary()), config.update, Placement(), 4, 16)
    for name, x in sorted(step.variables.items()):
        if not _REPEATS.search(name):
            dims = ("_" if dim.startswith("_") else dim for dim in x.shape.dimension_names)
            yield model, f"{name}[{','.join(dims)}]"


MODELS = sorted(x.stem for x in SHIPPED.glob("models/*.gin"))
KINDS = {
    "python": python,
    "flags": flags,
    "gin": gin,
    "variables": lambda: (x for model in MODELS for x in variables(model)),
}


def pinned(kind):
    lines = (line.split(": ") for line in (PINNED / f"{kind}.txt").read_text().splitlines())
    return [(owner, name) for owner, names in lines for name in names.split()]


if __name__ == "__main__":
    for kind in sys.argv[1:] or KINDS:  # The variables take minutes.
        (PINNED / f"{kind}.txt").touch()
        by_owner = {}
        for owner, name in dict.fromkeys([*pinned(kind), *KINDS[kind]()]):
            by_owner.setdefault(owner, []).append(name)
        lines = (f"{owner}: {' '.join(names)}\n" for owner, names in by_owner.items())
        (PINNED / f"{kind}.txt").write_text("".join(lines))
