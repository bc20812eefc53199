"""Finding a model's tensors under the names that a checkpoint may give them."""

from collections.abc import Iterable

from mtf_lib.exchange.hugging_face.family import Family
from mtf_lib.exchange.settings import ForeignSettings
from mtf_lib.system.errors import UserError


def stored_names(family: Family, config: ForeignSettings, stored: Iterable[str]) -> dict[str, str]:
    """Maps each tensor's full Hugging Face name to the name that this checkpoint gives it.

    `stored` are the checkpoint's names. They may lack the prefix of the architecture, `family`, or
    have the embedding under the name of a tensor that is tied to it.
    """
    names: dict[str, str] = {}
    for name in stored:
        current = family.current_name(name)
        is_full_name = current.startswith((family.prefix, *family.heads))
        full_name = current if is_full_name else family.prefix + current
        if full_name in names:
            raise UserError(f"The weights hold one tensor twice, as {names[full_name]} and {name}.")
        names[full_name] = name

    if not family.ties_tensors(config):
        if family.output not in names:
            raise UserError(
                f"{config.path} turns tie_word_embeddings off, but the model lacks {family.output}."
            )
    elif family.embedding not in names:
        # Tied tensors are one, so a checkpoint may keep any of their names.
        kept = next((name for name in family.tied_tensors if name in names), None)
        if kept:
            names[family.embedding] = names.pop(kept)
    return names
