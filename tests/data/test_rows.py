import itertools
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtf_lib.data import tokenizing
from mtf_lib.data.examples.continuation import ContinuationExamples
from mtf_lib.data.order import shuffled
from mtf_lib.data.readers.sources import Source
from mtf_lib.data.rows import DocumentRows
from mtf_lib.data.settings import Data
from mtf_lib.data.tokenizing import cached_corpus
from mtf_lib.data.vocabulary.kinds import ByteVocabulary


def corpus_of(texts):
    source = Source("test", repr(texts), lambda: [[text] for text in texts])
    return cached_corpus(source, ByteVocabulary(), ContinuationExamples())


def pieces_in(batches):
    for batch in batches:
        for row, segments in enumerate(batch["segment"]):
            for number in range(1, segments.max() + 1):
                part = {name: x[row, segments == number].tolist() for name, x in batch.items()}
                assert part["inputs"] == [0, *part["targets"][:-1]]
                assert part["position"] == list(range(len(part["targets"])))
                yield tuple(part["targets"])


@settings(max_examples=40)
@given(
    st.lists(st.text("abc", min_size=1, max_size=30), min_size=1, max_size=40), st.integers(1, 20)
)
def test_an_epoch_holds_every_token_once_and_cuts_only_long_documents(texts, length):
    expected = Counter()
    for text in texts:
        ids = [ord(letter) + 2 for letter in text] + [1]
        expected.update(tuple(ids[n : n + length]) for n in range(0, len(ids), length))
    rows = DocumentRows(corpus_of(texts), length)
    assert Counter(pieces_in(rows.once(3, range(3)))) == expected
    second_epoch = itertools.islice(rows.shuffled(1, [0], seed=4, position=len(rows)), len(rows))
    assert Counter(pieces_in(second_epoch)) == expected


def test_rows_are_nearly_full():
    corpus = corpus_of(["x" * size for size in np.random.default_rng(0).integers(1, 200, 2000)])
    assert corpus.size / (128 * len(DocumentRows(corpus, 128))) > 0.99


@given(st.integers(1, 300), st.integers(0, 2**31 - 1), st.integers(0, 10**9))
def test_each_epoch_is_a_permutation(size, seed, epoch):
    assert sorted(shuffled(epoch * size + n, size, seed) for n in range(size)) == list(range(size))


def test_the_order_changes_with_the_seed_and_the_epoch():
    def order(seed, epoch):
        return [shuffled(1000 * epoch + n, 1000, seed) for n in range(1000)]

    correlations = np.corrcoef([range(1000), order(0, 0), order(1, 0), order(0, 1)]) - np.eye(4)
    assert np.abs(correlations).max() < 0.12


def test_the_stream_can_be_entered_anywhere_with_any_batch_size(text_file):
    rows, _ = Data(str(text_file), sequence_length=16).training_rows(
        ByteVocabulary(), ContinuationExamples()
    )
    stream = next(rows.shuffled(12, range(12), 0, 10**12))["targets"]
    entered = next(rows.shuffled(4, [2, 3], 0, 10**12 + 5))["targets"]
    np.testing.assert_array_equal(entered[2:], stream[7:9])
    assert not entered[:2].any()


def test_a_holdout_is_the_end_of_the_text(text_file):
    parts = Data(str(text_file), holdout=0.1).training_rows(
        ByteVocabulary(), ContinuationExamples()
    )
    kept, held = (ByteVocabulary().decode(sum(pieces_in(x.once(1, [0])), ())) for x in parts)
    assert kept + held == text_file.read_text()
    assert len(held) == pytest.approx(len(kept) / 9, abs=2)


def test_memory_does_not_grow_with_the_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizing, "SHARD_CHARACTERS", 2**17)
    path = tmp_path / "large.txt"
    path.write_text("0123456789abcde\n" * 2**20)
    tracemalloc.start()
    rows, _ = Data(str(path), sequence_length=1008).training_rows(
        ByteVocabulary(), ContinuationExamples()
    )
    batch = next(rows.shuffled(200, range(200), 0, 0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 3
    assert {ByteVocabulary().decode(row) for row in batch["targets"]} == {"0123456789abcde\n" * 63}
