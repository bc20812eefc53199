"""What `transformers` makes of a folder's tokenizer, as plain data.

This file is also run as a script, and so imports nothing of mtf_lib.
"""

import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import tokenizers

TOKENIZER = "tokenizer.json"
TOKENIZER_SETTINGS = "tokenizer_config.json"
BYT5 = "ByT5Tokenizer"
# The class that takes a tokenizer.json as it is. Versions 4 and 5 both know it by this name.
GENERIC = "PreTrainedTokenizerFast"
TOKEN_LISTS = ("special_tokens_map.json", "added_tokens.json")
TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
# Texts on which two tokenizers that differ are likely to show it.
PROBES = (
    "The capital of France is Paris.",
    " two  spaces , and a tab\t",
    "one\ntwo\r\n\nthree \n",
    "It's 12,345.6 \N{EN DASH} caf\u00e9, cafe\u0301, \ufb01n, 日本語 \N{SLIGHTLY SMILING FACE}",
    "{x_1: [<y>]}",
    " ",
    "",
)
_PROBED_ADDED_TOKENS = 512


class LoadError(Exception):
    """`transformers` finds no tokenizer that it can load."""


@dataclass(frozen=True)
class Probe:
    """A text, its ids without and with special tokens, and what the former decode to."""

    text: str
    ids: list[int]
    ids_with_special_tokens: list[int]
    decoded: str


@dataclass(frozen=True)
class LoadedTokenizer:
    """A tokenizer of `transformers`, after it has weighed all of the folder's files.

    Attributes:
        serialized: An equivalent `tokenizer.json`, with no padding or truncation. None if the
            class is written in Python, and we know no equivalent.
        splits_special_tokens: Whether the name of a special token in a text is read as plain text.
        tidies_spaces: Whether decoding removes the spaces before punctuation.
        companions: Files, by name, that give this tokenizer again beside `serialized`.
    """

    class_name: str
    serialized: str | None
    bos_id: int | None
    eos_id: int | None
    splits_special_tokens: bool
    tidies_spaces: bool
    probes: list[Probe]
    companions: dict[str, str]


def _byt5_equivalent(tokenizer: Any) -> tokenizers.Tokenizer:
    """A `tokenizers.Tokenizer` that gives the same ids as a ByT5Tokenizer.

    Its model knows no character, and so falls back on bytes for all of them.
    """
    added = dict(sorted(tokenizer.added_tokens_decoder.items()))
    ids = {f"<0x{byte:02X}>": byte + tokenizer.offset for byte in range(256)}
    ids |= {token.content: number for number, token in added.items()}
    equivalent = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [], byte_fallback=True))
    equivalent.decoder = tokenizers.decoders.ByteFallback()
    special = set(tokenizer.all_special_ids)
    for number, token in added.items():
        flags = {name: getattr(token, name) for name in ("lstrip", "rstrip", "single_word")}
        # This class skips only the tokens that it lists as special, whatever their own flag says.
        copy = tokenizers.AddedToken(
            token.content, special=number in special, normalized=False, **flags
        )
        equivalent.add_tokens([copy])
    return equivalent


def _to_tokenizer_json(tokenizer: Any) -> str | None:
    """The text of an equivalent `tokenizer.json`, or None if we know of none."""
    if type(tokenizer).__name__ == BYT5:
        return _byt5_equivalent(tokenizer).to_str()
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        return None
    # Both are left over from the last call before it was saved. Each call sets its own.
    backend.no_padding()
    backend.no_truncation()
    return backend.to_str()


def _run_probes(tokenizer: Any) -> list[Probe]:
    """Encodes and decodes test texts, so that two tokenizers can be compared by the results.

    The texts are `PROBES`, and one around each of the first added tokens.
    """
    added = [token.content for _, token in sorted(tokenizer.added_tokens_decoder.items())]
    texts = list(PROBES)
    for token in added[:_PROBED_ADDED_TOKENS]:
        texts.append(f"{token}a {token} b{token}{token}\nc")
    probes = []
    for text in texts:
        ids = tokenizer(text, add_special_tokens=False)["input_ids"]
        decoded = tokenizer.decode(ids, skip_special_tokens=True)
        probes.append(Probe(text, ids, tokenizer(text)["input_ids"], decoded))
    return probes


