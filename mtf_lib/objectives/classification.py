"""The likelihood of a text's labels, with F1 among the metrics."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import ops
from mtf_lib.interfaces.loss import Gathered, MaskedBatch
from mtf_lib.interfaces.model import TokenModel
from mtf_lib.interfaces.objective import Metrics
from mtf_lib.interfaces.predictions import Predictions
from mtf_lib.objectives.likelihood import Likelihood

_OUTSIDE = "O"
_ENTITY_TAG = re.compile(r"[BI]-.+")


def macro_f1(true: np.ndarray, predicted: np.ndarray) -> float:
    """The mean of each class's F1, over the classes that are true or predicted anywhere."""
    mentions = np.bincount(np.concatenate([true, predicted]))
    hits = np.bincount(true[true == predicted], minlength=len(mentions))
    present = mentions > 0
    return float(np.mean(2 * hits[present] / mentions[present])) if present.any() else 0.0


def roc_auc(is_positive: np.ndarray, scores: np.ndarray) -> float:
    """The chance that a positive example scores above a negative one, with a tie as a half."""
    from scipy.stats import mannwhitneyu  # It takes long to import.

    positive, negative = scores[is_positive], scores[~is_positive]
    wins = mannwhitneyu(positive, negative, method="asymptotic").statistic
    return float(wins) / (len(positive) * len(negative))


def _entities(tags: Sequence[str], begins_text: np.ndarray) -> set[tuple[str, int, int]]:
    """The type, the first word and the last word of each entity that BIO `tags` mark.

    As in CoNLL's scoring, an `I-` that continues nothing begins an entity. None runs on into a word
    that `begins_text`.
    """
    entities: list[tuple[str, int, int]] = []
    for place, tag in enumerate(tags):
        if tag == _OUTSIDE:
            continue
        kind = tag[2:]
        follows_its_kind = not begins_text[place] and tags[place - 1][2:] == kind
        first = entities.pop()[1] if tag.startswith("I-") and follows_its_kind else place
        entities.append((kind, first, place))
    return set(entities)


def entity_f1(true: Sequence[str], predicted: Sequence[str], begins_text: np.ndarray) -> float:
    """The F1 of whole entities, from each word's BIO tag. One counts if its type and ends match."""
    wanted = _entities(true, begins_text)
    given = _entities(predicted, begins_text)
    return 2 * len(wanted & given) / max(len(wanted) + len(given), 1)


@dataclass(frozen=True)
class Classification(Likelihood):
    """Minimizes the labels' cross-entropy.

    Evaluation adds `f1`, for two classes `roc_auc`, and for BIO tags `entity_f1`.
    """

    def _metrics_of(self, predictions: Predictions, batch: MaskedBatch) -> Metrics:
        """The usual metrics, and each label's true class, predicted class and place in its text."""
        each = {
            "true": predictions.targets,
            "predicted": ops.argmax(predictions.logits, predictions.classes),
            "position": batch["position"],
        }
        if predictions.classes == 2:
            first, second = mtf.unstack(
                mtf.to_float(predictions.logits), predictions.logits.shape[-1]
            )
            each["log_odds"] = second - first
        gathered = {name: Gathered(values, predictions.mask) for name, values in each.items()}
        return {**super()._metrics_of(predictions, batch), **gathered}

    def derived_metrics(self, model: TokenModel, means: Mapping[str, Any]) -> Mapping[str, float]:
        """The perplexity and F1, from the mean loss and from all the labels of the data."""
        true = means["true"]
        predicted = means["predicted"]
        metrics = {**super().derived_metrics(model, means), "f1": macro_f1(true, predicted)}
        if "log_odds" in means and len(np.unique(true)) == 2:
            metrics["roc_auc"] = roc_auc(true == 1, means["log_odds"])
        examples = model.example_format
        names = np.array(examples.class_names)
        are_tags = all(name == _OUTSIDE or _ENTITY_TAG.fullmatch(name) for name in names)
        if are_tags and examples.traits()["label_each"] == "word":
            begins_text = np.diff(means["position"], prepend=np.inf) <= 0
            metrics["entity_f1"] = entity_f1(
                names[true].tolist(), names[predicted].tolist(), begins_text
            )
        return metrics
