"""The vocabulary of a model that comes with no tokenizer."""

from mtf_lib.data.settings import MAX_EXTRA_IDS
from mtf_lib.data.vocabulary.kinds import Vocabulary, add_sentinels
from mtf_lib.data.vocabulary.naming import named_vocabulary
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

_T5_SENTINELS = 100


def vocabulary_for_embedding(name: str, extra_ids: int | None, size: int) -> Vocabulary:
    """The vocabulary called `name`, extended to the `size` of a model's embedding.

    It gets `extra_ids` sentinels, or by default T5's 100 if there is room for them. Any ids that
    remain stand for no text. Sentinels are the tokens `<extra_id_N>`, which stand for masked spans.
    """
    base = named_vocabulary(name)
    if extra_ids is None:
        extra_ids = _T5_SENTINELS if base.size + _T5_SENTINELS <= size else 0
    check_count("--extra_ids", extra_ids, 0, MAX_EXTRA_IDS)
    if base.size + extra_ids > size:
        raise UserError(
            f"The vocabulary {name} has {base.size} ids and {extra_ids} sentinels, but the "
            f"model has only {size}."
        )
    unused_ids = size - base.size - extra_ids
    log.info(
        "Vocabulary: %d ids, %d sentinels, and %d that stand for no text",
        base.size,
        extra_ids,
        unused_ids,
    )
    return add_sentinels(base, extra_ids, size)
