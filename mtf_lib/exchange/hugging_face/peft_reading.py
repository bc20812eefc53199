"""Reading a PEFT LoRA adapter, and adding it to the model that is being imported."""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mtf_lib.core.layout import Placement
from mtf_lib.core.lora import down_name, up_name
from mtf_lib.core.patterns import named_by
from mtf_lib.core.variable import Variable
from mtf_lib.exchange.hugging_face.folder import (
    ADAPTER_CONFIG,
    ADAPTER_PREFIX,
    ADAPTER_WEIGHTS,
    SafetensorsReader,
    read_json,
)
from mtf_lib.exchange.importing import ForeignModel, recipe_configuration
from mtf_lib.exchange.links import ALL_BUT_LAST, Link, Links
from mtf_lib.exchange.settings import ForeignSettings
from mtf_lib.jobs.steps import model_variables
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log, summarize_names

DOWN = ".lora_A.weight"
UP = ".lora_B.weight"
# Fields that only describe the adapter, or that choose the tensors which the file shows anyway.
_IDLE_FIELDS = (
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "target_modules", "exclude_modules", "layers_to_transform"),
    *("layers_pattern", "modules_to_save", "bias", "fan_in_fan_out", "rank_pattern"),
    *("megatron_core", "qalora_group_size", "eva_config", "ensure_weight_tying", "runtime_config"),
)
# The other ways to start an adapter also change its base.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
_CLASSIFIERS = {"SEQ_CLS": "ForSequenceClassification", "TOKEN_CLS": "ForTokenClassification"}


class PeftAdapter:
    """The settings and the tensors of a PEFT folder. Making one refuses what we cannot honour.

    Attributes:
        shapes: The shape of each tensor, by the name that it has, or would have, in the base model.
    """

    def __init__(self, folder: Path) -> None:
        """Reads and checks `adapter_config.json` in `folder`, and lists the adapter's tensors."""
        if not (folder / ADAPTER_CONFIG).exists():
            raise UserError(f"{folder} has no {ADAPTER_CONFIG}, so it is not an adapter of PEFT's.")
        self.folder = folder
        config = ForeignSettings(str(folder / ADAPTER_CONFIG), read_json(folder / ADAPTER_CONFIG))
        self._config = config
        config.choice("peft_type", {"LORA": None})
        self.rank = config.count("r", 8)
        self._alpha = config.number("lora_alpha", 8)
        self._alphas = config.get("alpha_pattern", {})
        self._is_rank_stabilized = config.get("use_rslora", False)
        self.dropout_rate = config.get("lora_dropout", 0)
        if config.get("init_lora_weights", True) not in _PLAIN_INITIALIZATIONS:
            config.refuse("init_lora_weights")
        if not isinstance(self._alphas, dict):
            config.refuse("alpha_pattern")
        config.ignore(_IDLE_FIELDS)
        for name in config.unread:
            if config.values[name]:  # Whatever else is turned on may change the computation.
                config.refuse(name)
        config.check()
        self._tensors = SafetensorsReader(folder, ADAPTER_WEIGHTS)
        self._stored_names = {
            name.removeprefix(ADAPTER_PREFIX).replace(".base_layer.", "."): name
            for name in self._tensors.shapes
        }
        self.shapes = {name: self._tensors.shapes[x] for name, x in self._stored_names.items()}

    def _scale_for(self, alpha: float, rank: int) -> float:
        return alpha / (math.sqrt(rank) if self._is_rank_stabilized else rank)

    @property
    def scale(self) -> float:
        """The factor on an adapter's product, unless `alpha_pattern` or its rank gives another."""
        return self._scale_for(self._alpha, self.rank)

    def _scale_of(self, module: str) -> float:
        """The factor on the product of the adapter on one of the base model's layers."""
        try:
            matches = (
                x for key, x in self._alphas.items() if re.match(rf"(.*\.)?({key})$", module)
            )
            alpha = next(matches, self._alpha)
        except re.error as error:
            raise UserError(f"{self._config.path} has a faulty alpha_pattern: {error}.") from None
        rank, _ = self.shapes[module + DOWN]
        return self._scale_for(alpha, rank)

    def read(self, name: str) -> np.ndarray:
        """A tensor's value. We have one scale for all adapters, so a B takes in any difference."""
        value = self._tensors.read(self._stored_names[name])
        if not name.endswith(UP):
            return value
        return value.astype(np.float32) * (self._scale_of(name.removesuffix(UP)) / self.scale)

    def base_changes(self, base_config: Mapping[str, Any]) -> dict[str, Any]:
        """What to change in the `config.json` of a masked language model, to give it this head."""
        ending = _CLASSIFIERS.get(self._config.values.get("task_type") or "")
        unnamed = f"{str(base_config.get('model_type')).capitalize()}ForMaskedLM"
        (architecture, *_) = base_config.get("architectures") or [unnamed]
        class_prefix, is_masked_model = re.subn("For(MaskedLM|PreTraining)$", "", str(architecture))
        shape = self.shapes.get("classifier.out_proj.bias") or self.shapes.get("classifier.bias")
        if not (ending and is_masked_model and shape):
            return {}
        return {"architectures": [class_prefix + ending], "id2label": None, "num_labels": shape[0]}


