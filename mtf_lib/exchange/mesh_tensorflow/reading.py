"""Reading a T5 or Transformer checkpoint that Mesh TensorFlow wrote."""

import functools
import math
import posixpath
import re
from collections.abc import Collection, Mapping
from typing import Any

from mtf_lib.exchange.importing import ForeignModel
from mtf_lib.exchange.links import ALL_BUT_LAST, VECTOR, Link, Links
from mtf_lib.exchange.mesh_tensorflow.operative_config import read_bindings
from mtf_lib.exchange.mesh_tensorflow.settings import (
    MODEL_PARTS,
    TRAINING_ONLY,
    StackNaming,
    mesh_recipe,
)
from mtf_lib.exchange.own_vocabulary import vocabulary_for_embedding
from mtf_lib.exchange.settings import ForeignSettings
from mtf_lib.exchange.tensorflow_checkpoint import CheckpointReader
from mtf_lib.system import files
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

OPERATIVE_CONFIG = "operative_config.gin"
_OPTIMIZER_STATE = re.compile(r"global_step|.*(_slot_(v|vr|vc|m)|/adam_[mv]|_momentum_v)")
_PROJECTIONS = {"query": "q", "key": "k", "value": "v", "key_value": "kv"}


def _sublayer_links(ours: str, theirs: str, layer: Any) -> Links:
    """Maps the weights of an attention or feed-forward `layer` to Mesh TensorFlow's tensors.

    `ours` and `theirs` are the layer's variable scopes here and in the imported checkpoint.
    """
    links = {
        f"{ours}/{name}": Link(f"{theirs}/{their_name}")
        for name, their_name in _PROJECTIONS.items()
    }
    is_attention = not hasattr(layer, "d_ff")
    if is_attention:
        bias = Link(f"{theirs}/relative_attention_bias", transposed=True)
        return links | {
            f"{ours}/output": Link(f"{theirs}/o", ALL_BUT_LAST),
            f"{ours}/relative_positions": bias,
        }
    names = {"gate": "wi_0", "input": "wi_1"} if layer.gated else {"input": "wi"}
    for name, their_name in (names | {"output": "wo"}).items():
        links[f"{ours}/{name}"] = Link(f"{theirs}/{their_name}/kernel")
        links[f"{ours}/{name}_bias"] = Link(f"{theirs}/{their_name}/bias", VECTOR)
    return links


def _stack_links(side: str, stack: Any, naming: StackNaming) -> Links:
    """Maps the variables of a `stack` of blocks to the tensors of a Mesh TensorFlow checkpoint.

    `side` is "encoder" or "decoder", and `naming` says how the checkpoint names that stack's
    scopes.
    """
    links = {f"{side}/final_norm/scale": Link(f"{naming.scope}/{naming.final_norm}/scale", VECTOR)}
    for number, block in enumerate(stack.layers):
        pairs = zip(block.sublayers, naming.layers, strict=True)
        for position, ((name, layer), their_layer) in enumerate(pairs):
            ours = f"{side}/block_{number}/{name}"
            theirs = naming.sublayer_scope(number, position)
            links[f"{ours}/norm/scale"] = Link(f"{theirs}/{naming.norm}/scale", VECTOR)
            links |= _sublayer_links(ours, f"{theirs}/{their_layer.class_name}", layer)
            if getattr(layer, "relative", None):
                # They store a table that layers share under the first of those layers.
                links.setdefault(f"{side}/relative_positions", links[f"{ours}/relative_positions"])
    return links


def _model_links(namings: Mapping[str, StackNaming], tensors: Collection[str], model: Any) -> Links:
    """Maps each variable of `model` to one of the `tensors` of a Mesh TensorFlow checkpoint.

    `namings` says how the checkpoint names the scopes of its "decoder", and of any "encoder".
    """

    def table_name(scope: str, name: str) -> str:
        """The checkpoint's name for an embedding table: the shared one, or else that in `scope`."""
        shared = f"shared/{name}"
        return shared if shared in tensors else f"{scope}/{name}"

    links = {
        "output": Link(f"{namings['decoder'].scope}/logits/kernel", transposed=True, by_token=True)
    }
    for side, naming in namings.items():
        embedding = "embedding" if side == "decoder" else "encoder/embedding"
        links[embedding] = Link(table_name(naming.scope, "embedding"), by_token=True)
        links[f"{side}/positions"] = Link(table_name(naming.scope, "positional_embedding"))
        links |= _stack_links(side, getattr(model, side), naming)
    return links


def _report_unread_settings(settings: ForeignSettings) -> None:
    """Deals with the bindings of an imported gin config that the translation has not read.

    It refuses those that may change what the model computes, and warns of the others.
    """
    by_part: dict[str, list[str]] = {}
    for name in settings.unread:
        part, parameter = name.split("/")[-1].split(".")
        if part in MODEL_PARTS and f"{part}.{parameter}" not in TRAINING_ONLY:
            settings.refuse(name)
        by_part.setdefault(part, []).append(parameter)
    settings.check()
    if by_part:
        listed = "; ".join(
            f"{part}: {', '.join(dict.fromkeys(parameters))}"
            for part, parameters in by_part.items()
        )
        log.warning("These bindings are of the training job, and are not carried over. %s.", listed)


def open_mesh_checkpoint(prefix: str, vocab: str | None, extra_ids: int | None) -> ForeignModel:
    """Opens the Mesh TensorFlow checkpoint at the path `prefix` for importing.

    `vocab` and `extra_ids` are the user's flags: the vocabulary, and its number of T5-style
    sentinel tokens. The result has the model's gin settings, its vocabulary, and a reader of its
    tensors.
    """
    folder = posixpath.dirname(prefix)
    path = f"{folder}/{OPERATIVE_CONFIG}"
    if not files.exists(path):
        raise UserError(
            f"The checkpoint {prefix} needs its {OPERATIVE_CONFIG} beside it, or if it is "
            "Tensor2Tensor's, its hparams.json."
        )
    settings = ForeignSettings(path, read_bindings(path))
    recipe, namings = mesh_recipe(settings)
    _report_unread_settings(settings)

    reader = CheckpointReader(prefix)
    shapes = dict(reader.shapes)
    for name, shape in shapes.items():
        if name.endswith("relative_attention_bias"):  # It has an axis for each dimension of heads.
            shapes[name] = (math.prod(shape[:-1]), shape[-1])
    embedding_names = ("shared/embedding", f"{namings['decoder'].scope}/embedding")
    embedding_shape = next((shapes[name] for name in shapes if name in embedding_names), None)
    if embedding_shape is None:
        raise UserError(f"{prefix} has no token embedding where {path} says that it would.")
    if not vocab:
        raise UserError(f"{prefix} holds no vocabulary. Give its SentencePiece model with --vocab.")
    return ForeignModel(
        name=prefix,
        recipe=recipe,
        vocabulary=vocabulary_for_embedding(vocab, extra_ids, size=embedding_shape[0]),
        links=functools.partial(_model_links, namings, shapes),
        shapes=shapes,
        read=lambda name: reader.read(name).reshape(shapes[name]),
        idle=set(filter(_OPTIMIZER_STATE.fullmatch, shapes)),
    )
