"""An imported model's ids are those that `transformers` gives, there and in its export."""

import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, processors

from mtf_lib.config.configuration import Configuration
from mtf_lib.data.examples.continuation import ContinuationExamples
from mtf_lib.data.examples.seq2seq import Seq2SeqExamples
from mtf_lib.data.vocabulary.saved import save_vocabulary, saved_vocabulary
from mtf_lib.exchange.hugging_face import auto_tokenizer
from mtf_lib.exchange.hugging_face.tokenizer_writing import tokenizer_files
from mtf_lib.system.errors import UserError
from tests.exchange.runs import succeed
from tests.exchange.tokenizer_folders import (
    ADDED,
    CASES,
    MODEL_TYPES,
    VOCAB_SIZE,
    model_folder,
    our_vocabulary,
    sentencepiece_model,
    their_tokenizer,
    update_json,
    write_model,
)

pytestmark = pytest.mark.usefixtures("transformers")

WORDS = ["The", "capital", "color", "It's", "12", ".", "é", "日本", "{"]
SPACES = [" ", "  ", "\n", "\r\n", "\t"]
MARKS = [*ADDED, "<s>", "</s>", "<pad>", "<unk>", "[UNK]", "<|endoftext|>", "<extra_id_0>", "<"]
TEXTS = st.lists(st.sampled_from(WORDS + SPACES + MARKS), max_size=8).map("".join)


@pytest.mark.parametrize(("kind", "saving"), CASES)
def test_ids_are_those_of_transformers_and_go_out_again(tmp_path, kind, saving):
    folder = model_folder(tmp_path / "in", kind, saving)
    save_vocabulary(our_vocabulary(folder), str(tmp_path))
    ours, theirs = saved_vocabulary(str(tmp_path)), their_tokenizer(folder)
    example_format = Seq2SeqExamples() if MODEL_TYPES[kind] == "t5" else ContinuationExamples()
    export = write_model(tmp_path / "out", MODEL_TYPES[kind])
    for name, content in tokenizer_files(ours, example_format).items():
        (export / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    exported, imported_again = their_tokenizer(export), our_vocabulary(export)
    assert exported.special_tokens_map == theirs.special_tokens_map
    assert ours.eos_id == theirs.eos_token_id

    @settings(max_examples=40)
    @given(TEXTS)
    def check(text):
        ids = theirs(text, add_special_tokens=False).input_ids
        assert ours.encode(text) == imported_again.encode(text) == ids
        assert exported(text).input_ids == theirs(text).input_ids
        if ids and ids[-1] != ours.eos_id:
            closing = [ours.eos_id] if saving == "add_eos_token" else []
            for vocabulary in ours, imported_again:
                assert example_format.framed(ids, vocabulary) + closing == theirs(text).input_ids

    @settings(max_examples=20)
    @given(st.lists(st.sampled_from(sorted(set(range(ours.usable)) - set(ours.sentinels)))))
    def check_decoding(ids):
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)

    check()
    check_decoding()


@pytest.mark.parametrize("kind", ["byte_level", "metaspace", "unigram", "byt5"])
def test_an_added_token_is_one_id(tmp_path, kind):
    vocabulary = our_vocabulary(model_folder(tmp_path, kind, "added_tokens_json"))
    assert vocabulary.encode("".join(ADDED)) == [vocabulary.usable - 2, vocabulary.usable - 1]


@pytest.mark.parametrize("kind", ["metaspace", "unigram"])
def test_the_unknown_token_is_found_under_any_name(tmp_path, kind):
    vocabulary = our_vocabulary(model_folder(tmp_path, kind, "tokenizer_json"))
    assert vocabulary.encode("The 日")[-1] == vocabulary.unknown_id


def test_the_configs_end_token_wins_over_that_of_a_sentencepiece_model(tmp_path):
    update_json(
        model_folder(tmp_path, "metaspace", "sentencepiece") / "config.json", eos_token_id=7
    )
    assert our_vocabulary(tmp_path).end_ids == (7,)


