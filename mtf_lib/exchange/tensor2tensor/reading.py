"""Reading a checkpoint of Tensor2Tensor's `transformer`."""

import functools
import posixpath
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from mtf_lib.exchange.importing import ForeignModel
from mtf_lib.exchange.links import ALL_BUT_LAST, VECTOR, Link, Links
from mtf_lib.exchange.own_vocabulary import vocabulary_for_embedding
from mtf_lib.exchange.settings import ForeignSettings, read_json_object
from mtf_lib.exchange.tensor2tensor.settings import transformer_recipe
from mtf_lib.exchange.tensorflow_checkpoint import CheckpointReader
from mtf_lib.layers.residual import PostNorm
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log, summarize_names

HPARAMS = "hparams.json"
_BODY = "transformer/body"
_TRAINING_STATE = re.compile(r"(training|losses_avg|train_stats)/.*|global_step")
_SHARD = re.compile(r"transformer/symbol_modality_\d+_\d+/(\w+)/weights_(\d+)")
_TARGET_SPACES = f"{_BODY}/target_space_embedding/kernel"
_POSITIONS = {
    "encoder": f"{_BODY}/inputs_positional_embedding",
    "decoder": f"{_BODY}/targets_positional_embedding",
}
_SUBLAYERS = {
    "attention": "self_attention",
    "cross_attention": "encdec_attention",
    "feed_forward": "ffn",
}
_PROJECTIONS = {"query": "q", "key": "k", "value": "v"}


class _Tensors:
    """A checkpoint's tensors, where each embedding is whole, under a name such as 'shared'."""

    def __init__(self, prefix: str) -> None:
        self._reader = CheckpointReader(prefix)
        self.shapes = dict(self._reader.shapes)
        self._made: dict[str, Callable[[], np.ndarray]] = {}
        shards: dict[str, list[tuple[int, str]]] = {}
        for match in filter(None, map(_SHARD.fullmatch, self.shapes)):
            shards.setdefault(match[1], []).append((int(match[2]), match[0]))
        for table, numbered in shards.items():
            names = [name for _, name in sorted(numbered)]
            shapes = [self.shapes.pop(name) for name in names]
            self.shapes[table] = (sum(shape[0] for shape in shapes), *shapes[0][1:])
            self._made[table] = functools.partial(self._joined, names)

    def _joined(self, names: list[str]) -> np.ndarray:
        return np.concatenate([self._reader.read(name) for name in names])

    def choose_target_space(self, number: int) -> None:
        """Keeps one row of the encoder's table of target spaces. The decoder gets one of zeros."""
        rows, d_model = self.shapes.pop(_TARGET_SPACES)
        check_count("--target_space_id", number, 0, rows - 1)
        log.info("The encoder reads target space %d. See --target_space_id.", number)
        row = self._reader.read(_TARGET_SPACES)[[number]]
        self._made |= {"encoder_space": lambda: row, "decoder_space": lambda: np.zeros_like(row)}
        self.shapes |= dict.fromkeys(("encoder_space", "decoder_space"), (1, d_model))

    def read(self, name: str) -> np.ndarray:
        return self._made[name]() if name in self._made else self._reader.read(name)


def _norm_links(ours: str, theirs: str) -> Links:
    return {
        f"{ours}/{x}": Link(f"{theirs}/layer_norm/layer_norm_{x}", VECTOR)
        for x in ("scale", "bias")
    }


def _sublayer_links(ours: str, theirs: str, is_post_norm: bool) -> Links:
    """Links for all that an attention or a feed-forward layer may have, between two scopes."""
    attention = f"{theirs}/multihead_attention"
    links = _norm_links(
        f"{ours}/norm", f"{theirs}/layer_{'post' if is_post_norm else 'prepost'}process"
    )
    if theirs.endswith("/ffn"):
        for name, their_name in ("input", "conv1"), ("output", "conv2"):
            links[f"{ours}/{name}"] = Link(f"{theirs}/{their_name}/kernel")
            links[f"{ours}/{name}_bias"] = Link(f"{theirs}/{their_name}/bias", VECTOR)
        return links
    links |= {
        f"{ours}/{x}": Link(f"{attention}/{letter}/kernel") for x, letter in _PROJECTIONS.items()
    }
    links[f"{ours}/output"] = Link(f"{attention}/output_transform/kernel", ALL_BUT_LAST)
    for name in "keys", "values":
        table = f"{attention}/dot_product_attention_relative/relative_positions_{name}/embeddings"
        links[f"{ours}/relative_{name}"] = Link(table)
    return links


