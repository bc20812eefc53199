"""The examples of an encoder: texts with a class for the whole, for each word or for each token."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from mtf_lib.data.corpus import Corpus
from mtf_lib.data.examples.text import Prompt, Sizes, TextExamples, documents_refused
from mtf_lib.data.features import UNSCORED, Example
from mtf_lib.data.records import Pair
from mtf_lib.data.row_format import RowFormat
from mtf_lib.data.rows import Rows
from mtf_lib.data.shard_text import TokenizedPairs
from mtf_lib.data.span_corruption import SpanCorruption
from mtf_lib.data.token_ids import encode_texts
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.system.errors import UserError, suggest


@dataclass(frozen=True)
class LabelExamples(TextExamples):
    """Each target stands at the place of the input token that it labels.

    In a corpus, a pair's second document has a class for each token of the input and for its end
    of sequence. It is counted from UNSCORED, since a corpus holds no negative numbers.

    Attributes:
        label_each: 'sequence', 'word' or 'token'. With 'token', the classes are the vocabulary.
        model_name: What messages call the model.
    """

    stored_name = "LABELLED"
    description = "the targets stand at the places of the input"
    targets_are_text = False
    prompt_shares_row = False
    reads_prepared = False

    labels: tuple[str, ...] = ()
    label_each: str = "token"
    model_name: str = field(default="Encoder", compare=False, repr=False)

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.labels

    @property
    def count_names(self) -> tuple[str, ...]:
        """The units that the logs count in: tokens, and examples too if each has just one label."""
        return ("examples", "tokens") if self.label_each == "sequence" else ("tokens",)

    def traits(self) -> dict[str, object]:
        """The properties of this example format, including what gets a label, by name.

        Two models, such as a teacher and its student, can share a batch only if these are equal.
        """
        return super().traits() | {"label_each": self.label_each}

    def document_rows(
        self, corpus: Corpus, span: range, corruption: SpanCorruption | None, row_format: RowFormat
    ) -> Rows:
        """Refuses a corpus of documents, since only pairs have labels."""
        raise documents_refused(corpus)

    @property
    def tokenization_identity(self) -> tuple[object, ...]:
        """The settings that decide how data is tokenized, as part of the key of the token cache.

        Labels are stored as numbers, so the key includes their names.
        """
        return self.stored_name, self.labels, self.label_each

    def _ids_and_places(self, text: str, vocabulary: Vocabulary) -> tuple[list[int], list[int]]:
        """A text's token ids, and the indices of those that get a label.

        That is every token, or each word's first. A whole sequence's label is at `len(ids)`, where
        the end-of-sequence token will stand.
        """
        if self.label_each != "word":
            ids = encode_texts([text], vocabulary, threads=1)[0].tolist()
            return ids, [len(ids)] if self.label_each == "sequence" else list(range(len(ids)))
        ids = []
        places = []
        for word in text.split():
            places.append(len(ids))
            ids += vocabulary.encode(f" {word}" if ids else word) or [vocabulary.eos_id]
        return ids, places

    @cached_property
    def _class_numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.labels)}

    def _target_classes(self, pair: Pair, vocabulary: Vocabulary) -> list[int]:
        """The numbers of the classes that a pair's target names."""
        if self.label_each == "token":
            return vocabulary.encode(pair.targets)
        names = pair.targets.split() if self.label_each == "word" else [pair.targets.strip()]
        for name in names:
            if name not in self._class_numbers:
                advice = suggest(name, self.labels)
                raise UserError(
                    f"{pair.where}: '{name[:80]}' is not among {self.model_name}.classes.{advice}"
                )
        return [self._class_numbers[name] for name in names]

    def tokenize_pairs(
        self, pairs: Sequence[Pair], vocabulary: Vocabulary, rules: int, threads: int
    ) -> TokenizedPairs:
        """Each input's token ids, and as its target a class for each token and for its end.

        The classes are shifted up by one for storage, so that 0 means no label. `rules`, the
        version of the reading rules, and `threads` are unused.
        """
        inputs = []
        targets = []
        for pair in pairs:
            ids, places = self._ids_and_places(pair.inputs, vocabulary)
            classes = self._target_classes(pair, vocabulary)
            if len(classes) != len(places):
                raise UserError(
                    f"{pair.where}: the input has {len(places)} {self.label_each}(s), but the "
                    f"target has {len(classes)}."
                )
            by_place = np.full(len(ids) + 1, UNSCORED)
            by_place[places] = classes
            inputs.append(np.array(ids, np.int32))
            targets.append(by_place - UNSCORED)
        return TokenizedPairs(inputs, targets, targets_are_tokens=False)

    def kept_sizes(self, inputs: Sizes, targets: Sizes, row: RowFormat) -> tuple[Sizes, Sizes]:
        """The token counts of `inputs` once cut to fit a row, and those of `targets` unchanged.

        Room is kept for the special tokens. Labels are cut later, along with their input.
        """
        return np.minimum(inputs, row.length - self._frame_sizes(inputs, row.vocabulary)), targets

    def space(self, inputs: Sizes, targets: Sizes, vocabulary: Vocabulary) -> dict[str, Sizes]:
        """How many positions of a row each example takes, by array name, for packing.

        `inputs` and `targets` are token counts, one for each input-target pair. An input needs
        more for its special tokens, and labels need none of their own.
        """
        return {"inputs": inputs + self._frame_sizes(inputs, vocabulary)}

    def _arrange(
        self, prompt: np.ndarray, targets: np.ndarray, kept: slice, vocabulary: Vocabulary
    ) -> Example:
        """An example's arrays: `prompt` as `inputs`, and each of its tokens' class as `targets`.

        `kept` is the slice of the input that survived truncation. The given `targets` are as
        stored: a shifted class for each token of the uncut input and its end, then an end of
        sequence.
        """
        classes = targets[:-1] + UNSCORED
        labels = np.append(classes[kept], classes[-1])
        at_start = np.full(len(prompt) - len(labels), UNSCORED)
        return {"inputs": prompt, "targets": np.append(at_start, labels)}

    def encode_prompt(self, text: str, vocabulary: Vocabulary) -> list[int]:
        """A prompt's ids as in training, which is word by word if each word gets a label."""
        ids, _ = self._ids_and_places(text, vocabulary)
        return ids

    def _in_words(self, classes: Sequence[int], vocabulary: Vocabulary) -> str:
        """The names of some classes as one text."""
        if self.label_each == "token":
            return vocabulary.decode(classes)
        return " ".join(self.labels[number] for number in classes)

    def decode(self, prompt: Prompt, output: list[int], vocabulary: Vocabulary) -> str:
        """The labels in `output`, which has a class for each of the prompt's ids and its end.

        The result is their names as one text. `prompt.skipped` counts the tokens that were cut from
        the prompt's start.
        """
        classes = [output[place] for _, place in self.labelled_places(prompt, vocabulary)]
        return self._in_words(classes, vocabulary)

    def labelled_places(self, prompt: Prompt, vocabulary: Vocabulary) -> list[tuple[str, int]]:
        """What gets a label in a prompt, each word or the whole text, and at which of its tokens.

        The places count back from the end of the ids as the model reads them, where -1 is the last.
        """
        whole, places = self._ids_and_places(prompt.text, vocabulary)
        if len(whole) in places:
            return [(prompt.text, -1)]
        texts = prompt.text.split() if self.label_each == "word" else [""] * len(places)
        kept = range(prompt.skipped, prompt.skipped + len(prompt.ids))
        pairs = zip(texts, places, strict=True)
        return [(text, place - kept.stop - 1) for text, place in pairs if place in kept]

    def shown_tokens(self, example: Example) -> tuple[list[int], list[bool]]:
        """For a preview of the data: an example's input tokens, and which of them have a label."""
        return example["inputs"].tolist(), (example["targets"] != UNSCORED).tolist()

    def shown_labels(self, example: Example, vocabulary: Vocabulary) -> str:
        """The example's labels, in words."""
        targets = example["targets"]
        return self._in_words(targets[targets != UNSCORED].tolist(), vocabulary)


@dataclass(frozen=True)
class StartedLabelExamples(LabelExamples):
    """The same with a start token, such as BERT's [CLS], before each input. That has no label."""

    stored_name = "LABELLED_AFTER_START"
    description = "the targets stand at the places of the input, after a start token"

    def framed(self, ids: list[int], vocabulary: Vocabulary) -> list[int]:
        """An input's ids between a start and an end token, as training and decoding read them."""
        return [vocabulary.start_id, *ids, vocabulary.eos_id]

    def _frame_sizes(self, inputs: Sizes, vocabulary: Vocabulary) -> Sizes | int:
        """How many special tokens are added to each input: two, whatever its size in `inputs`."""
        return 2


@dataclass(frozen=True)
class LoneLabelExamples(LabelExamples):
    """The same with one text in a row."""

    stored_name = "LABELLED_UNPACKED"
    description = "each input has a row of its own, and the targets stand at its places"
    packs = False
