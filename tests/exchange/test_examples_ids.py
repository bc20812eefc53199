"""The ids of whole examples are those that `transformers` gives for their whole text."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtf_lib.data.examples.continuation import ContinuationExamples
from mtf_lib.data.examples.seq2seq import Seq2SeqExamples
from mtf_lib.data.features import UNSCORED
from mtf_lib.data.records import Pair
from mtf_lib.data.row_format import RowFormat
from mtf_lib.data.shard_text import ShardText, Tokenization
from tests.commands import TINY, mtf
from tests.exchange.runs import succeed
from tests.exchange.test_tokenizer_import import SPACES, TEXTS, WORDS
from tests.exchange.tokenizer_folders import (
    CASES,
    MODEL_TYPES,
    model_folder,
    our_vocabulary,
    their_tokenizer,
)

pytestmark = pytest.mark.usefixtures("transformers")

CONTINUED = ContinuationExamples()
OF_LANGUAGE_MODELS = [case for case in CASES if MODEL_TYPES[case[0]] != "t5"]


def documents(vocabulary, example_format, parts):
    encoded = Tokenization(vocabulary, example_format).encode(ShardText(list(parts)), 1)
    return np.split(encoded.tokens.astype(int), encoded.ends[:-1])


def laid_out(vocabulary, example_format, prompt, completion):
    inputs, targets = documents(vocabulary, example_format, [Pair(prompt, completion)])
    example = example_format.encode(inputs[:-1], targets, RowFormat(vocabulary, 1000))
    return {name: ids.tolist() for name, ids in example.items()}


def opened(tokenizer, text):
    """Their ids with no end token added, and with the start token that they add only once."""
    plain = tokenizer(text, add_special_tokens=False).input_ids
    start = [x for x in tokenizer("a").input_ids[:1] if x == tokenizer.bos_token_id]
    return plain if plain[:1] == start else start + plain


def closed(ids, end):
    return ids if ids[-1:] == [end] else [*ids, end]


@pytest.mark.parametrize(("kind", "saving"), CASES)
def test_a_pair_has_the_ids_of_its_joined_text(tmp_path, kind, saving):
    folder = model_folder(tmp_path, kind, saving)
    ours, theirs = our_vocabulary(folder), their_tokenizer(folder)

    def check_separate(prompt, completion):
        example = laid_out(ours, Seq2SeqExamples(), prompt, completion)
        for name, text in ("source", prompt), ("targets", completion):
            ids = theirs(text, add_special_tokens=False).input_ids
            assert example[name] == closed(ids, theirs.eos_token_id)

    def check_continued(prompt, completion):
        example = laid_out(ours, CONTINUED, prompt, completion)
        whole = opened(theirs, prompt + completion)
        both = zip(opened(theirs, prompt), whole, strict=False)
        given_ids = [x for x, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], both)]
        targets = closed(whole[len(given_ids) :], theirs.eos_token_id)
        assert [x for x in example["targets"] if x != UNSCORED] == targets
        assert example["inputs"] == (given_ids or [ours.start_id]) + targets[:-1]

    check = check_separate if MODEL_TYPES[kind] == "t5" else check_continued
    settings(max_examples=30)(given(TEXTS, TEXTS)(check))()


@pytest.mark.parametrize(("kind", "saving"), OF_LANGUAGE_MODELS[::3])
def test_a_document_has_the_same_ids_however_it_is_cut_into_blocks(tmp_path, kind, saving):
    folder = model_folder(tmp_path, kind, saving)
    ours, theirs = our_vocabulary(folder), their_tokenizer(folder)
    lines = st.lists(st.sampled_from(WORDS + SPACES), max_size=4).map(
        lambda x: "The color" + "".join(x)
    )

    @settings(max_examples=30)
    @given(st.lists(lines, min_size=1, max_size=4))
    def check(blocks):
        (ids,) = documents(ours, CONTINUED, Tokenization(ours, CONTINUED).blocks(blocks))
        expected = theirs("".join(blocks), add_special_tokens=False).input_ids
        assert ids.tolist() == [*expected, ours.eos_id]

    check()


def lines_of(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def imported(tmp_path, kind):
    folder = model_folder(tmp_path / "in", kind, "tokenizer_json")
    succeed("import", f"--from={folder}", f"--model_dir={tmp_path}/run")
    return f"--model_dir={tmp_path}/run"


def test_a_texts_own_start_and_end_are_not_doubled(tmp_path):
    run, texts = imported(tmp_path, "metaspace"), ["The capital", "<s> The capital"]
    path = lines_of(tmp_path / "a.jsonl", {"text": texts[0]}, {"text": f"{texts[1]}</s>"})
    plain, marked = mtf("inspect", run, f"--data={path}", "--json").records
    assert plain == marked and plain["text"] == "<s>⟦The capital</s>⟧"

    prompts = [f"--prompt={text}" for text in texts]
    plain, marked = mtf(
        "sample", run, *prompts, "--temperature=0", "--max_new_tokens=4", "--json"
    ).records
    assert plain["output"] == marked["output"]


def test_scoring_reports_unknown_tokens_and_lost_line_breaks(tmp_path):
    pairs = {"input": "color", "target": "日"}, {"input": "The\ncolor", "target": "The\ncapital"}
    result = mtf(
        "score", imported(tmp_path, "unigram"), f"--input={lines_of(tmp_path / 'a.jsonl', *pairs)}"
    )
    assert len(result.records) == 2
    assert "unknown to the vocabulary" in result.err and "2 line break(s)" in result.err


def test_a_trained_vocabulary_reports_the_one_character_that_it_loses(tmp_path):
    words = map("".join, itertools.product("abcdefgh", repeat=3))
    path = lines_of(tmp_path / "a.jsonl", {"text": "a\u2581b\tc\n"}, {"text": " ".join(words)})
    result = mtf("prepare", f"--data={path}", f"--output={tmp_path}/out", "--vocab=512")
    assert "no token for 1 U+2581 character(s) of" in result.err


def test_prepared_pairs_serve_a_language_model_as_their_files_do(tmp_path, pairs_file):
    succeed("prepare", f"--data={pairs_file}", f"--output={tmp_path}", "--vocab=40")
    vocab = f"--vocab={tmp_path}/vocab.model"
    for model in [], ["--gin_file=models/t5.gin"]:
        shown = (
            mtf("inspect", *TINY, *model, vocab, f"--data={x}", "--json", "--examples=30").records
            for x in (tmp_path, pairs_file)
        )
        assert next(shown) == next(shown)