def test_t5s_texts_end_as_its_tokenizer_ends_them_and_its_samples_also_as_its_config_says(tmp_path):
    update_json(model_folder(tmp_path, "unigram", "sentencepiece") / "config.json", eos_token_id=7)
    assert our_vocabulary(tmp_path).end_ids == (their_tokenizer(tmp_path)("a").input_ids[-1], 7)


def test_the_start_token_is_the_one_that_the_tokenizer_adds(tmp_path):
    update_json(model_folder(tmp_path, "metaspace", "padded") / "config.json", bos_token_id=9)
    vocabulary = our_vocabulary(tmp_path)
    assert (vocabulary.adds_start, vocabulary.start_id) == (True, 1)


def test_a_default_id_outside_the_vocabulary_gives_way_to_the_tokenizers(tmp_path):
    model_folder(tmp_path, "byte_level", "tokenizer_json")
    update_json(tmp_path / "config.json", bos_token_id=50256, eos_token_id=50256)
    assert our_vocabulary(tmp_path).end_ids == (0,)


def test_a_token_with_no_embedding_is_refused_only_in_a_text(tmp_path):
    folder = model_folder(tmp_path, "byte_level", "added_tokens_json")
    update_json(folder / "config.json", vocab_size=len(their_tokenizer(folder)) - 1)
    vocabulary = our_vocabulary(folder)
    assert vocabulary.encode("<user>") == [vocabulary.size - 1]
    with pytest.raises(UserError, match="the token <bot>"):
        vocabulary.encode("Hi<bot>")


def test_a_vocab_that_names_the_models_own_tokens_gives_its_tokenizer(tmp_path):
    byt5 = our_vocabulary(model_folder(tmp_path / "byt5", "byt5", "saved"), "bytes")
    assert byt5.encode("a<extra_id_0>") == [ord("a") + 3, 259]
    llama = model_folder(tmp_path / "llama", "metaspace", "added_tokens_json")
    assert len(our_vocabulary(llama, str(llama / "tokenizer.model")).encode("<user>")) == 1


def test_extra_ids_still_go_with_a_lone_sentencepiece_model(tmp_path):
    folder = model_folder(tmp_path, "unigram", "sentencepiece")
    assert len(our_vocabulary(folder).sentinels) == 100
    assert len(our_vocabulary(folder, extra_ids=3).sentinels) == 3


def test_a_vocab_that_contradicts_the_model_is_refused(tmp_path):
    pieces = tmp_path / "pieces.model"
    pieces.write_bytes(sentencepiece_model("unigram"))
    folder = model_folder(tmp_path / "own", "metaspace", "sentencepiece")
    for vocab in "bytes", str(pieces):
        with pytest.raises(UserError, match=r"--vocab .* has other tokens"):
            our_vocabulary(folder, vocab)
    with pytest.raises(UserError, match=r"eos_token_id is 2, where .* ends with 1"):
        our_vocabulary(write_model(tmp_path / "none", "llama"), str(pieces))
    with pytest.raises(UserError, match="no place for --extra_ids 100"):
        our_vocabulary(model_folder(tmp_path / "byt5", "byt5", "saved"), "bytes", 100)


def with_template(template):
    def change(folder):
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        names = [(name, tokenizer.token_to_id(name)) for name in set(template.split()) - {"$A"}]
        tokenizer.post_processor = processors.TemplateProcessing(template, None, names)
        tokenizer.save(str(folder / "tokenizer.json"))
        update_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")

    return change


def with_tokenizer_settings(**changes):
    return lambda folder: update_json(folder / "tokenizer_config.json", **changes)


def with_dropout(folder):
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    update_json(folder / "tokenizer.json", model=model | {"dropout": 0.1})


