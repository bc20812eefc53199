"""Reading the tokenizer of a Hugging Face model, and checking that we tokenize as it does."""

from pathlib import Path

from tokenizers import Tokenizer

from mtf_lib.data.vocabulary.tokenizer_json import TokenizerVocabulary
from mtf_lib.exchange.hugging_face import auto_tokenizer
from mtf_lib.exchange.hugging_face.auto_tokenizer import (
    BYT5,
    TOKENIZER,
    TOKENIZER_SETTINGS,
    LoadedTokenizer,
)
from mtf_lib.exchange.hugging_face.folder import GENERATION_CONFIG, read_json
from mtf_lib.exchange.hugging_face.special_ids import StatedIds
from mtf_lib.exchange.settings import ForeignSettings
from mtf_lib.system import text_files
from mtf_lib.system.errors import JobError, UserError
from mtf_lib.system.progress import log

SENTENCEPIECE_FILES = ("spiece.model", "tokenizer.model")
_VOCABULARY_FILES = (
    TOKENIZER,
    "tokenizer.*.json",
    "vocab.json",
    "vocab.txt",
    "tekken.json",
    *SENTENCEPIECE_FILES,
    "sentencepiece.bpe.model",
    "tiktoken.model",
)
_CLASSES_WITHOUT_VOCABULARY_FILE = (BYT5, "MyT5Tokenizer", "CanineTokenizer", "PerceiverTokenizer")


class UnloadableTokenizerError(UserError):
    """`transformers` cannot load the folder's tokenizer, so a `--vocab` may take its place."""


def has_tokenizer(folder: Path, config: ForeignSettings) -> bool:
    """Whether the folder has a vocabulary file, or names a tokenizer class that needs none."""
    settings = read_json(folder / TOKENIZER_SETTINGS)
    class_name = settings.get("tokenizer_class") or config.get("tokenizer_class", None)
    has_file = any(any(folder.glob(pattern)) for pattern in _VOCABULARY_FILES)
    return has_file or class_name in _CLASSES_WITHOUT_VOCABULARY_FILE


def _load(folder: Path, name: str) -> LoadedTokenizer:
    """Loads the folder's tokenizer with `transformers`. `name` is what messages call it."""
    if read_json(folder / TOKENIZER_SETTINGS).get("auto_map"):
        raise UserError(
            f"{name} needs code of its own, which is never run. If a class of transformers reads "
            f"it rightly, remove 'auto_map' from {TOKENIZER_SETTINGS}."
        )
    try:
        return auto_tokenizer.load_tokenizer(folder)
    except auto_tokenizer.LoadError as error:
        present = [path.name for pattern in _VOCABULARY_FILES for path in folder.glob(pattern)]
        files = ", ".join(present) or TOKENIZER_SETTINGS
        raise UnloadableTokenizerError(
            f"Cannot read the tokenizer in {folder} ({files}): {str(error).rstrip('.')}."
        ) from error
    except ChildProcessError as error:
        raise JobError(f"transformers, which loads the tokenizer, failed: {error}") from error


