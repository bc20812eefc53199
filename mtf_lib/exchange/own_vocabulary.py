"""The vocabulary of a model that comes with no tokenizer."""

from mtf_lib.data.settings import MAX_EXTRA_IDS, named_vocabulary
from mtf_lib.data.vocabulary.kinds import Vocabulary, extended
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

_T5_SENTINELS = 100


def fitted_vocabulary(name: str, extra_ids: int | None, size: int) -> Vocabulary:
    """`size` is that of the model's embedding."""
    plain = named_vocabulary(name)
    if extra_ids is None:
        extra_ids = _T5_SENTINELS if plain.size + _T5_SENTINELS <= size else 0
    check_count("--extra_ids", extra_ids, 0, MAX_EXTRA_IDS)
    if plain.size + extra_ids > size:
        raise UserError(
            f"The vocabulary {name} has {plain.size} ids and {extra_ids} sentinels, but the "
            f"model has only {size}."
        )
    spare = size - plain.size - extra_ids
    log.info(
        "Vocabulary: %d ids, %d sentinels, and %d that stand for no text",
        plain.size,
        extra_ids,
        spare,
    )
    return extended(plain, extra_ids, size)
