"""Reading a Hugging Face model."""

import fnmatch
from pathlib import Path

from mtf_lib.exchange.hugging_face import resnet
from mtf_lib.exchange.hugging_face.family import OUTPUT, Family
from mtf_lib.exchange.hugging_face.folder import CONFIG, Tensors, read_json
from mtf_lib.exchange.hugging_face.gpt2 import GPT2
from mtf_lib.exchange.hugging_face.llama import Llama
from mtf_lib.exchange.hugging_face.t5 import T5, Switch
from mtf_lib.exchange.hugging_face.tokenizer_reading import read_tokenizer
from mtf_lib.exchange.importing import Foreign
from mtf_lib.exchange.own_vocabulary import fitted_vocabulary
from mtf_lib.exchange.settings import Settings
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

FAMILIES: tuple[Family, ...] = (Switch(), T5(), GPT2(), Llama())
# They tell how the file was made, or are read with the tokenizer.
_BOOKKEEPING = (
    *("architectures", "_name_or_path", "transformers_version", "transformers.js_config"),
    *("dtype", "torch_dtype", "use_cache", "initializer_factor", "initializer_range"),
    *("_num_labels", "id2label", "label2id", "tokenizer_class", "vocab_size"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"),
)


def _family(config: Settings) -> Family:
    kind = config.get("model_type")
    for family in FAMILIES:
        if kind in family.model_types:
            return family
    known = ", ".join(name for family in FAMILIES for name in family.model_types)
    known += f", {resnet.MODEL_TYPE}"
    raise UserError(f"{config.path} is of the model_type '{kind}'. These can be imported: {known}.")


def _check_read(config: Settings) -> None:
    config.ignore(_BOOKKEEPING)
    config.expect("quantization_config", None)
    config.expect("auto_map", None)
    config.check()
    if config.unread:
        log.warning(
            "These settings of %s are not carried over: %s.", CONFIG, ", ".join(config.unread)
        )


def open_hugging_face(folder: Path, name: str, vocab: str | None, extra_ids: int | None) -> Foreign:
    config = Settings(str(folder / CONFIG), read_json(folder / CONFIG))
    if config.get("model_type") == resnet.MODEL_TYPE:
        if vocab or extra_ids is not None:
            raise UserError(f"{name} reads images, so it takes no --vocab or --extra_ids.")
        foreign = resnet.open_resnet(folder, name, config, Tensors(folder))
        _check_read(config)
        return foreign
    family, tensors = _family(config), Tensors(folder)
    has_prefix = any(x.startswith(family.prefix) for x in tensors.shapes)
    stored = {x if has_prefix or x == OUTPUT else family.prefix + x: x for x in tensors.shapes}

    config.ignore(family.idle_settings)
    recipe = family.recipe(config, stored)
    _check_read(config)

    vocabulary = None if vocab else read_tokenizer(folder, config)
    if vocabulary is not None and extra_ids is not None:
        raise UserError(
            f"{name} has a tokenizer of its own, so --extra_ids goes only with --vocab."
        )
    if vocabulary is None:
        pieces = (
            str(x) for x in (folder / "spiece.model", folder / "tokenizer.model") if x.exists()
        )
        if not (vocab := vocab or next(pieces, None)):
            raise UserError(f"{name} has no tokenizer. Give its vocabulary with --vocab.")
        vocabulary = fitted_vocabulary(vocab, extra_ids, config.count("vocab_size"))
    return Foreign(
        name,
        recipe,
        vocabulary,
        family.links,
        {full: tensors.shapes[x] for full, x in stored.items()},
        lambda tensor: tensors.read(stored[tensor]),
        {x for pattern in family.idle_tensors for x in fnmatch.filter(stored, pattern)},
        dict.fromkeys(family.tied_tensors, family.embedding),
    )
