"""Reading the tokenizer of a Hugging Face model."""

from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.data.vocabulary.tokenizer_json import TokenizerVocabulary
from mtf_lib.exchange.hugging_face.folder import TOKENIZER, read_json
from mtf_lib.exchange.settings import Settings
from mtf_lib.system import text_files
from mtf_lib.system.errors import UserError

TOKENIZER_SETTINGS = "tokenizer_config.json"
COMPANIONS = (TOKENIZER_SETTINGS, "special_tokens_map.json", "chat_template.jinja")


def _tokenizer(folder: Path) -> Tokenizer | None:
    try:
        if (folder / TOKENIZER).exists():
            return Tokenizer.from_file(str(folder / TOKENIZER))
        if not ((folder / "vocab.json").exists() and (folder / "merges.txt").exists()):
            return None
        tokenizer = Tokenizer(
            models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
        )
    except Exception as error:  # The library raises nothing narrower.
        raise UserError(f"Cannot read the tokenizer in {folder}: {error}.") from error
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(
        [x for x in ["<|endoftext|>"] if tokenizer.token_to_id(x) is not None]
    )
    return tokenizer


def read_tokenizer(folder: Path, config: Settings) -> Vocabulary | None:
    tokenizer, size = _tokenizer(folder), config.count("vocab_size")
    if tokenizer is None:
        return None
    ids = dict(config.values) | {
        k: x for k, x in read_json(folder / "generation_config.json").items() if x is not None
    }
    ends = ids.get("eos_token_id")
    ends = ends if isinstance(ends, list) else [ends]
    # The one that the tokenizer itself closes a text with comes first.
    settings = read_json(folder / TOKENIZER_SETTINGS)
    closing = settings.get("eos_token")
    closing = closing.get("content") if isinstance(closing, dict) else closing
    ends.sort(key=lambda token: not closing or token != tokenizer.token_to_id(closing))
    opening = (
        "pad_token_id"
        if "num_decoder_layers" in config.values or ids.get("is_encoder_decoder")
        else "bos_token_id"
    )
    start = next(
        (x for x in (ids.get("decoder_start_token_id"), ids.get(opening), *ends) if x is not None),
        None,
    )
    if not ends or not all(isinstance(x, int) and 0 <= x < size for x in (start, *ends)):
        raise UserError(
            f"{config.path} needs an eos_token_id and a {opening} below its vocab_size, {size}."
        )
    assert start is not None
    added = tokenizer.encode("").ids
    companions = {
        x: text_files.read_text(str(folder / x)) for x in COMPANIONS if (folder / x).exists()
    }
    model = tokenizer.to_str().encode()
    # transformers passes over this setting for byte pairs, whose spaces are exact.
    tidies = bool(settings.get("clean_up_tokenization_spaces")) and not isinstance(
        tokenizer.model, models.BPE
    )
    return TokenizerVocabulary(
        model,
        size,
        start,
        ends,
        added[:1] == [start],
        tidies,
        companions,
        f"The tokenizer in {folder}",
    )