def _tidies_spaces(tokenizer: Any) -> bool:
    """Whether the tokenizer removes the spaces before punctuation when it decodes."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or not isinstance(backend.model, tokenizers.models.BPE):
        return bool(tokenizer.clean_up_tokenization_spaces)
    # The spaces of byte pairs are exact, so they take a second setting.
    override = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
    return bool(tokenizer.clean_up_tokenization_spaces and getattr(tokenizer, override, False))


def _read_files(folder: Path, patterns: tuple[str, ...]) -> dict[str, str]:
    """The text of each file in the folder that matches a pattern, by its relative path."""
    paths = (path for pattern in patterns for path in sorted(folder.glob(pattern)))
    return {path.relative_to(folder).as_posix(): path.read_bytes().decode() for path in paths}


def _loads_alike(tokenizer: Any, files: dict[str, str]) -> bool:
    """Whether a folder with only `files`, which maps names to texts, loads the same tokenizer."""
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_bytes(text.encode())
        try:
            reloaded = type(tokenizer).from_pretrained(folder, local_files_only=True)
        except Exception:  # Each class fails in its own way.
            return False
    return (
        reloaded.special_tokens_map == tokenizer.special_tokens_map
        and reloaded.get_vocab() == tokenizer.get_vocab()
        and _run_probes(reloaded) == _run_probes(tokenizer)
    )


def _companion_files(tokenizer: Any, serialized: str, folder: Path) -> dict[str, str]:
    """The files, by name, from which `transformers` loads this tokenizer beside `serialized`.

    They are the folder's own if those give the same tokenizer, and otherwise new settings for the
    generic class. `serialized` is the text of its `tokenizer.json`. An export writes these files
    next to that.
    """
    originals = _read_files(folder, (TOKENIZER_SETTINGS, *TOKEN_LISTS))
    settings = json.loads(originals.get(TOKENIZER_SETTINGS, "{}"))
    # The class may have been chosen by the model_type, which an export can change.
    class_name = type(tokenizer).__name__.replace("TokenizersBackend", GENERIC)
    if str(settings.get("tokenizer_class")).removesuffix("Fast") != class_name.removesuffix("Fast"):
        originals[TOKENIZER_SETTINGS] = json.dumps(
            settings | {"tokenizer_class": class_name}, indent=1
        )
    templates = _read_files(folder, TEMPLATES)
    if class_name == BYT5 or _loads_alike(tokenizer, originals | {TOKENIZER: serialized}):
        return originals | templates
    generic_settings = {
        "tokenizer_class": GENERIC,
        **tokenizer.special_tokens_map,
        "additional_special_tokens": list(map(str, tokenizer.extra_special_tokens)),
        "split_special_tokens": tokenizer.split_special_tokens,
        "clean_up_tokenization_spaces": tokenizer.clean_up_tokenization_spaces,
        "padding_side": tokenizer.padding_side,
    }
    generic_settings |= {
        name: settings[name] for name in ("chat_template", "model_max_length") if name in settings
    }
    return {TOKENIZER_SETTINGS: json.dumps(generic_settings, indent=1)} | templates


@contextmanager
def _silenced() -> Iterator[None]:
    """Hides the warnings and logs of `transformers`."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.set_verbosity(verbosity)


def _load_here(folder: Path) -> LoadedTokenizer:
    """Loads the tokenizer in this process."""
    from transformers import AutoTokenizer

    with _silenced():
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                folder, local_files_only=True, trust_remote_code=False
            )
            serialized = _to_tokenizer_json(tokenizer)
            probes = _run_probes(tokenizer) if serialized else []
        except Exception as error:  # Neither it nor `tokenizers` raises anything narrower.
            raise LoadError(f"{type(error).__name__}: {' '.join(str(error).split())}") from error
        class_name = type(tokenizer).__name__
        # A class that does not find its files makes a tokenizer of its special tokens, and a space.
        if serialized and len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise LoadError(f"{class_name} finds no vocabulary there")
        return LoadedTokenizer(
            class_name=class_name,
            serialized=serialized,
            bos_id=tokenizer.bos_token_id,
            eos_id=tokenizer.eos_token_id,
            splits_special_tokens=bool(tokenizer.split_special_tokens),
            tidies_spaces=_tidies_spaces(tokenizer),
            probes=probes,
            companions=_companion_files(tokenizer, serialized, folder) if serialized else {},
        )


def _load_in_child(folder: Path) -> LoadedTokenizer:
    """Loads the tokenizer by running this file as a script, which answers in a JSON file."""
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch, "answer.json")
        child = subprocess.run(
            [sys.executable, __file__, str(folder), str(answer)],
            env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if child.returncode:
            last_line = child.stderr.strip().rpartition("\n")[2]
            raise ChildProcessError(last_line or f"status {child.returncode}")
        fields = json.loads(answer.read_text())
    if "error" in fields:
        raise LoadError(fields["error"])
    fields["probes"] = [Probe(**probe) for probe in fields["probes"]]
    return LoadedTokenizer(**fields)


def load_tokenizer(folder: Path) -> LoadedTokenizer:
    """Loads a folder's tokenizer offline, and runs no code of the folder.

    `transformers` imports PyTorch wherever that is installed, which is slow, and puts a second set
    of native libraries beside TensorFlow's. So it gets a process of its own, in which PyTorch is
    hidden, unless this one has imported it already.

    Raises:
        LoadError: The folder is at fault.
        ChildProcessError: The installation is.
    """
    return _load_here(folder) if "transformers" in sys.modules else _load_in_child(folder)


def _answer_parent(folder: str, answer: str) -> None:
    """The child's work: writes the folder's tokenizer, or its error, to the file `answer`."""
    # A module that is None in sys.modules cannot be imported. With mistral_common, transformers
    # would choose a class that has no tokenizer.json.
    hidden: dict[str, Any] = dict.fromkeys(["torch", "mistral_common"])
    sys.modules.update(hidden)
    try:
        fields = asdict(_load_here(Path(folder)))
    except LoadError as error:
        fields = {"error": str(error)}
    Path(answer).write_text(json.dumps(fields))


if __name__ == "__main__":
    _answer_parent(*sys.argv[1:])
