"""An encoder's labels: from a pair's target to a class at each token, and back."""

from collections.abc import Sequence

import numpy as np

from mtf_lib.data.records import Pair
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.models.form import UNSCORED, Form
from mtf_lib.system.errors import UserError, suggest


class Labels:
    def __init__(self, form: Form, vocabulary: Vocabulary) -> None:
        self._form, self._vocabulary = form, vocabulary
        self._classes = {name: number for number, name in enumerate(form.labels)}

    def tokens(self, text: str) -> tuple[list[int], list[int]]:
        """The ids of an input, and the places of its labels. An end of sequence will follow."""
        vocabulary, each = self._vocabulary, self._form.label_each
        if each != "word":
            ids = vocabulary.encode(text)
            return ids, [len(ids)] if each == "sequence" else list(range(len(ids)))
        ids, places = [], []
        for word in text.split():
            places.append(len(ids))
            ids += vocabulary.encode(f" {word}" if ids else word) or [vocabulary.eos_id]
        return ids, places

    def _class(self, name: str, where: str) -> int:
        if name not in self._classes:
            advice = suggest(name, self._classes)
            raise UserError(f"{where}: '{name[:80]}' is not among Encoder.classes.{advice}")
        return self._classes[name]

    def aligned(self, pair: Pair) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and a class or UNSCORED for each of them and for the end of sequence."""
        (ids, places), each = self.tokens(pair.inputs), self._form.label_each
        if each == "token":
            classes = self._vocabulary.encode(pair.targets)
        else:
            names = pair.targets.split() if each == "word" else [pair.targets.strip()]
            classes = [self._class(name, pair.where) for name in names]
        if len(classes) != len(places):
            raise UserError(
                f"{pair.where}: the input has {len(places)} {each}(s), but the target has "
                f"{len(classes)}."
            )
        targets = np.full(len(ids) + 1, UNSCORED)
        targets[places] = classes
        return np.array(ids, np.int32), targets

    def text(self, classes: Sequence[int]) -> str:
        if self._form.label_each == "token":
            return self._vocabulary.decode(classes)
        return " ".join(self._form.labels[number] for number in classes)