def _model_links(tensors: _Tensors, model: Any) -> Links:
    """Maps each variable of `model` to one of the tensors."""

    def table(name: str) -> Link:
        return Link(name if name in tensors.shapes else "shared", by_token=True)

    links = {
        "embedding": table("target_emb"),
        "encoder/embedding": table("input_emb"),
        "output": table("softmax"),
    }
    for side in filter(functools.partial(hasattr, model), _POSITIONS):
        links[f"{side}/positions"] = Link(_POSITIONS[side])
        links[f"{side}/token_types"] = Link(f"{side}_space")
        links |= _norm_links(f"{side}/final_norm", f"{_BODY}/{side}/layer_prepostprocess")
        for number, block in enumerate(getattr(model, side).layers):
            for ours, theirs in _SUBLAYERS.items():
                scopes = f"{side}/block_{number}/{ours}", f"{_BODY}/{side}/layer_{number}/{theirs}"
                links |= _sublayer_links(*scopes, isinstance(block.residual, PostNorm))
    return links


def _embedding_rows(tensors: _Tensors, prefix: str) -> int:
    """The ids of the model's one vocabulary. Refuses another model, or one with two."""
    names = [name for name in tensors.shapes if not _TRAINING_STATE.fullmatch(name)]
    sizes = {tensors.shapes[x][0] for x in ("shared", "input_emb", "target_emb") if x in names}
    if not sizes:
        raise UserError(
            f"{prefix} is not of Tensor2Tensor's model `transformer` on text, which is the one "
            f"that can be imported. It has {summarize_names(names)}."
        )
    if len(sizes) > 1:
        raise UserError(
            f"{prefix} has two vocabularies, of {sorted(sizes)} ids, and a model here has one."
        )
    return sizes.pop()


def open_tensor2tensor(
    prefix: str, vocab: str | None, extra_ids: int | None, target_space_id: int | None
) -> ForeignModel:
    """Opens the checkpoint at the path `prefix` for importing. The others are the user's flags."""
    path = f"{posixpath.dirname(prefix)}/{HPARAMS}"
    settings = ForeignSettings(path, read_json_object(path))
    tensors = _Tensors(prefix)
    rows = _embedding_rows(tensors, prefix)
    has_encoder = any(name.startswith(f"{_BODY}/encoder/") for name in tensors.shapes)
    positions = tensors.shapes.get(_POSITIONS["decoder"])
    recipe = transformer_recipe(settings, has_encoder, positions[0] if positions else None)
    if _TARGET_SPACES in tensors.shapes:
        tensors.choose_target_space(target_space_id or 0)
    elif target_space_id is not None:
        raise UserError(f"{prefix} has no target spaces, so it takes no --target_space_id.")
    if not vocab:
        raise UserError(
            f"{prefix} holds no vocabulary. Give --vocab: the .subwords or .tokens file that lies "
            "with its data, or bytes."
        )
    vocabulary = vocabulary_for_embedding(vocab, extra_ids or 0, size=rows)
    unused = rows - vocabulary.usable
    if unused >= settings.count("vocab_divisor", 1):
        raise UserError(
            f"{vocab} has {vocabulary.usable} ids, but {prefix} was trained with {rows}."
        )
    return ForeignModel(
        name=prefix,
        recipe=recipe,
        vocabulary=vocabulary,
        links=functools.partial(_model_links, tensors),
        shapes=tensors.shapes,
        read=tensors.read,
        idle=set(filter(_TRAINING_STATE.fullmatch, tensors.shapes)),
    )
