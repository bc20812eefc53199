"""Writing a run as a Hugging Face model."""

import json
import posixpath
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import safetensors.numpy

from mtf_lib.checkpoint.reading import Checkpoint
from mtf_lib.core.narrow_form import FLOAT32
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.data.vocabulary.tokenizer_json import TokenizerVocabulary
from mtf_lib.exchange.hugging_face.folder import CONFIG, INDEX, WEIGHTS
from mtf_lib.exchange.hugging_face.matching import exact_match
from mtf_lib.exchange.hugging_face.tokenizer_writing import tokenizer_files
from mtf_lib.exchange.links import Link, Links
from mtf_lib.interfaces.model import TokenModel
from mtf_lib.system import files

SHARD_BYTES = 2**30


def _special_ids(vocabulary: Vocabulary, is_seq2seq: bool) -> dict[str, Any]:
    """The settings of `config.json` that name tokens. An imported model gets its own back."""
    ends = list(vocabulary.end_ids)
    ids: dict[str, Any] = {"eos_token_id": ends if ends[1:] else ends[0]}
    if is_seq2seq:
        ids["decoder_start_token_id"] = ids["pad_token_id"] = vocabulary.start_id
    else:
        ids["bos_token_id"] = vocabulary.start_id
    return ids | vocabulary.config_ids if isinstance(vocabulary, TokenizerVocabulary) else ids


def their_tensors(
    checkpoint: Checkpoint, links: Links, tokens: int
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields (name, value) for each Hugging Face tensor, converted from our `checkpoint`.

    `links` maps each of our variables to its tensor. `tokens` is the vocabulary's size, to which
    padded embedding and output matrices are cut.
    """
    parts: dict[str, dict[int, np.ndarray]] = {}
    shapes = checkpoint.shapes
    for name, link in links.items():
        shape = shapes[name]
        for tensor, expert in link.names(shape):
            if expert is None:
                value = checkpoint.read(name)
            else:
                value = checkpoint.read(
                    name, (slice(expert, expert + 1), *[slice(None)] * (len(shape) - 1))
                )[0]
            pieces = parts.setdefault(tensor, {})
            pieces[link.part.index] = value
            if len(pieces) == len(link.part.shares):
                del parts[tensor]
                yield tensor, link.to_theirs([pieces[n] for n in sorted(pieces)], tokens)


def _shards(tensors: Iterator[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    """The tensors in groups that each fill one file."""
    shard: dict[str, np.ndarray] = {}
    size = 0
    for name, value in tensors:
        if shard and size + value.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name] = value
        size += value.nbytes
    yield shard


def write_weights(tensors: Iterator[tuple[str, np.ndarray]], folder: str) -> None:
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
    variables: Collection[str],
    checkpoint: Checkpoint,
    folder: str,
    preferred_family: str | None = None,
    dtype: str = FLOAT32,
) -> None:
    """Writes a checkpoint as a folder that `transformers` loads, in float32 or bfloat16.

    `config.json` is written last, so an export that was cut short does not load. `variables` are
    the names of the model's weights. `preferred_family` is the model_type to try first.
    """
    examples = model.example_format
    match = exact_match(model, vocabulary, variables, preferred_family)
    is_seq2seq = match.family.has_encoder
    config = match.config | {"vocab_size": vocabulary.size, "torch_dtype": dtype}
    config |= _special_ids(vocabulary, is_seq2seq)
    ends = [vocabulary.start_id, vocabulary.eos_id]
    brackets = match.family.encodes_text and examples.framed([], vocabulary) == ends
    tokenizer = tokenizer_files(vocabulary, is_seq2seq, brackets)
    tokenizer |= match.family.more_files(model, vocabulary)

    files.make_folder(folder)
    copies = match.family.embedding_copies(model)
    all_links = [match.links, *({"embedding": Link(name, by_token=True)} for name in copies)]
    tensors = (x for links in all_links for x in their_tensors(checkpoint, links, vocabulary.size))
    write_weights(((name, x.astype(dtype, copy=False)) for name, x in tensors), folder)
    for name, content in tokenizer.items():
        files.make_folder(posixpath.dirname(f"{folder}/{name}"))
        files.write_atomically(f"{folder}/{name}", content)
    files.write_atomically(f"{folder}/{CONFIG}", json.dumps(config, indent=1) + "\n")