def _ids_around_text(loaded: LoadedTokenizer, name: str) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before every text, and those after it.

    They are found by comparing a test text's ids with and without special tokens. `name` is what
    messages call the tokenizer.
    """
    probe = next((probe for probe in loaded.probes if probe.ids), loaded.probes[0])
    for start in range(len(probe.ids_with_special_tokens) - len(probe.ids) + 1):
        end = start + len(probe.ids)
        if probe.ids_with_special_tokens[start:end] == probe.ids:
            return probe.ids_with_special_tokens[:start], probe.ids_with_special_tokens[end:]
    raise UserError(f"{name} has a post_processor that changes the text's own tokens.")


def _check_ids_around_text(
    before: list[int], after: list[int], has_encoder: bool, tokenizer: Tokenizer, name: str
) -> None:
    """Refuses a tokenizer that adds special tokens in a way that mtf_lib's models cannot.

    `before` and `after` are the ids that it puts around every text. `name` is what messages call
    it.
    """

    def token_names(ids: list[int]) -> str:
        return " ".join(str(tokenizer.id_to_token(token)) for token in ids) or "nothing"

    if has_encoder:
        fits = not before and len(after) == 1
        our_rule = (
            "An encoder-decoder here reads nothing before a text, and one end token after it."
        )
    else:
        fits = len(before) <= 1 and len(after) <= 1
        our_rule = "A language model here reads at most one start token and one end token."
    if not fits:
        raise UserError(
            f"{name} has a post_processor that puts {token_names(before)} before a text and "
            f"{token_names(after)} after it. {our_rule}"
        )


def _check_probes(
    vocabulary: TokenizerVocabulary,
    loaded: LoadedTokenizer,
    before: list[int],
    after: list[int],
    name: str,
) -> None:
    """Refuses an import unless our `vocabulary` encodes some test texts as `transformers` does.

    `loaded` has the texts and the expected ids. They are compared both bare and with the special
    ids `before` and `after` them. `name` is what messages call the tokenizer.
    """
    for probe in loaded.probes:
        if any(token >= vocabulary.size for token in probe.ids):
            continue  # The vocabulary refuses such a text.
        ids = vocabulary.encode(probe.text)
        for ours, theirs in (ids, probe.ids), (before + ids + after, probe.ids_with_special_tokens):
            if ours != theirs:
                raise UserError(
                    f"{name}, a {loaded.class_name}, cannot be matched: it reads {probe.text!r} "
                    f"as {theirs}, and mtf_lib as {ours}."
                )


def _compare_decoding(vocabulary: TokenizerVocabulary, loaded: LoadedTokenizer, name: str) -> None:
    """Warns of the first test text that `vocabulary` decodes otherwise than `transformers` does.

    `loaded` has the texts' ids and the expected results. `name` is what messages call the
    tokenizer.
    """
    for probe in loaded.probes:
        # We print sentinels, since they part the answers of a denoiser.
        if not set(probe.ids).isdisjoint(vocabulary.sentinels):
            continue
        decoded = vocabulary.decode(probe.ids)
        if decoded != probe.decoded:
            log.warning(
                "%s, a %s, decodes %s as %r, and mtf_lib as %r.",
                name,
                loaded.class_name,
                probe.ids,
                probe.decoded,
                decoded,
            )
            return


def _end_ids(
    loaded: LoadedTokenizer, after: list[int], stated: StatedIds, config: ForeignSettings
) -> list[int]:
    """The ids that end a generated text. The first also closes texts in training and scoring.

    `loaded` is the model's tokenizer, `after` holds the ids that it appends to every text, and
    `stated` those that the model's config files give.
    """
    ends = stated.ends(loaded.eos_id)
    if not (ends or after):
        ends = [config.get("eos_token_id")]
        if ends == [None]:
            raise UserError(f"Neither {config.path} nor the tokenizer has an eos_token_id.")
    # A token that the tokenizer itself appends is what the model was trained on.
    ends = list(dict.fromkeys(after + ends))
    config_ends = stated.get("eos_token_id")
    if config_ends and loaded.eos_id is not None and loaded.eos_id not in config_ends:
        log.warning(
            "The config's eos_token_id is %s, but the tokenizer's eos_token has the id %d. "
            "Texts end with %d.",
            ", ".join(map(str, config_ends)),
            loaded.eos_id,
            ends[0],
        )
    return ends


def _start_id(
    loaded: LoadedTokenizer, before: list[int], stated: StatedIds, has_encoder: bool, size: int
) -> int | None:
    """The id that the decoder reads first, or None if the model's files give no usable one.

    `loaded` is the model's tokenizer, `before` holds the ids that it puts before every text, and
    `stated` those that the config files give. `size` is the vocabulary's size.
    """
    if has_encoder:
        starts = stated.starts(has_encoder)
        return starts[0] if starts else 0  # T5's pad_token_id is 0 by default.
    # A token that the tokenizer itself puts first is what the model reads, whatever the config has.
    choices = [*before, *stated.starts(has_encoder), loaded.bos_id]
    return next((token for token in choices if token is not None and token < size), None)


def read_tokenizer(
    folder: Path, config: ForeignSettings, has_encoder: bool, encodes_text: bool = True
) -> TokenizerVocabulary:
    """A vocabulary that gives the ids of `transformers.AutoTokenizer`. Raises if none can."""
    name = f"The tokenizer in {folder}"
    loaded = _load(folder, name)
    if loaded.serialized is None:
        raise UserError(
            f"{name} is a {loaded.class_name}, which has no {TOKENIZER}. Of such classes, only "
            f"{BYT5} can be imported."
        )
    tokenizer = Tokenizer.from_str(loaded.serialized)
    if getattr(tokenizer.model, "dropout", None):
        raise UserError(f"{name} gives random ids. Set 'dropout' to null in {TOKENIZER}.")
    before, after = _ids_around_text(loaded, name)
    if encodes_text:
        _check_ids_around_text(before, after, has_encoder, tokenizer, name)

    size = config.count("vocab_size")
    stated = StatedIds.read(folder, config)
    ends = _end_ids(loaded, after, stated, config)
    if max(before + ends) >= size:
        raise UserError(
            f"{config.path} needs an eos_token_id and a bos_token_id below its vocab_size, {size}."
        )
    start = _start_id(loaded, before, stated, has_encoder, size)
    companions = dict(loaded.companions)
    if (folder / GENERATION_CONFIG).exists():
        companions[GENERATION_CONFIG] = text_files.read_text(str(folder / GENERATION_CONFIG))
    vocabulary = TokenizerVocabulary(
        loaded.serialized.encode(),
        size,
        start_id=ends[0] if start is None else start,
        end_ids=ends,
        adds_start=bool(before),
        tidies_spaces=loaded.tidies_spaces,
        companions=companions,
        name=name,
        splits_special_tokens=loaded.splits_special_tokens,
        drops_broken_bytes=loaded.class_name == BYT5,
        config_ids=stated.config_settings,
    )
    _check_probes(vocabulary, loaded, before, after, name)
    _compare_decoding(vocabulary, loaded, name)
    return vocabulary