def _as_patterns(names: Collection[str], among: Collection[str]) -> list[str]:
    """Patterns that match just `names` `among` all variables, with one for all layers if it can."""
    patterns = []
    for name in names:
        in_any_block = re.sub(r"block_\d+", "block_*", name)
        patterns.append(in_any_block if set(named_by(in_any_block, among)) <= set(names) else name)
    return list(dict.fromkeys(patterns))


def _lora_bindings(
    adapter: PeftAdapter, adapted: Links, replaced: Links, variables: Mapping[str, Variable]
) -> dict[str, Any]:
    """The gin bindings of the `LoRA` that has this adapter's variables.

    Of the model's `variables`, it has `adapted` some, and `replaced` others by its own copies.
    """
    ranks = {name: adapter.shapes[link.module + DOWN][0] for name, link in adapted.items()}
    (usual_rank, _), *other_ranks = Counter(ranks.values()).most_common()
    by_pattern: dict[str, int] = {}
    for rank, _ in other_ranks:
        patterns = _as_patterns([name for name in ranks if ranks[name] == rank], variables)
        by_pattern |= dict.fromkeys(patterns, rank)
    by_module: dict[str, list[str]] = {}
    for name, link in adapted.items():
        by_module.setdefault(link.module, []).append(name.rpartition("/")[2])
    return {
        "LoRA.rank": usual_rank,
        "LoRA.alpha": adapter.scale * usual_rank,
        "LoRA.targets": _as_patterns(adapted, variables),
        "LoRA.also_train": _as_patterns(replaced, variables),
        "LoRA.ranks": by_pattern,
        "LoRA.shared_inputs": sorted({tuple(x) for x in by_module.values() if len(x) > 1}),
    }


def _adapter_links(adapted: Links) -> Links:
    """Maps the A and the B of each `adapted` matrix to PEFT's tensors. A joined layer has one A."""
    links = {}
    for name, link in adapted.items():
        links[down_name(name)] = Link(link.module + DOWN, ALL_BUT_LAST, transposed=True)
        links[up_name(name)] = Link(link.module + UP, transposed=True, part=link.part)
    return links


def with_adapter(base: ForeignModel, adapter: PeftAdapter) -> ForeignModel:
    """The model `base`, which is being imported, with the adapter's settings and tensors added."""
    model = recipe_configuration(base.recipe).any_model(base.vocabulary)
    variables = model_variables(model, Placement())
    links = {name: link for name, link in base.links(model).items() if name in variables}
    matrices = {
        name: link for name, link in links.items() if variables[name].inputs and not link.axes
    }
    adapted = {
        name: link for name, link in matrices.items() if link.module + DOWN in adapter.shapes
    }
    replaced = {name: link for name, link in links.items() if link.name in adapter.shapes}
    known = {link.name for link in (*_adapter_links(adapted).values(), *replaced.values())}
    unknown = [name for name in adapter.shapes if name not in known]
    if unknown or not adapted:
        raise UserError(
            f"The adapter {adapter.folder} does not fit {base.name}: mtf_lib has no place for "
            f"{summarize_names(unknown) or 'an adapter with no lora_A'}. It takes adapters on "
            "linear layers, but not on embeddings, the output layer or experts."
        )
    if "embedding" in replaced and "output" not in links and base.tied:
        raise UserError(
            f"The adapter {adapter.folder} has an embedding of its own (modules_to_save), which "
            "PEFT does not tie to the output layer. mtf_lib cannot untie the two."
        )
    if adapter.dropout_rate:
        log.warning("The adapter's lora_dropout is not carried over. It matters only in training.")
    recipe = replace(
        base.recipe,
        bindings=base.recipe.bindings | _lora_bindings(adapter, adapted, replaced, variables),
        later_files=(*base.recipe.later_files, "parts/lora.gin"),
    )
    return replace(
        base,
        name=f"{base.name} with the adapter {adapter.folder}",
        recipe=recipe,
        links=lambda model: base.links(model) | _adapter_links(adapted),
        shapes={**base.shapes, **adapter.shapes},
        read=lambda name: adapter.read(name) if name in adapter.shapes else base.read(name),
    )
