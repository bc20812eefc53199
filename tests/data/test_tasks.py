import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtf_lib.data.examples.prefix import PrefixExamples
from mtf_lib.data.examples.seq2seq import Seq2SeqExamples
from mtf_lib.data.settings import Data
from mtf_lib.data.span_corruption import SpanCorruption
from mtf_lib.data.tasks import Task
from mtf_lib.data.vocabulary.kinds import ByteVocabulary, add_sentinels
from mtf_lib.system.errors import UserError
from tests.meshes import Letters, pair_rows

SEPARATE, BYTES = Seq2SeqExamples(), add_sentinels(ByteVocabulary(), 10)


def pairs_in(batches, vocabulary=BYTES):
    for batch in batches:
        for row in range(len(batch["segment"])):
            for number in range(1, batch["segment"][row].max() + 1):
                source = batch["source"][row, batch["source_segment"][row] == number]
                targets = batch["targets"][row, batch["segment"][row] == number]
                yield vocabulary.decode(source.tolist()), vocabulary.decode(targets.tolist())


@settings(max_examples=30)
@given(
    st.lists(st.tuples(*[st.text("abc", max_size=12)] * 2), min_size=1, max_size=30),
    st.integers(1, 14),
    st.integers(1, 14),
    st.sampled_from(["start", "end"]),
)
def test_every_pair_comes_once_and_each_cut_is_counted(pairs, length, target_length, truncate):
    rows = pair_rows(pairs, SEPARATE, length, target_length=target_length, truncate=truncate)
    expected = [
        (f"{a[: length - 1]}." if truncate == "end" else f"{a}."[-length:], f"{b}."[:target_length])
        for a, b in pairs
    ]
    assert list(pairs_in(rows.once(3, range(3)), Letters())) == expected
    assert rows.cut_pairs == sum(len(a) >= length or len(b) >= target_length for a, b in pairs)


def test_an_input_and_a_target_share_one_row():
    def row(*pair):
        rows = pair_rows([pair], PrefixExamples(), 8, truncate="start")
        return Letters().decode(next(rows.once(1, [0]))["inputs"][0])

    assert row("abcdefabcdef", "a") == "abcdef.a"
    assert row("a", "abcdefabcdef") == "a.abcdef"
    assert row("abcdefabcdef", "abcdefabcdef") == "cdef.abc"


def test_a_pair_that_is_too_long_can_be_refused(tmp_path):
    (tmp_path / "a.tsv").write_text("a\tb\n\nlonger than a row\tc\nd\tand so is this one\n")
    data = Data(str(tmp_path / "a.tsv"), sequence_length=8, truncate="error")
    with pytest.raises(UserError, match=r"a\.tsv, line 3: this pair is too long, and so are 1"):
        data.training_rows(BYTES, SEPARATE)


@given(st.integers(1, 200), st.floats(0.05, 0.9), st.floats(1, 8), st.integers(0, 99))
def test_spans_put_back_give_the_text(size, density, span_length, seed):
    corruption, ids = SpanCorruption(density, span_length), np.arange(size)
    inputs, targets = corruption(ids, range(-1, -201, -1), np.random.RandomState(seed))
    spans = {x[0]: x[1:] for x in np.split(targets, np.flatnonzero(targets < 0))[1:]}
    assert [y for x in inputs for y in spans.get(x, [x])] == list(ids)
    assert list(inputs[inputs < 0]) == list(spans) == list(range(-1, -len(spans) - 1, -1))
    assert min(map(len, spans.values())) > 0
    assert (targets >= 0).sum() == max(round(size * density), 1)


def test_corrupted_rows_are_full_and_new_in_each_epoch(text_file):
    data = Data(str(text_file), corruption=SpanCorruption(), sequence_length=64)
    rows, _ = data.training_rows(BYTES, SEPARATE)
    first, second = (
        next(rows.shuffled(len(rows), range(len(rows)), 0, epoch * len(rows))) for epoch in (0, 1)
    )
    assert (first["source_segment"].sum(1) == 64).sum() >= len(rows) - 1
    repeated = set(pairs_in([first])) & set(pairs_in([second]))
    assert all("<extra_id_1>" not in given for given, _ in repeated)  # The last row is short.
    assert all(target.startswith("<extra_id_0>") for _, target in pairs_in([first]))
    with pytest.raises(UserError, match=r"Data\.extra_ids"):
        data.training_rows(ByteVocabulary(), SEPARATE)


def test_a_mixture_keeps_its_weights_and_can_be_entered_anywhere(tmp_path):
    tasks = []
    for name, size, weight in ("a", 7, 0.5), ("b", 50, 0.2), ("c", 3, 0.3):
        (tmp_path / f"{name}.tsv").write_text("".join(f"{name}\t{n:02}\n" for n in range(size)))
        tasks.append(Task(str(tmp_path / f"{name}.tsv"), name=name, weight=weight))
    rows, _ = Data(tasks=tasks, sequence_length=3).training_rows(BYTES, SEPARATE)

    def stream(batch_size, position, count):
        batches = rows.shuffled(batch_size, range(batch_size), 5, position)
        return list(itertools.islice(pairs_in(batches), count))

    whole = stream(4, 0, 250)
    assert Counter(name for name, _ in whole[:10]) == {"a": 5, "b": 2, "c": 3}
    assert sorted(int(n) for name, n in whole if name == "b") == list(range(50))
    assert stream(7, 123, 127) == whole[123:]


def test_a_preprocessor_may_add_and_drop_records_and_its_errors_name_the_line(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"n": 1}\n{"n": 0}\n{"n": 2}\n')

    def rows(preprocessor):
        data = Data(evaluation=str(tmp_path / "a.jsonl"), preprocessor=preprocessor)
        return list(pairs_in(data.evaluation_rows(BYTES, SEPARATE).once(1, [0])))

    repeated = rows(lambda record: [{"inputs": str(record["n"]), "targets": "x"}] * record["n"])
    assert repeated == [("1", "x"), ("2", "x"), ("2", "x")]
    with pytest.raises(UserError, match="line 2: the preprocessor failed with ZeroDivisionError"):
        rows(lambda record: {"inputs": "", "targets": 4 // record["n"]})


def test_a_task_reads_its_data_as_data_says_unless_it_says_otherwise(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"q": "one", "a": "two"}')
    tasks = [Task(str(path), name="usual"), Task(str(path), name="own", fields=["a", "q"])]
    rows, _ = Data(tasks=tasks, fields=["q", "a"]).training_rows(BYTES, SEPARATE)
    assert list(pairs_in(rows.once(1, [0]))) == [("one", "two"), ("two", "one")]

    data = Data(tasks=tasks[:1], preprocessor=lambda x: {"inputs": x["q"], "targets": "three"})
    rows, _ = data.training_rows(BYTES, SEPARATE)
    assert list(pairs_in(rows.once(1, [0]))) == [("one", "three")]
