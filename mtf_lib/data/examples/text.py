"""What all examples of text share: documents and pairs, packed into rows of tokens."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.rows import add_rows
from mtf_lib.data import token_ids
from mtf_lib.data.corpus import Corpus
from mtf_lib.data.examples.base import Examples
from mtf_lib.data.features import TEXT_FEATURES, UNSCORED, Example, Feature
from mtf_lib.data.in_memory import name_in_messages, text_source
from mtf_lib.data.records import Pair
from mtf_lib.data.row_format import RowFormat
from mtf_lib.data.rows import DocumentRows, Rows
from mtf_lib.data.shard_text import TokenizedPairs
from mtf_lib.data.span_corruption import CorruptedRows, SpanCorruption
from mtf_lib.data.tasks import DataFiles
from mtf_lib.data.text_data import TextData
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

# Numbers of tokens, one for each of many pairs. An input is counted without an end of sequence,
# and a target with its own.
Sizes = np.ndarray


class Prompt(NamedTuple):
    """A text to decode from, its `ids` that fit the model, and how many were cut before those."""

    text: str
    ids: list[int]
    skipped: int = 0


def scored_tokens(batch: Mapping[str, mtf.Tensor]) -> mtf.Tensor:
    """[batch, length]: true at each token that is no padding, and has a target.

    Only those count in the loss. Padding has `segment` 0, and a prompt's tokens have the target
    UNSCORED.
    """
    is_token = mtf.not_equal(batch["segment"], 0)
    return mtf.logical_and(is_token, mtf.not_equal(batch["targets"], UNSCORED))


def sum_by_example(values: mtf.Tensor, segment: mtf.Tensor) -> mtf.Tensor:
    """From values of [batch, length] to their sum for each example of a row: [batch, _examples].

    A row packs several examples, and `segment` numbers each token's from 1, with 0 for padding.
    """
    batch, length = segment.shape
    examples = mtf.Dimension("_examples", length.size)
    return add_rows(values, examples, segment - 1, mtf.Shape([batch, examples]))


def documents_refused(corpus: Corpus, more_advice: str = "") -> UserError:
    """The error for documents that are given to a model of pairs."""
    return UserError(
        f"{corpus.name} holds documents, but this model reads pairs. Give a table of "
        "two columns, records with 'inputs' and 'targets' or with two --fields, or "
        f"aligned:SOURCE,TARGET{more_advice}."
    )


@dataclass(frozen=True)
class TextExamples(Examples):
    """Unless a subclass says otherwise: an input, an end of sequence, and the target, in one row.

    Attributes:
        stored_name: Stands in the data's fingerprint, which runs resume by, so it never changes.
        prompt_shares_row: An output stands in the same row as its prompt, and takes room from it.
        continues_prompt: A prompt and its output are one text, which need not ever end.
        reads_prepared: The tokens that `mtf prepare` writes will do, without the files.
        output_is_ids: A model gives the ids of its output's tokens or classes, and no other code.
        packs: Several examples may share a row.
        preview_note: What `mtf inspect --data` should say beside the examples.
    """

    medium = "text"
    targets_are_text = True
    stored_name: ClassVar[str]
    prompt_shares_row: ClassVar[bool] = True
    continues_prompt: ClassVar[bool] = False
    reads_prepared: ClassVar[bool] = True
    output_is_ids: ClassVar[bool] = True
    packs: ClassVar[bool] = True
    preview_note: ClassVar[str] = ""

    @property
    def count_names(self) -> tuple[str, ...]:
        """The unit that the logs count in: tokens, since a loss is averaged over those."""
        return ("tokens",)

    def row_lengths(self, length: int, target_length: int | None = None) -> dict[str, int]:
        """The length of each array of a row, by its name.

        All have `length` here. `target_length` is for an encoder-decoder, which overrides this.
        """
        return dict.fromkeys(TEXT_FEATURES, length)

    def features(self, length: int, target_length: int | None = None) -> list[Feature]:
        """The arrays of one packed row, each along `length`, with the sizes of `row_lengths`."""
        lengths = self.row_lengths(length, target_length)
        return [Feature(name, (("length", size),)) for name, size in lengths.items()]

    def mask(self, batch: Mapping[str, mtf.Tensor]) -> mtf.Tensor:
        """[batch, length]: true at each token that is no padding, and has a target."""
        return scored_tokens(batch)

    # From data to rows.

    def training_rows(self, data: DataFiles, row_format: RowFormat) -> tuple[Rows, Rows | None]:
        """Tokenizes and packs `data`'s files into rows to train on, and any to evaluate on."""
        return TextData(data, self, row_format).training_rows()

    def held_out_rows(self, data: DataFiles, row_format: RowFormat) -> Rows | None:
        """Tokenizes and packs `data`'s evaluation files or held-out share. None with neither."""
        return TextData(data, self, row_format).held_out_rows()

    def rows_in_memory(
        self, given: Any, data: DataFiles, row_format: RowFormat, training: bool
    ) -> Rows:
        """Tokenizes and packs a dict or a `tf.data.Dataset`. `data` says only how to read it.

        `given` holds the texts. With `training`, input-target pairs are shuffled before packing.
        """
        reading = data.reading(row_format.rules)
        source = text_source(given, row_format.vocabulary, reading, name_in_messages(training))
        return TextData(data, self, row_format).rows_of(source, training)

    def first_examples(
        self, data: DataFiles, row_format: RowFormat, count: int
    ) -> Iterator[Example]:
        """For a preview: the first `count` examples to train on, in the order of the data."""
        return TextData(data, self, row_format).first_examples(count)

    def check_mixable(self) -> None:
        """Does not raise, since text supports `Data.tasks`, a mixture of several data sets."""

    def check_reads_pairs(self, name: str) -> None:
        """A hook that is called when the data called `name` turns out to hold input-target pairs.

        It accepts them. A format that reads only documents overrides it to raise.
        """

    def document_rows(
        self, corpus: Corpus, span: range, corruption: SpanCorruption | None, row_format: RowFormat
    ) -> Rows:
        """The rows for the tokens in `span` of a corpus of documents.

        With `corruption`, they hold T5's task of restoring spans cut out of the text. Without it,
        they hold the documents as they are, packed to `row_format.length`.
        """
        if corruption is None:
            return DocumentRows(corpus, row_format.length, span)
        log.info(
            "%s holds documents, so the model learns to fill in spans that are cut out of "
            "them (Data.corruption)",
            corpus.name,
        )
        return CorruptedRows(corpus, self, row_format, corruption, span)

    # From texts to ids.

    @property
    def tokenization_identity(self) -> tuple[object, ...]:
        """The settings that decide how data is tokenized, as part of the key of the token cache."""
        return (self.stored_name,)

    def tokenize_pairs(
        self, pairs: Sequence[Pair], vocabulary: Vocabulary, rules: int, threads: int
    ) -> TokenizedPairs:
        """The token ids of each pair's input and of its target, tokenized apart.

        `rules` is the version of the rules by which files become tokens. From version 2, a start or
        end token that a text has itself is dropped where another will be added.
        """
        inputs = token_ids.encode_texts([pair.inputs for pair in pairs], vocabulary, threads)
        targets = token_ids.encode_texts([pair.targets for pair in pairs], vocabulary, threads)
        if rules > 1:
            inputs = [self.unframed(ids, vocabulary) for ids in inputs]
            targets = [token_ids.without_end(ids, vocabulary) for ids in targets]
        return TokenizedPairs(inputs, targets)

    def unframed(self, ids: np.ndarray, vocabulary: Vocabulary) -> np.ndarray:
        """An input's ids without a final end of sequence, so that `framed` does not double it."""
        return token_ids.without_end(ids, vocabulary)

    def framed(self, ids: list[int], vocabulary: Vocabulary) -> list[int]:
        """An input's ids with an end of sequence after them, as training and decoding read them."""
        return [*ids, vocabulary.eos_id]

    # From a pair's ids to its arrays.

    def _frame_sizes(self, inputs: Sizes, vocabulary: Vocabulary) -> Sizes | int:
        """How many special tokens are added to each input: here one, its end of sequence.

        `inputs` are the inputs' token counts, on which an override may depend.
        """
        return 1

    def kept_sizes(self, inputs: Sizes, targets: Sizes, row: RowFormat) -> tuple[Sizes, Sizes]:
        """The token counts of inputs and targets once each pair is cut to fit one row.

        `inputs` and `targets` are the counts before that. Each side may keep half of the row, and
        more if the other is shorter.
        """
        room = row.length + 1 - self._frame_sizes(inputs, row.vocabulary)
        inputs = np.minimum(inputs, np.maximum(room - targets, room // 2))
        return inputs, np.minimum(targets, room - inputs)

    def space(self, inputs: Sizes, targets: Sizes, vocabulary: Vocabulary) -> dict[str, Sizes]:
        """How many positions of a row each pair takes, by the name of the array, for packing.

        `inputs` and `targets` are token counts, one for each input-target pair. Special tokens are
        added, and the shift between inputs and targets saves one position.
        """
        return {"targets": inputs + self._frame_sizes(inputs, vocabulary) + targets - 1}

    def encode(self, inputs: np.ndarray, targets: np.ndarray, row: RowFormat) -> Example:
        """The arrays of one pair, cut to fit a row. `targets` ends with its end of sequence."""
        sizes = np.asarray(len(inputs)), np.asarray(len(targets))
        input_count, target_count = self.kept_sizes(*sizes, row)
        first = len(inputs) - input_count if row.truncate == "start" else 0
        kept = slice(first, first + input_count)
        prompt = np.array(self.framed(inputs[kept].tolist(), row.vocabulary))
        return self._arrange(prompt, targets[:target_count], kept, row.vocabulary)

    def _arrange(
        self, prompt: np.ndarray, targets: np.ndarray, kept: slice, vocabulary: Vocabulary
    ) -> Example:
        """An example's `inputs` and next-token `targets`, for a prompt followed by its target.

        `prompt` has its special tokens already, and its own tokens are not scored. `kept`, the
        slice of the input that survived truncation, is for overrides.
        """
        unscored = np.full(len(prompt) - 1, UNSCORED)
        return {"inputs": np.append(prompt, targets[:-1]), "targets": np.append(unscored, targets)}

    # From a prompt to ids, and from a model's output to text.

    def encode_prompt(self, text: str, vocabulary: Vocabulary) -> list[int]:
        """A prompt's ids, without the special tokens that `framed` adds."""
        (ids,) = vocabulary.encode_all([text])
        return self.unframed(ids, vocabulary).tolist()

    def decode(self, prompt: Prompt, output: list[int], vocabulary: Vocabulary) -> str:
        """The text of the ids that a model has given for a prompt.

        Sentinels, T5's `<extra_id_N>` tokens, are left out unless the prompt has some.
        """
        # Sentinels mean something only as answers to those of the input.
        sentinels = set(vocabulary.sentinels)
        hidden = sentinels if sentinels.isdisjoint(prompt.ids) else set()
        return vocabulary.decode([token for token in output if token not in hidden])

    def labelled_places(self, prompt: Prompt, vocabulary: Vocabulary) -> list[tuple[str, int]]:
        """For a classifier: each part of a prompt that gets a class, and at which token.

        Else none.
        """
        return []

    # For `mtf inspect --data`.

    def shown_tokens(self, example: Example) -> tuple[list[int], list[bool]]:
        """For a preview of the data: an example's tokens, and whether each counts in the loss.

        Of an encoder-decoder, these are the decoder's tokens.
        """
        targets = example["targets"].tolist()
        counted = [target != UNSCORED for target in targets]
        if not counted[-1]:  # A conversation's last token is among its inputs.
            return example["inputs"].tolist(), [False, *counted[:-1]]
        return [*example["inputs"].tolist(), targets[-1]], [False, *counted]

    def shown_labels(self, example: Example, vocabulary: Vocabulary) -> str | None:
        """For a preview of the data: an example's class labels as text, in formats that have any.

        Here it is None, since the targets are tokens, which the preview shows already.
        """
        return None