def with_perceivers_tokenizer(folder):
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PerceiverTokenizer"}')


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("metaspace", with_template("<s> <s> $A"), "puts <s> <s> before a text and nothing after"),
        ("unigram", with_template("$A"), "puts nothing before a text and nothing after"),
        ("unigram", with_template("<pad> $A </s>"), "puts <pad> before a text and </s> after"),
        ("metaspace", with_dropout, "'dropout'"),
        (
            "metaspace",
            with_tokenizer_settings(auto_map={"AutoTokenizer": ["a.B", None]}),
            "auto_map",
        ),
        ("unigram", with_perceivers_tokenizer, "is a PerceiverTokenizer"),
        (
            "metaspace",
            lambda x: (x / "tokenizer.json").write_text("{"),
            "Cannot read the tokenizer",
        ),
        ("metaspace", lambda x: update_json(x / "config.json", vocab_size=9), "has only 9"),
        ("metaspace", lambda x: update_json(x / "config.json", eos_token_id="2"), "'eos_token_id'"),
    ],
)
def test_a_tokenizer_that_cannot_be_matched_is_refused_by_name(tmp_path, kind, change, message):
    change(model_folder(tmp_path, kind, "tokenizer_json"))
    with pytest.raises(UserError, match=message):
        our_vocabulary(tmp_path)


def test_a_difference_on_a_probe_is_refused(tmp_path, transformers):
    tokenizer = transformers.ByT5Tokenizer()
    tokenizer.add_tokens([transformers.AddedToken("<user>", single_word=True)])
    tokenizer.save_pretrained(write_model(tmp_path, "t5"))
    with pytest.raises(UserError, match="ByT5Tokenizer, cannot be matched: it reads '<user>"):
        our_vocabulary(tmp_path)


def test_settings_that_would_mislead_an_export_are_replaced(tmp_path):
    folder = model_folder(tmp_path / "in", "metaspace", "added_tokens_decoder")
    (folder / "tokenizer.json").rename(folder / "tokenizer.4.0.json")
    update_json(folder / "tokenizer_config.json", fast_tokenizer_files=["tokenizer.4.0.json"])
    ours, export = our_vocabulary(folder), write_model(tmp_path / "out", "llama")
    for name, content in tokenizer_files(ours, is_seq2seq=False).items():
        (export / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    text = "Hi <user> there<bot> </s>"
    assert their_tokenizer(export)(text).input_ids == their_tokenizer(folder)(text).input_ids


def test_a_process_of_its_own_loads_the_same_and_is_silent(tmp_path, capfd, monkeypatch):
    folder = model_folder(tmp_path, "metaspace", "added_tokens_json")
    expected = auto_tokenizer.load_tokenizer(folder)
    # Neither PyTorch nor a module in the model's folder may be imported.
    trap = "raise SystemExit('imported')"
    (tmp_path / "traps").mkdir()
    (tmp_path / "traps/torch.py").write_text(trap)
    (folder / "transformers.py").write_text(trap)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "traps"), prepend=os.pathsep)
    monkeypatch.chdir(folder)
    capfd.readouterr()
    assert auto_tokenizer._load_in_child(folder) == expected
    assert capfd.readouterr() == ("", "")


def test_an_export_carries_templates_and_special_ids_back(tmp_path):
    folder = model_folder(tmp_path / "in", "byte_level", "added_tokens_json")
    user = json.loads((folder / "added_tokens.json").read_text())["<user>"]
    update_json(folder / "config.json", pad_token_id=5)
    update_json(folder / "generation_config.json", eos_token_id=[user, 0], top_k=3, do_sample=True)
    (folder / "chat_template.jinja").write_text("<user>{{ messages[0].content }}<bot>")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tools.jinja").write_text("<bot>")
    succeed("import", f"--from={folder}", f"--model_dir={tmp_path}/run")
    succeed("export", f"--model_dir={tmp_path}/run", f"--output={tmp_path}/out")

    original, exported = their_tokenizer(folder), their_tokenizer(tmp_path / "out")
    assert exported.chat_template == original.chat_template
    assert exported.get_vocab() == original.get_vocab()
    for name in "config.json", "generation_config.json":
        before, after = (json.loads((x / name).read_text()) for x in (folder, tmp_path / "out"))
        assert before.items() <= after.items()
    first = Configuration(base=str(tmp_path / "run")).vocabulary()
    again = our_vocabulary(tmp_path / "out")
    assert (first.size, first.end_ids) == (VOCAB_SIZE, (0, user))
    assert again.record == first.record
