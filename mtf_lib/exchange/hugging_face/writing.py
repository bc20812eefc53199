"""Writing a run as a Hugging Face model."""

import json
import posixpath
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np
import safetensors.numpy

from mtf_lib.checkpoint.reading import Checkpoint
from mtf_lib.data.examples.prefix import PrefixExamples
from mtf_lib.data.examples.seq2seq import Seq2SeqExamples
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.data.vocabulary.tokenizer_json import TokenizerVocabulary
from mtf_lib.exchange.hugging_face.defaults import config_settings
from mtf_lib.exchange.hugging_face.differences import differences
from mtf_lib.exchange.hugging_face.family import EXPORT_ADVICE, Family
from mtf_lib.exchange.hugging_face.folder import CONFIG, INDEX, WEIGHTS
from mtf_lib.exchange.hugging_face.reading import FAMILIES
from mtf_lib.exchange.hugging_face.tokenizer_writing import tokenizer_files
from mtf_lib.exchange.importing import recipe_configuration
from mtf_lib.exchange.links import Link, Links, check_links
from mtf_lib.interfaces.model import TokenModel
from mtf_lib.models.transformer import Transformer
from mtf_lib.system import files
from mtf_lib.system.errors import UserError

SHARD_BYTES = 2**30
_LISTED = 5


def _checked_config(
    family: Family, model: Transformer, vocabulary: Vocabulary, tensors: set[str]
) -> dict[str, Any]:
    """The values of `config.json` for exporting `model` as the Hugging Face architecture `family`.

    It is refused unless importing that config, with `tensors` of these names, gives the same model
    back.
    """
    config = family.config(model)
    recipe = family.recipe(config_settings(CONFIG, config), tensors)
    nearest = recipe_configuration(recipe).model(vocabulary)
    found = list(dict.fromkeys(differences(model, nearest)))
    if found:
        if len(found) > _LISTED:
            found[_LISTED:] = [f"and {len(found) - _LISTED} more"]
        raise UserError(
            f"Hugging Face's nearest family, {config['model_type']}, cannot hold this model. It "
            f"has {'; '.join(found)}. {EXPORT_ADVICE}"
        )
    return config


def _special_ids(vocabulary: Vocabulary, is_seq2seq: bool) -> dict[str, Any]:
    """The settings of `config.json` that name tokens. An imported model gets its own back."""
    ends = list(vocabulary.end_ids)
    ids: dict[str, Any] = {"eos_token_id": ends if ends[1:] else ends[0]}
    if is_seq2seq:
        ids["decoder_start_token_id"] = ids["pad_token_id"] = vocabulary.start_id
    else:
        ids["bos_token_id"] = vocabulary.start_id
    return ids | vocabulary.config_ids if isinstance(vocabulary, TokenizerVocabulary) else ids


def _tensors(checkpoint: Checkpoint, links: Links, tokens: int) -> Iterator[tuple[str, np.ndarray]]:
    """Yields (name, value) for each Hugging Face tensor, converted from our `checkpoint`.

    `links` maps each of our variables to its tensor. `tokens` is the vocabulary's size, to which
    padded embedding and output matrices are cut.
    """
    parts: dict[str, dict[int, np.ndarray]] = {}
    for name, link in links.items():
        shape = checkpoint.shapes[name]
        for tensor, expert in link.names(shape):
            if expert is None:
                value = checkpoint.read(name)
            else:
                value = checkpoint.read(
                    name, (slice(expert, expert + 1), *[slice(None)] * (len(shape) - 1))
                )[0]
            place, count = link.part
            found = parts.setdefault(tensor, {})
            found[place] = link.to_theirs(value, tokens)
            if len(found) == count:
                del parts[tensor]
                yield tensor, np.concatenate([found[n] for n in range(count)], -1)


def _shards(tensors: Iterator[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    """The tensors in groups that each fill one file."""
    shard: dict[str, np.ndarray] = {}
    for name, value in tensors:
        if shard and sum(x.nbytes for x in (value, *shard.values())) > SHARD_BYTES:
            yield shard
            shard = {}
        shard[name] = value
    yield shard


def _write_weights(tensors: Iterator[tuple[str, np.ndarray]], folder: str) -> None:
    """Writes the tensors as one safetensors file, or as several with an index."""
    homes: dict[str, str] = {}
    size = 0
    for number, shard in enumerate(_shards(tensors), 1):
        name = f"model-{number:05d}.safetensors"
        files.write_atomically(f"{folder}/{name}", safetensors.numpy.save(shard, {"format": "pt"}))
        homes |= dict.fromkeys(shard, name)
        size += sum(x.nbytes for x in shard.values())
        shard.clear()
    if number == 1:
        files.retrying(
            f"write {folder}", lambda: files.gfile.rename(f"{folder}/{name}", f"{folder}/{WEIGHTS}")
        )
    else:
        files.write_atomically(
            f"{folder}/{INDEX}",
            json.dumps({"metadata": {"total_size": size}, "weight_map": homes}, indent=1),
        )


def export_hugging_face(
    model: TokenModel,
    vocabulary: Vocabulary,
    variables: Mapping[str, object],
    checkpoint: Checkpoint,
    folder: str,
) -> None:
    """Writes a checkpoint as a folder that `transformers` loads, in float32.

    `config.json` is written last, so an export that was cut short does not load. `variables` has
    the names of the model's own variables as its keys.
    """
    examples = model.example_format
    is_seq2seq = isinstance(examples, Seq2SeqExamples)
    family = next((x for x in FAMILIES if x.resembles(cast(Transformer, model))), None)
    if family is None or isinstance(examples, PrefixExamples) or not isinstance(model, Transformer):
        raise UserError(
            f"Hugging Face has no model like this {type(model).__name__}. {EXPORT_ADVICE}"
        )
    links = {name: link for name, link in family.links(model).items() if name in variables}
    config = _checked_config(family, model, vocabulary, {link.name for link in links.values()})
    check_links(links, variables, f"Hugging Face's {config['model_type']}")
    config |= {"vocab_size": vocabulary.size, "torch_dtype": "float32"}
    config |= _special_ids(vocabulary, is_seq2seq)

    files.make_folder(folder)
    repeats = ({"embedding": Link(name, by_token=True)} for name in family.embedding_copies(model))
    _write_weights(
        (x for part in (links, *repeats) for x in _tensors(checkpoint, part, vocabulary.size)),
        folder,
    )
    for name, content in tokenizer_files(vocabulary, is_seq2seq).items():
        files.make_folder(posixpath.dirname(f"{folder}/{name}"))
        files.write_atomically(f"{folder}/{name}", content)
    files.write_atomically(f"{folder}/{CONFIG}", json.dumps(config, indent=1) + "\n")
