"""Writing a run as a Hugging Face model."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import safetensors.numpy

from mtf_lib.checkpoint.reading import Checkpoint
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.exchange.hugging_face.family import Family
from mtf_lib.exchange.hugging_face.folder import CONFIG, INDEX, WEIGHTS
from mtf_lib.exchange.hugging_face.reading import FAMILIES
from mtf_lib.exchange.hugging_face.tokenizer_writing import tokenizer_files
from mtf_lib.exchange.importing import configured
from mtf_lib.exchange.links import Link, Links, check_links
from mtf_lib.exchange.settings import Settings
from mtf_lib.layers.attention.heads import Heads
from mtf_lib.layers.stack import Stack
from mtf_lib.models.form import Kind
from mtf_lib.models.transformer import Transformer
from mtf_lib.system import files
from mtf_lib.system.errors import UserError

SHARD_BYTES = 2**30
_ADVICE = "Export it with --format saved_model."
# They matter only to training, or to our own limits.
_NO_MATTER = {
    *("dropout_rate", "label_smoothing", "z_loss", "loss_chunks", "embedding_stddev"),
    *("activation_dtype", "max_length"),
    *("capacity_factor", "min_capacity", "group_size", "balance_loss", "noise", "jitter"),
}


def _facts(part: Any, path: str) -> Iterator[tuple[str, Any]]:
    """All that decides what a model computes."""
    if isinstance(part, Stack):
        yield from _facts(part.layers, f"{path}.block")
    elif dataclasses.is_dataclass(part):
        yield path, type(part).__name__
        values = {field.name: getattr(part, field.name) for field in dataclasses.fields(part)}
        if isinstance(part, Heads):
            values["num_kv_heads"] = part.num_kv_heads or part.num_heads
        if isinstance(part, Transformer) and not part.tie_output:
            del values["scale_tied_output"]
        for name in values.keys() - _NO_MATTER:
            yield from _facts(values[name], f"{path}.{name}")
    elif isinstance(part, list | tuple):
        yield f"the length of {path}", len(part)
        for number, item in enumerate(part):
            yield from _facts(item, f"{path}[{number}]")
    else:
        yield path, float(f"{part:.9g}") if isinstance(part, float) else part


def _checked_config(
    family: Family, model: Transformer, vocabulary: Vocabulary, tensors: set[str]
) -> dict[str, Any]:
    """Importing it must give this model back."""
    config = family.config(model)
    again = configured(family.recipe(Settings(CONFIG, config), tensors)).model(vocabulary)
    ours, theirs = (dict(_facts(x, "model")) for x in (model, again))
    for name in sorted(ours, key=lambda name: (len(name), name)):
        if theirs.get(name) != ours[name]:
            raise UserError(
                f"The nearest Hugging Face model, {config['model_type']}, would have "
                f"{theirs.get(name)!r} for {name}, where this has {ours[name]!r}. {_ADVICE}"
            )
    return config


def _tensors(checkpoint: Checkpoint, links: Links, tokens: int) -> Iterator[tuple[str, np.ndarray]]:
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
            (place, count), found = link.part, parts.setdefault(tensor, {})
            found[place] = link.to_theirs(value, tokens)
            if len(found) == count:
                del parts[tensor]
                yield tensor, np.concatenate([found[n] for n in range(count)], -1)


def _shards(tensors: Iterator[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    for name, value in tensors:
        if shard and sum(x.nbytes for x in (value, *shard.values())) > SHARD_BYTES:
            yield shard
            shard = {}
        shard[name] = value
    yield shard


def _write_weights(tensors: Iterator[tuple[str, np.ndarray]], folder: str) -> None:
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
    model: Transformer,
    vocabulary: Vocabulary,
    variables: Mapping[str, object],
    checkpoint: Checkpoint,
    folder: str,
) -> None:
    """In float32. `config.json` is written last, so an export that was cut short does not load."""
    kind = model.form.kind
    family = next((x for x in FAMILIES if x.resembles(model)), None)
    if family is None or kind is Kind.PREFIXED:
        raise UserError(f"Hugging Face has no model like this {type(model).__name__}. {_ADVICE}")
    links = {name: link for name, link in family.links(model).items() if name in variables}
    config = _checked_config(family, model, vocabulary, {link.name for link in links.values()})
    check_links(links, variables, f"Hugging Face's {config['model_type']}")
    ends, start = list(vocabulary.end_ids), vocabulary.start_id
    config |= {"vocab_size": vocabulary.size, "eos_token_id": ends if ends[1:] else ends[0]}
    opening = (
        ("decoder_start_token_id", "pad_token_id") if kind is Kind.SEPARATE else ("bos_token_id",)
    )
    config |= {**dict.fromkeys(opening, start), "torch_dtype": "float32"}

    files.make_folder(folder)
    repeats = ({"embedding": Link(name, by_token=True)} for name in family.repeats(model))
    _write_weights(
        (x for part in (links, *repeats) for x in _tensors(checkpoint, part, vocabulary.size)),
        folder,
    )
    for name, content in tokenizer_files(vocabulary, kind).items():
        files.write_atomically(f"{folder}/{name}", content)
    files.write_atomically(f"{folder}/{CONFIG}", json.dumps(config, indent=1) + "\n")
