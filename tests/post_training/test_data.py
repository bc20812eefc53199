"""Conversations and preferences in each format, and what is said of those that cannot be used."""

import csv
import json

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mtf_lib.data.examples.continuation import ContinuationExamples
from mtf_lib.data.examples.preferences import PreferenceExamples
from mtf_lib.data.examples.prompts import PromptExamples
from mtf_lib.data.features import UNSCORED
from mtf_lib.data.settings import Data
from mtf_lib.data.vocabulary.kinds import ByteVocabulary
from mtf_lib.data.vocabulary.saved import saved_vocabulary
from mtf_lib.system.errors import UserError
from tests.commands import mtf
from tests.post_training.inputs import CONVERSATIONS, PREFERENCES, PROMPTS, write_lines
from tests.post_training.templates import says


@pytest.fixture(scope="module")
def vocabulary(chat_run):
    return saved_vocabulary(str(chat_run))


@pytest.fixture
def read(vocabulary):
    """Gives the examples of some data, each as lists by name."""

    def examples(given, kind=ContinuationExamples(), **settings):
        data = Data(**{"sequence_length": 96} | settings)
        rows = data.given_rows(given if isinstance(given, dict) else str(given), vocabulary, kind)
        return [{name: x.tolist() for name, x in each.items()} for each in rows.in_order()]

    return examples


def learned(vocabulary, targets):
    names = vocabulary.special_names
    return "".join(names.get(x) or vocabulary.decode([x]) for x in targets if x != UNSCORED)


def saved_as(form, records, folder):
    path = folder / f"data.{form.partition('-')[0]}"
    written = repr if form.endswith("pandas") else json.dumps
    table = [list(records[0]), *([written(x) for x in record.values()] for record in records)]
    if form == "json":
        path.write_text(json.dumps(records, indent=1), encoding="utf-8-sig", newline="\r\n")
    elif form == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif form == "xlsx":
        book = openpyxl.Workbook()
        for row in table:
            book.active.append(row)
        book.save(path)
    elif form == "memory":
        return {name: [record[name] for record in records] for name in records[0]}
    else:
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter="\t" if form == "tsv" else ",").writerows(table)
    return path


@pytest.mark.parametrize("form", ["json", "parquet", "csv", "csv-pandas", "tsv", "xlsx", "memory"])
def test_every_format_gives_the_same_examples(read, tmp_path, form):
    for records, kind in (
        (CONVERSATIONS, ContinuationExamples()),
        (PREFERENCES, PreferenceExamples()),
    ):
        expected = read(write_lines(tmp_path / "clean.jsonl", records), kind)
        assert len(expected) == len(records)
        assert read(saved_as(form, records, tmp_path), kind) == expected


def test_each_way_to_write_a_conversation_is_alike(read, vocabulary, tmp_path):
    question, reply = says("Hi", "Hello")
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    ways = [
        {"messages": [question, reply]},
        {"Messages": [question, reply | {"role": "Assistant", "content": parts}]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
        {"prompt": [question], "completion": [reply]},
        {"prompt": [question], "completion": "Hello"},
    ]
    found = [read(write_lines(tmp_path / f"{n}.jsonl", [x])) for n, x in enumerate(ways)]
    assert found == [found[0]] * len(ways)
    assert learned(vocabulary, found[0][0]["targets"]) == "Hello<|im_end|>"


def test_each_way_to_write_a_preference_is_alike(read, vocabulary, tmp_path):
    question, good = says("Hi", "Hello")
    bad = good | {"content": "No"}
    ways = [
        {"prompt": [question], "chosen": [good], "rejected": [bad]},
        {"prompt": "Hi", "chosen": [good], "rejected": [bad]},
        {"chosen": [question, good], "rejected": [question, bad]},
        {"prompt": "Hi", "chosen": [question, good], "rejected": [question, bad]},
    ]
    found = read(write_lines(tmp_path / "chat.jsonl", ways), PreferenceExamples())
    assert found == [found[0]] * len(ways)
    assert learned(vocabulary, found[0]["rejected_targets"]) == "No<|im_end|>\n"

    ways = [{"prompt": "It is", "chosen": " Paris", "rejected": " Rome"}]
    ways.append({"chosen": "It is Paris", "rejected": "It is Rome"})
    explicit, implicit = read(write_lines(tmp_path / "plain.jsonl", ways), PreferenceExamples())
    assert explicit == implicit
    assert learned(vocabulary, explicit["targets"]) == " Paris<|im_end|>"


def test_conversations_are_packed(vocabulary, tmp_path):
    path = write_lines(tmp_path / "a.jsonl", CONVERSATIONS)
    rows = Data(sequence_length=256).given_rows(str(path), vocabulary, ContinuationExamples())
    (batch,) = rows.once(len(rows), range(len(rows)))
    assert batch["segment"].max(axis=1).sum() == len(CONVERSATIONS) > 2 * len(rows)
    assert not np.any(batch["position"][np.diff(batch["segment"], prepend=0) > 0])


def test_whatever_is_cut_or_left_out_is_counted(tuning, tmp_path):
    records = [says("Hi", "Hello"), says("Hi", "Hello " * 99), says("Hi " * 99, "No"), says("Hi")]
    path = write_lines(tmp_path / "a.jsonl", [{"messages": x} for x in records])
    arguments = tuning("sft", tmp_path / "run", f"--data={path}", "--steps=0")
    said = mtf(*arguments).err
    assert f"1 conversation(s) of {path} are too long for sequence_length, and are cut" in said
    assert f"1 conversation(s) of {path} are left out, as no reply fits" in said
    assert f"no reply to learn, and are left out. First: {path}, line 4" in said


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [{"role": "user"}]}, "line 2: 'messages', message 1 must have a 'role' and"),
        ({"messages": []}, "line 2: 'messages' must be a list of one or more messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "must have text as"),
        ({"messages": says("a", "b"), "tools": 3}, "line 2: 'tools' must be a list"),
        ({"messages": "Hi"}, "both conversations and plain texts"),
    ],
)
def test_a_bad_conversation_names_its_line(read, tmp_path, record, message):
    with pytest.raises(UserError, match=message):
        read(write_lines(tmp_path / "a.jsonl", [CONVERSATIONS[0], record]))


