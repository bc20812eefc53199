"""Saying how a model differs from the nearest that a Hugging Face family can hold."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mtf_lib.layers.attention.heads import PROJECTIONS, Heads
from mtf_lib.layers.attention.latent import LatentAttention
from mtf_lib.layers.attention.long_context import RotaryScaling
from mtf_lib.layers.stack import Block, Stack
from mtf_lib.models.bases.image_classifier import ImageClassifier
from mtf_lib.models.transformers.encoder import Encoder
from mtf_lib.models.transformers.transformer import Transformer
from mtf_lib.moe.routers.scored import ScoredRouter
from mtf_lib.moe.routers.top_k import TopK

# They matter only to training, or to our own limits.
_IGNORED_SETTINGS = {
    "dropout_rate",
    "label_smoothing",
    "z_loss",
    "loss_chunks",
    "embedding_stddev",
    "activation_dtype",
    "max_length",
    "capacity_factor",
    "min_capacity",
    "group_size",
    "balance_loss",
    "noise",
    "jitter",
    "bias_rate",
    "balance_second_choices",
    "in_token_order",
    "head_dropout_rate",
    "mask_id",
    "mask_rate",
    "random_share",
    "unchanged_share",
    "norm_momentum",
    # An export writes these into `generation_config.json`.
    *("language", "language_ids", "prompt_ids", "banned_ids", "banned_first_ids"),
}


def in_gin(value: Any) -> str:
    """A value as a gin file would have it."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(in_gin, value))}]"
    if value is None or isinstance(value, str | int | float):
        return repr(value)
    return f"@{value.__name__}" if hasattr(value, "__name__") else f"@{type(value).__name__}()"


def _effective_settings(part: Any) -> dict[str, Any]:
    """The fields of a model or layer that decide what it computes outside training."""
    values = {field.name: getattr(part, field.name) for field in dataclasses.fields(part)}
    if isinstance(part, Heads):
        values["num_kv_heads"] = part.num_kv_heads or part.num_heads
        values["logit_scale"] = part.logit_scale or part.d_kv**-0.5
        biased = [name for name in PROJECTIONS if part.has_bias(name)]
        values["use_bias"] = biased if 0 < len(biased) < len(PROJECTIONS) else bool(biased)
    if isinstance(part, LatentAttention):
        values["logit_scale"] = part.logit_scale or (part.d_kv + part.d_rotary) ** -0.5
    if isinstance(part, RotaryScaling):
        values["magnitude"] = part.amplitude
    if isinstance(part, ScoredRouter):
        values["use_bias"] = part.has_bias
    if isinstance(part, TopK):
        values["normalize"] = part.normalizes
        if part.policy in ("all", "random"):  # Outside training, both make every choice.
            values |= {"policy": "all", "threshold": None}
    if isinstance(part, Encoder):
        values["classes"] = part.example_format.class_names
    if isinstance(part, ImageClassifier):
        values |= {"classes": part.class_names, "image_size": part.size}
        for name in "pixel_mean", "pixel_stddev":
            values[name] = np.broadcast_to(values[name], part.colors).tolist()
    if isinstance(part, Transformer) and not part.tie_output:
        del values["scale_tied_output"]
    return {name: value for name, value in values.items() if name not in _IGNORED_SETTINGS}


def _round_floats(value: Any) -> Any:
    """Rounds floats to 9 digits, which hides the error of a quotient written to a config."""
    if isinstance(value, list | tuple):
        return list(map(_round_floats, value))
    return float(f"{value:.9g}") if isinstance(value, float) else value


def _sublayer_differences(ours: Sequence[Any], theirs: Sequence[Any]) -> Iterator[str]:
    """Yields a phrase for each way in which the sublayers of two transformer blocks differ.

    Both are lists of (name, layer). `ours` is from the model to export, and `theirs` from the
    nearest model that the Hugging Face architecture, or family, can hold.
    """
    our_layers = dict(ours)
    their_layers = dict(theirs)
    for name, layer in our_layers.items():
        if name not in their_layers:
            yield f"the sublayer '{name}', {in_gin(layer)}, which the family lacks"
        elif type(layer) is not type(their_layers[name]):
            yield (
                f"{in_gin(layer)} as the sublayer '{name}', where the family has "
                f"{in_gin(their_layers[name])}"
            )
        else:
            yield from differences(layer, their_layers[name], name)
    for name in their_layers:
        if name not in our_layers:
            yield f"no sublayer '{name}', which the family needs"
    if our_layers.keys() == their_layers.keys() and list(our_layers) != list(their_layers):
        yield f"the sublayers {list(our_layers)}, where the family has {list(their_layers)}"


def _are_branches(value: Any) -> bool:
    """Whether a setting's value is a list of layers, as the branches of a sublayer are."""
    return isinstance(value, list | tuple) and all(map(dataclasses.is_dataclass, value))


def differences(ours: Any, theirs: Any, setting: str = "model") -> Iterator[str]:
    """Compares `ours`, a model or a part, with `theirs`, the nearest that Hugging Face can hold.

    Yields phrases that complete "The model has ...", with gin's names. One may come more than once.
    `setting` is the gin name of the two values that are compared.
    """
    if isinstance(ours, Stack) and isinstance(theirs, Stack):
        if type(ours) is not type(theirs):
            yield f"a {type(ours).__name__}, where the family has a {type(theirs).__name__}"
        yield from differences(ours.num_layers, theirs.num_layers, "Stack.num_layers")
        yield from differences(ours.has_final_norm, theirs.has_final_norm, "Stack.final_norm")
        for our_block, their_block in zip(ours.layers, theirs.layers, strict=False):
            yield from differences(our_block, their_block, "Stack.block")
    elif dataclasses.is_dataclass(ours) and type(ours) is type(theirs):
        their_settings = _effective_settings(theirs)
        for name, value in _effective_settings(ours).items():
            if isinstance(ours, Block) and name == "sublayers":
                yield from _sublayer_differences(value, their_settings[name])
            elif name in their_settings:
                yield from differences(value, their_settings[name], f"{type(ours).__name__}.{name}")
    elif _are_branches(ours) and _are_branches(theirs) and len(ours) == len(theirs):
        for our_branch, their_branch in zip(ours, theirs, strict=True):
            yield from differences(our_branch, their_branch, setting)
    elif _round_floats(ours) != _round_floats(theirs):
        if theirs is None:
            yield f"{setting} = {in_gin(ours)}, which the family lacks"
        else:
            yield f"{setting} = {in_gin(ours)}, where the family has {in_gin(theirs)}"
