"""The ids that start and end a text, on which a config and a tokenizer may disagree."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mtf_lib.exchange.hugging_face.folder import GENERATION_CONFIG, read_json
from mtf_lib.exchange.settings import ForeignSettings
from mtf_lib.system.errors import UserError

ID_SETTINGS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _usable_ids(config: ForeignSettings, vocab_size: int) -> dict[str, list[int]]:
    """The ids that a config gives for each of `ID_SETTINGS`, if they are below `vocab_size`.

    An id outside the embedding is a default that was never replaced, such as GPT-2's 50256.
    """
    usable = {}
    for name in ID_SETTINGS:
        ids = _as_list(config.values.get(name))
        if not all(type(token) is int for token in ids):
            raise UserError(f"{config.path}: '{name}' must be an id, not {config.values[name]!r}.")
        in_range = [token for token in ids if 0 <= token < vocab_size]
        if in_range:
            usable[name] = in_range
    return usable


@dataclass(frozen=True)
class StatedIds:
    """The special ids in `config.json` and in `generation_config.json`, keyed by setting."""

    in_config: dict[str, list[int]]
    in_generation_config: dict[str, list[int]]

    @classmethod
    def read(cls, folder: Path, config: ForeignSettings) -> "StatedIds":
        """Reads the start, end and padding ids from `config`, and from `generation_config.json`."""
        size = config.count("vocab_size")
        path = folder / GENERATION_CONFIG
        generation_config = ForeignSettings(str(path), read_json(path))
        return cls(_usable_ids(config, size), _usable_ids(generation_config, size))

    def get(self, name: str) -> list[int]:
        """The token ids of a setting such as 'eos_token_id', or an empty list.

        `generation_config.json` wins over `config.json`, as it does in Hugging Face's `generate`.
        """
        return self.in_generation_config.get(name) or self.in_config.get(name, [])

    def starts(self, has_encoder: bool) -> list[int]:
        """The ids that a decoder might read first, in order of preference."""
        if not has_encoder:
            return self.get("bos_token_id")
        return self.get("decoder_start_token_id") + self.get("pad_token_id")

    def ends(self, tokenizers_end: int | None) -> list[int]:
        """The token ids that end a generated text, according to the model's config files.

        `tokenizers_end` is the tokenizer's own end id. It comes first if either config has it too,
        or if they give none.
        """
        ends = self.get("eos_token_id")
        if tokenizers_end in ends + self.in_config.get("eos_token_id", []) or not ends:
            ends = _as_list(tokenizers_end) + ends
        return list(dict.fromkeys(ends))

    @property
    def config_settings(self) -> dict[str, int | list[int]]:
        """The ids of `config.json` as it writes them: one alone, and several as a list."""
        return {name: ids if len(ids) > 1 else ids[0] for name, ids in self.in_config.items()}
