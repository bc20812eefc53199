"""What can be seen to be wrong in a vocabulary that an import stored in format version 1.

Such a run keeps the ids that it began with, so its owner can only be told.
"""

import json
from collections.abc import Iterator
from typing import Any

from tokenizers import Tokenizer

from mtf_lib.data.vocabulary.kinds import ByteVocabulary, Vocabulary
from mtf_lib.data.vocabulary.tokenizer_json import TokenizerVocabulary
from mtf_lib.system.progress import summarize_names

_ADVICE = "The run keeps these ids. To get the model's own, import it again."
_BYT5_SIZE = 384
_LISTS_OF_TOKENS = ("added_tokens_decoder", "additional_special_tokens", "extra_special_tokens")


def _read_companion(vocabulary: TokenizerVocabulary, name: str) -> dict[str, Any]:
    """The JSON object in one of the tokenizer's other files. Empty if missing or faulty."""
    try:
        settings = json.loads(vocabulary.companions.get(name, "{}"))
    except ValueError:
        return {}
    return settings if isinstance(settings, dict) else {}


def _listed_tokens(settings: dict[str, Any]) -> Iterator[str]:
    """The added and special tokens of a tokenizer_config.json or a special_tokens_map.json."""
    entries = [value for name, value in settings.items() if name.endswith("_token")]
    for name in _LISTS_OF_TOKENS:
        listed = settings.get(name)
        if isinstance(listed, dict | list):
            entries += listed.values() if isinstance(listed, dict) else listed
    for entry in entries:
        token = entry.get("content") if isinstance(entry, dict) else entry
        if token and isinstance(token, str):
            yield token


def _start_faults(vocabulary: TokenizerVocabulary) -> Iterator[str]:
    """Messages on a start token that prompts get and should not, or should get and do not."""
    tokenizer = Tokenizer.from_buffer(vocabulary.model)
    was_padded = tokenizer.padding is not None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    encoding = tokenizer.encode("a")
    is_added = [sequence is None for sequence in encoding.sequence_ids]
    if all(is_added):
        return  # With no token of the text, a start cannot be told from an end.
    if is_added[0] and not (vocabulary.adds_start and vocabulary.start_id == encoding.ids[0]):
        yield f"Prompts lack the start token {encoding.tokens[0]}, which the tokenizer puts first."
    elif vocabulary.adds_start and not is_added[0]:
        cause = "the padding saved in tokenizer.json" if was_padded else "its end token"
        yield (
            f"Prompts get the start token {vocabulary.token_name(vocabulary.start_id)}, which the "
            f"tokenizer does not put first: the import was misled by {cause}."
        )


def _tokenizer_faults(vocabulary: TokenizerVocabulary) -> Iterator[str]:
    """Messages on each setting in the tokenizer's files that the stored vocabulary ignores."""
    yield from _start_faults(vocabulary)
    settings = _read_companion(vocabulary, "tokenizer_config.json")
    listed = list(_listed_tokens(settings))
    if "added_tokens_decoder" not in settings:  # It supersedes the older file.
        listed += _listed_tokens(_read_companion(vocabulary, "special_tokens_map.json"))
    added = set(vocabulary.added_tokens.values())
    lost = [token for token in dict.fromkeys(listed) if token not in added]
    if lost:
        yield f"The added tokens {summarize_names(lost)} are read as ordinary text."
    if settings.get("split_special_tokens") and not vocabulary.splits_special_tokens:
        yield "The tokenizer's split_special_tokens is not honoured."
    pre_tokenizer = Tokenizer.from_buffer(vocabulary.model).pre_tokenizer
    is_gpt2 = str(settings.get("tokenizer_class", "GPT2")).startswith("GPT2")
    adds_space = getattr(pre_tokenizer, "add_prefix_space", True)
    if is_gpt2 and settings.get("add_prefix_space") and not adds_space:
        yield "The tokenizer's add_prefix_space is not honoured."


def known_faults(vocabulary: Vocabulary) -> list[str]:
    """Warnings on how a vocabulary imported in format version 1 differs from the original's.

    Such an import could tokenize otherwise than the pretrained model did. The list is empty if no
    such difference can be seen.
    """
    faults = []
    if isinstance(vocabulary, TokenizerVocabulary):
        faults = list(_tokenizer_faults(vocabulary))
    elif (
        vocabulary.kind == ByteVocabulary.kind and vocabulary.usable < vocabulary.size == _BYT5_SIZE
    ):
        faults = [
            f"This vocabulary of bytes has {_BYT5_SIZE} ids, as ByT5 does. If the model is a ByT5, "
            "the id of every byte is 1 too low."
        ]
    return [f"{fault} {_ADVICE}" for fault in faults]