def test_data_of_the_wrong_kind_says_what_is_wanted(read, tmp_path):
    preferences = write_lines(tmp_path / "a.jsonl", PREFERENCES)
    with pytest.raises(UserError, match="give --objective dpo or --objective reward"):
        read(preferences)
    with pytest.raises(UserError, match=r"line 1: a preference has the fields \['chosen', 'rej"):
        read(write_lines(tmp_path / "b.jsonl", CONVERSATIONS), PreferenceExamples())
    (tmp_path / "header.csv").write_text("id,messages\n")
    with pytest.raises(UserError, match="is empty"):
        read(tmp_path / "header.csv")
    with pytest.raises(UserError, match="has no prompt that fits"):
        read(write_lines(tmp_path / "c.jsonl", PROMPTS), PromptExamples(2, 90))


def test_inspect_shows_what_counts(chat_run, tmp_path):
    path = write_lines(tmp_path / "a.jsonl", CONVERSATIONS)
    result = mtf("inspect", f"--model_dir={chat_run}", f"--data={path}", "--examples=1")
    assert result.status == 0, result.err
    assert "assistant\\n⟦It is Paris.<|im_end|>⟧" in result.out


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json.dumps({"input": "a", "target": json.dumps(says("b", "c"))})),
        ("a.tsv", 'input\ttarget\nNYC to LA\t[{"from": "NYC", "to": "LA"}]'),
        ("a.csv", "conversation,reply\nHi,Hello"),
    ],
)
def test_text_that_only_looks_like_a_conversation_stays_text(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    bytes_only = ByteVocabulary()  # It has no chat template.
    rows = Data(sequence_length=128).given_rows(
        str(tmp_path / name), bytes_only, ContinuationExamples()
    )
    assert all(UNSCORED in example["targets"] for example in rows.in_order())


def test_a_prompt_is_never_passed_over(read, vocabulary, tmp_path):
    question, good = says("Hi", "Hello")
    system = says(system="In French.")
    sides = {"chosen": [question, good], "rejected": [question, good | {"content": "No"}]}
    ways = [
        {"input": "other", "prompt": system, **sides},
        {k: system + x for k, x in sides.items()},
    ]
    split, whole = read(write_lines(tmp_path / "a.jsonl", ways), PreferenceExamples())
    assert split == whole

    data = {"instruction": ["Add"], "input": ["1 2"], "prompt": [[question]]}
    rows = Data(sequence_length=96).given_rows(data, vocabulary, PromptExamples())
    assert next(iter(rows.in_order()))["prompts"].value == [question]


def test_what_the_template_leaves_out_is_counted(chat_run, tmp_path):
    question, reply = says("Hi", "")
    messages = [
        question,
        reply | {"tool_calls": [{"name": "f"}]},
        {"role": "bot", "content": "a"},
        reply,
    ]
    path = write_lines(tmp_path / "a.jsonl", [{"messages": messages, "tools": [{"name": "f"}]}])
    said = mtf("inspect", f"--model_dir={chat_run}", f"--data={path}").err
    for doubt in "tools,", "tool_calls,", "an unusual role,", "an empty reply":
        assert f"1 conversation(s) have {doubt}" in said


def test_where_a_record_came_from_is_not_its_prompt(read, vocabulary):
    sides = {"chosen": ["2 + 2 = 4"], "rejected": ["2 + 2 = 5"]}
    plain, credited = (read(x, PreferenceExamples()) for x in (sides, sides | {"source": ["hh"]}))
    assert plain == credited
    data = {"messages": [says("Hi")], "source": ["gsm8k"]}
    rows = Data(sequence_length=96).given_rows(data, vocabulary, PromptExamples())
    assert next(iter(rows.in_order()))["prompts"].value == says("Hi")


def test_joined_fields_are_read_from_parquet_as_from_json(read, tmp_path):
    records = [{"instruction": "Add", "input": "1 2", "output": "3"}]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    fields = ["instruction+input", "output"]
    expected = read(write_lines(tmp_path / "a.jsonl", records), fields=fields)
    assert read(tmp_path / "a.parquet", fields=fields) == expected


def test_a_target_may_be_a_number_but_not_a_missing_one(read):
    def pair(target):
        return read({"inputs": ["a"], "targets": [target]})

    assert pair(2.5) == pair("2.5")
    with pytest.raises(UserError, match="Example 1"):
        pair(np.nan)
