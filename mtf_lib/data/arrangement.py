"""How the tokens of a pair are cut to fit, and laid out for a model."""

from dataclasses import dataclass

import numpy as np

from mtf_lib.data.reading import RULES
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.models.form import UNSCORED, Form, Kind

# One example's `inputs` and `targets`, and in a separate form its `source`.
Example = dict[str, np.ndarray]


@dataclass(frozen=True)
class Arrangement:
    """An input is counted here without an end of sequence, and a target with its own.

    Attributes:
        truncate: Which end of an input is cut. A target only ever loses its end.
        rules: The version of the rules by which files become tokens.
    """

    form: Form
    vocabulary: Vocabulary
    length: int
    target_length: int | None = None
    truncate: str = "end"
    rules: int = RULES

    @property
    def lengths(self) -> dict[str, int]:
        return self.form.lengths(self.length, self.target_length)

    def _added(self, inputs: np.ndarray) -> np.ndarray | int:
        """How many tokens `prompt_ids` adds to an input."""
        bare = self.form.kind is Kind.CONTINUED and not self.vocabulary.adds_start
        return (inputs == 0).astype(int) if bare else 1

    def kept(self, inputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How many tokens stay of pairs of these sizes. In one row, each may claim half of it."""
        if self.form.kind is Kind.LABELLED:
            return np.minimum(inputs, self.length - 1), targets
        if self.form.kind is Kind.SEPARATE:
            return np.minimum(inputs, self.length - 1), np.minimum(targets, self.lengths["targets"])
        room = self.length + 1 - self._added(inputs)
        inputs = np.minimum(inputs, np.maximum(room - targets, room // 2))
        return inputs, np.minimum(targets, room - inputs)

    def space(self, inputs: np.ndarray, targets: np.ndarray) -> dict[str, np.ndarray]:
        """The places that pairs of these sizes take, uncut, in each feature that can fill up."""
        if self.form.kind is Kind.LABELLED:
            return {"inputs": inputs + 1}
        if self.form.kind is Kind.SEPARATE:
            return {"source": inputs + 1, "targets": targets}
        return {"targets": inputs + self._added(inputs) + targets - 1}

    def lay_out(self, inputs: np.ndarray, targets: np.ndarray) -> Example:
        kind, vocabulary = self.form.kind, self.vocabulary
        count, target_count = self.kept(np.asarray(len(inputs)), np.asarray(len(targets)))
        part = slice(len(inputs) - count, len(inputs)) if self.truncate == "start" else slice(count)
        prompt = np.array(prompt_ids(kind, vocabulary, inputs[part].tolist()))
        if kind is Kind.LABELLED:
            return {"inputs": prompt, "targets": np.append(targets[part], targets[-1])}
        targets = targets[:target_count]
        if kind is Kind.SEPARATE:
            shifted = np.append(vocabulary.start_id, targets[:-1])
            return {"source": prompt, "inputs": shifted, "targets": targets}
        given = np.full(len(prompt) - 1, UNSCORED)
        return {"inputs": np.append(prompt, targets[:-1]), "targets": np.append(given, targets)}


def prompt_ids(kind: Kind, vocabulary: Vocabulary, ids: list[int]) -> list[int]:
    """What a model reads of an input, in training and in decoding alike."""
    if kind is not Kind.CONTINUED:
        return [*ids, vocabulary.eos_id]
    return [vocabulary.start_id, *ids] if vocabulary.adds_start or not ids else ids
