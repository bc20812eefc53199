"""Finding the Hugging Face family that can hold a model of ours exactly."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, cast

from mtf_lib.data.examples.prefix import PrefixExamples
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.exchange.hugging_face.defaults import config_settings
from mtf_lib.exchange.hugging_face.differences import differences
from mtf_lib.exchange.hugging_face.families import FAMILIES
from mtf_lib.exchange.hugging_face.family import EXPORT_ADVICE, Family
from mtf_lib.exchange.hugging_face.folder import CONFIG
from mtf_lib.exchange.importing import recipe_configuration
from mtf_lib.exchange.links import Links, check_links
from mtf_lib.interfaces.model import TokenModel
from mtf_lib.models.transformers.transformer import Transformer
from mtf_lib.system.checks import check_choice
from mtf_lib.system.errors import UserError

_LISTED = 5
# `transformers` refuses to load these otherwise, whatever the size of a head.
_HEADS_DIVIDE_THE_WIDTH = ("llama", "gemma2", "gemma3_text", "gpt_neox")


@dataclass(frozen=True)
class Match:
    """A model as one Hugging Face family would hold it.

    Attributes:
        config: The values of `config.json`.
        links: The tensor that holds each of the model's variables.
        mismatches: Phrases for how the model differs from what importing `config` would give.
    """

    family: Family
    config: dict[str, Any]
    links: Links
    mismatches: list[str]


def _match(
    family: Family, model: Transformer, vocabulary: Vocabulary, names: Collection[str]
) -> Match:
    """Writes `model`, with variables of these `names`, as `family`, and imports that to compare."""
    links = {name: link for name, link in family.links(model).items() if name in names}
    config = family.config(model)
    settings = config_settings(CONFIG, config)
    recipe = family.recipe(settings, {link.name for link in links.values()})
    nearest = recipe_configuration(recipe).any_model(vocabulary)
    mismatches = list(dict.fromkeys(differences(model, nearest)))
    needs_division = config["model_type"] in _HEADS_DIVIDE_THE_WIDTH
    if needs_division and config["hidden_size"] % config["num_attention_heads"]:
        mismatches.append("a num_heads that does not divide d_model")
    if not mismatches:
        settings.check()
    return Match(family, config, links, mismatches)


def exact_match(
    model: TokenModel, vocabulary: Vocabulary, names: Collection[str], preferred: str | None = None
) -> Match:
    """The first family that gives `model` back when its export is imported. Raises if none does.

    `names` are those of the model's weights. The `preferred` model_type is tried first.
    """
    if preferred:
        check_choice("Run.family", preferred, [name for x in FAMILIES for name in x.model_types])
    families = [x for x in FAMILIES if x.resembles(cast(Transformer, model))]
    is_prefix_model = isinstance(model.example_format, PrefixExamples)
    if not families or is_prefix_model or not isinstance(model, Transformer):
        advice = EXPORT_ADVICE if model.example_format.medium == "text" else ""
        raise UserError(
            f"Hugging Face has no model like this {type(model).__name__}. {advice}".strip()
        )
    near_misses = []
    errors = []
    for family in sorted(families, key=lambda family: preferred not in family.model_types):
        try:
            match = _match(family, model, vocabulary, names)
        except UserError as error:
            errors.append(error)
            continue
        if not match.mismatches:
            check_links(match.links, names, f"Hugging Face's {match.config['model_type']}")
            return match
        near_misses.append(match)
    if not near_misses:
        raise errors[0]
    nearest = min(near_misses, key=lambda match: len(match.mismatches))
    listed = nearest.mismatches[:_LISTED]
    if len(nearest.mismatches) > _LISTED:
        listed.append(f"and {len(nearest.mismatches) - _LISTED} more")
    raise UserError(
        f"Hugging Face's nearest family, {nearest.config['model_type']}, cannot hold this model. "
        f"It has {'; '.join(listed)}. {EXPORT_ADVICE}"
    )
