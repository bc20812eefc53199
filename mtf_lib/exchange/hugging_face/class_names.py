"""The names of a Hugging Face classifier's classes."""

from mtf_lib.exchange.settings import ForeignSettings
from mtf_lib.models.bases.image_model import MAX_CLASSES
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import UserError


def class_names(config: ForeignSettings) -> list[str]:
    """The classes in the order of their logits: those of `id2label`, or LABEL_0, LABEL_1, ..."""
    count = config.count("num_labels", 2)
    check_count(f"'num_labels' of {config.path}", count, most=MAX_CLASSES)
    unnamed = {str(number): f"LABEL_{number}" for number in range(count)}
    labels = config.get("id2label", unnamed)
    try:
        return [labels[str(number)] for number in range(len(labels))]
    except (KeyError, TypeError):
        raise UserError(f"{config.path} has a faulty 'id2label'.") from None
