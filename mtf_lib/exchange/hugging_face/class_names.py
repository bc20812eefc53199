"""The names of a Hugging Face classifier's classes."""

from mtf_lib.exchange.settings import ForeignSettings
from mtf_lib.system.errors import UserError


def class_names(config: ForeignSettings) -> list[str]:
    """The classes in the order of their logits: those of `id2label`, or LABEL_0, LABEL_1, ..."""
    unnamed = {str(number): f"LABEL_{number}" for number in range(config.count("num_labels", 2))}
    labels = config.get("id2label", unnamed)
    try:
        return [labels[str(number)] for number in range(len(labels))]
    except (KeyError, TypeError):
        raise UserError(f"{config.path} has a faulty 'id2label'.") from None
