"""Writing a LoRA run's adapters as a folder that PEFT loads onto the base model."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy

from mtf_lib.checkpoint.reading import Checkpoint
from mtf_lib.core.lora import LoRA, up_name
from mtf_lib.core.variable import Variable, as_weights
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.exchange.hugging_face.folder import ADAPTER_CONFIG, ADAPTER_PREFIX, ADAPTER_WEIGHTS
from mtf_lib.exchange.hugging_face.matching import Match, exact_match
from mtf_lib.exchange.hugging_face.peft_reading import DOWN, UP
from mtf_lib.exchange.hugging_face.writing import their_tensors
from mtf_lib.exchange.links import Links
from mtf_lib.interfaces.model import TokenModel
from mtf_lib.system import files
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

_MERGE_ADVICE = "Export it merged, with --format huggingface."
# By how the name of the model's class ends.
_TASK_TYPES = {
    "ForCausalLM": "CAUSAL_LM",
    "LMHeadModel": "CAUSAL_LM",
    "ForConditionalGeneration": "SEQ_2_SEQ_LM",
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
}


def _module_adapter(
    checkpoint: Checkpoint, links: Links, weights: Mapping[str, Variable]
) -> tuple[np.ndarray, np.ndarray]:
    """PEFT's A, [rank, inputs], and B, [outputs, rank], for one of its layers.

    `links` has those of our matrices that the layer holds. Where it joins several that each have an
    A, those are stacked, and each B gets zeros for the others' ranks.
    """
    adapters = checkpoint.roles.adapters
    down_names = list(dict.fromkeys(adapters[name]["down"] for name in links if name in adapters))
    downs = [checkpoint.read(name) for name in down_names]
    ranks = [down.shape[-1] for down in downs]
    ups = []
    for name in sorted(links, key=lambda name: links[name].part.index):
        outputs = math.prod(
            x.size for x in weights[name].shape if x.name not in weights[name].inputs
        )
        blocks = [np.zeros((rank, outputs), np.float32) for rank in ranks]
        if name in adapters:
            own = checkpoint.read(up_name(name)).reshape(-1, outputs)
            blocks[down_names.index(adapters[name]["down"])] = own
        ups.append(np.concatenate(blocks))
    down = np.concatenate([x.reshape(-1, x.shape[-1]) for x in downs], axis=1)
    part = next(iter(links.values())).part
    return np.ascontiguousarray(down.T), np.ascontiguousarray(part.join(ups).T)


def _check_adaptable(checkpoint: Checkpoint, weights: Mapping[str, Variable]) -> None:
    """Refuses adapters that PEFT's files have no place for: those of experts and of routers."""
    for name in checkpoint.roles.adapters:
        variable = weights[name]
        has_copies = variable.shape[0].name not in variable.inputs
        if has_copies or variable.stays_precise:
            raise UserError(
                f"PEFT has no place for the adapter on '{name}', since its experts are no linear "
                f"layers. {_MERGE_ADVICE} Or train with LoRA.targets = '*/attention'."
            )


def _whole_modules(match: Match, trained: list[str], adapted: set[str], is_tied: bool) -> list[str]:
    """PEFT's names of the layers to save whole, for the weights that are `trained` themselves.

    `adapted` names its layers that have adapters. `is_tied` says that the output is the embedding.
    """
    for name in trained:
        link = match.links[name]
        is_in_a_layer = "{" not in link.name and link.name.endswith((".weight", ".bias"))
        if link.module in adapted or not is_in_a_layer or (name == "embedding" and is_tied):
            raise UserError(f"PEFT cannot hold '{name}', which was trained whole. {_MERGE_ADVICE}")
    return list(dict.fromkeys(match.links[name].module for name in trained))


def _adapter_config(
    match: Match, lora: LoRA, ranks: Mapping[str, int], whole: list[str], base_name: str | None
) -> dict[str, Any]:
    """`adapter_config.json`, for adapters of these `ranks` and modules saved `whole`."""
    (architecture,) = match.config["architectures"]
    other_ranks = {module: rank for module, rank in ranks.items() if rank != lora.rank}
    # PEFT saves a classifier's whole head under this one name.
    saved = dict.fromkeys("classifier" if x.startswith("classifier.") else x for x in whole)
    return {
        "peft_type": "LORA",
        "task_type": next(
            (x for end, x in _TASK_TYPES.items() if architecture.endswith(end)), None
        ),
        "base_model_name_or_path": base_name,
        "r": lora.rank,
        "lora_alpha": lora.scale * lora.rank,
        "lora_dropout": 0.0,
        "rank_pattern": other_ranks,
        "alpha_pattern": {module: lora.scale * rank for module, rank in other_ranks.items()},
        "target_modules": list(ranks),
        "modules_to_save": list(saved) or None,
        "fan_in_fan_out": match.config["model_type"] == "gpt2",
        "bias": "none",
        "inference_mode": True,
    }


def export_peft(
    model: TokenModel,
    vocabulary: Vocabulary,
    variables: Mapping[str, Variable],
    checkpoint: Checkpoint,
    folder: str,
    preferred_family: str | None,
    origin: tuple[str | None, str | None],
) -> None:
    """Writes the adapters of a checkpoint, and whatever else LoRA has trained, in PEFT's format.

    `variables` are the model's. `preferred_family` is its model_type, and `origin` the name and the
    revision of the model that it was imported from, if those are known.
    """
    settings = model.weight_settings
    if not settings.lora:
        raise UserError("--format peft is for a run that was trained with --lora.")
    weights = {name: x for name, x in as_weights(variables).items() if not x.adapter}
    _check_adaptable(checkpoint, weights)
    match = exact_match(model, vocabulary, weights, preferred_family)
    tensors: dict[str, np.ndarray] = {}
    ranks = {}
    for name in checkpoint.roles.adapters:
        layer = match.links[name]
        if layer.module not in ranks:
            joined = {name: link for name, link in match.links.items() if link.name == layer.name}
            down, up = _module_adapter(checkpoint, joined, weights)
            tensors |= {layer.module + DOWN: down, layer.module + UP: up}
            ranks[layer.module] = len(down)

    in_base = settings.base_names(variables)
    trained = [name for name in weights if name in variables and name not in in_base]
    whole = _whole_modules(match, trained, set(ranks), is_tied="output" not in weights)
    of_whole = {name: link for name, link in match.links.items() if link.module in whole}
    tensors.update(their_tensors(checkpoint, of_whole, vocabulary.size))
    base_name, revision = origin
    if not checkpoint.progress.as_imported:
        base_name = revision = None
        log.warning(
            "These adapters belong on the weights that the run began with, which are no published "
            "model's. Export the run of its --init_from as their base."
        )
    if checkpoint.narrow:
        log.warning(
            "The adapters were trained over %s weights. Over floats, results differ a little.",
            settings.format,
        )

    files.make_folder(folder)
    named = {ADAPTER_PREFIX + name: value for name, value in tensors.items()}
    files.write_atomically(
        f"{folder}/{ADAPTER_WEIGHTS}", safetensors.numpy.save(named, {"format": "pt"})
    )
    config = _adapter_config(match, settings.lora, ranks, whole, base_name) | {"revision": revision}
    files.write_atomically(f"{folder}/{ADAPTER_CONFIG}", json.dumps(config, indent=1) + "\n")
