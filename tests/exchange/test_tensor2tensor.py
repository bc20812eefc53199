"""Tensor2Tensor's files, against what `run_tensor2tensor.py` has had it write."""

import json
import os
import random
import shutil
import subprocess
import sys
import unicodedata
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, strategies

from mtf_lib import Predictor, UserError
from mtf_lib.data.readers.sources import open_source
from mtf_lib.data.reading import IdMeanings, Reading
from mtf_lib.data.vocabulary.naming import named_vocabulary
from mtf_lib.data.vocabulary.subword_training import frequent_pieces
from mtf_lib.data.vocabulary.subwords import ESCAPE_CHARACTERS, escaped, runs_of
from tests.commands import TINY_T5, losses, mtf, slow, train, train_arguments

FILES = Path(__file__).with_name("tensor2tensor")
EXPECTED = json.loads((FILES / "expected.json").read_text())
VOCAB = f"--vocab={FILES}/vocab.subwords"
SUBWORDS = named_vocabulary(f"{FILES}/vocab.subwords")


def shard(name):
    return f"{FILES}/{name}-train-00000-of-00001"


def test_subwords_give_its_ids():
    assert [list(map(SUBWORDS.encode, pair)) for pair in EXPECTED["pairs"]] == EXPECTED["ids"]


@given(strategies.text() | strategies.text("\\_u;1 a\n"))
def test_subwords_lose_nothing(text):
    assert SUBWORDS.decode(SUBWORDS.encode(text)) == text


def test_a_word_is_letters_and_numbers_by_their_categories():
    characters = list(map(chr, range(sys.maxunicode + 1)))
    in_words = "".join(x for x in characters if unicodedata.category(x)[0] in "LN")
    others = "".join(x for x in characters if unicodedata.category(x)[0] not in "LN")
    assert runs_of(in_words + others) == [in_words, others]


def test_an_impossible_escape_is_shown_as_such():
    for code in "1114112", "55296", "9" * 5000:
        ids = [SUBWORDS.model.decode().split("\n").index(f"'{x}'") for x in f"\\{code};_"]
        assert SUBWORDS.decode(ids) == "\u3013"


def test_building_finds_its_pieces_in_its_order():
    counts = Counter(run for line in EXPECTED["text"] for run in runs_of(line))
    alphabet = ESCAPE_CHARACTERS.union(*counts, "<pad><EOS>")
    runs = {escaped(run, alphabet): count for run, count in counts.items()}
    theirs = (FILES / "vocab.subwords").read_text().splitlines()[2:]
    assert [f"'{x}'" for x in frequent_pieces(runs, alphabet, 5)] == theirs


@pytest.mark.slow
@pytest.mark.skipif("T2T_PYTHON" not in os.environ, reason="see docs/contributing.md")
def test_its_real_vocabularies_give_its_ids(tmp_path):
    from pydoc_data.topics import topics

    words = " ".join(topics.values()).split()
    odd = [
        *"\\_;\t\n\r",
        "\\u",
        "\\12;",
        "  ",
        "Grüße",
        "мир",
        "日本語",
        "مرحبا",
        "नमस्ते",
        "😀",
        "½",
    ]
    draw = random.Random(0)
    lines = [
        "".join(draw.choice(draw.choice([words, odd])) + draw.choice(["", " "]) for _ in range(20))
        for _ in range(10_000)
    ]
    (tmp_path / "lines.json").write_text(json.dumps(lines))
    paths = sorted(Path(os.environ["T2T_VOCABULARIES"]).glob("*.subwords"))
    assert len(paths) == 2
    for path in paths:
        script = FILES.with_name("run_tensor2tensor.py")
        command = [os.environ["T2T_PYTHON"], script, "encode", path, tmp_path / "lines.json"]
        theirs = json.loads(subprocess.check_output(command).splitlines()[-1])
        vocabulary = named_vocabulary(str(path))
        assert list(map(vocabulary.encode, lines)) == theirs
        assert list(map(vocabulary.decode, theirs)) == lines


@pytest.mark.parametrize("suffix", ["subwords", "tokens"])
def test_a_vocabulary_as_people_save_it_is_the_same(suffix, tmp_path):
    content = SUBWORDS.model if suffix == "subwords" else b"<pad>\n<EOS>\nUNK\ncat\n"
    (tmp_path / f"a.{suffix}").write_bytes(content)
    saved = tmp_path / f"b.{suffix.upper()}"
    saved.write_bytes(b"\xef\xbb\xbf" + content.replace(b"\n", b" \r\n") + b"\r\n")
    assert len({named_vocabulary(str(x)).fingerprint for x in tmp_path.iterdir()}) == 1
    saved.write_bytes(b"word\n" + content)
    with pytest.raises(UserError, match="must begin with the lines"):
        named_vocabulary(str(saved))
    saved.write_bytes(content + b"caf\xe9\n")
    with pytest.raises(UserError, match=r"line \d+: this is not UTF-8"):
        named_vocabulary(str(saved))


def test_a_word_that_is_not_listed_is_unknown_or_refused(tmp_path):
    path = tmp_path / "words.tokens"
    path.write_text("<pad>\n<EOS>\nthe\nUNK\ncat\n")
    words = named_vocabulary(str(path))
    assert words.encode(" the\tdog cat") == [2, 3, 4]
    assert words.decode([2, 4, 1]) == "the cat"
    path.write_text("<pad>\n<EOS>\nthe\n")
    with pytest.raises(UserError, match="lacks the word 'dog'"):
        named_vocabulary(str(path)).encode("the dog")
    (tmp_path / "a.tsv").write_text("the\tthe the\n" * 3)
    prepared = mtf(
        "prepare", f"--data={tmp_path}/a.tsv", f"--vocab={path}", f"--output={tmp_path}/p"
    )
    assert prepared.records[0]["tokens"] == 15


@pytest.mark.parametrize("kind", ["subwords", "tokens"])
def test_a_built_vocabulary_has_its_size_and_is_a_file_of_its_kind(kind, tmp_path, text_file):
    arguments = "prepare", f"--data={text_file}", f"--output={tmp_path}/corpus"
    assert "which gives at most" in mtf(*arguments, f"--vocab={kind}:9000").err
    assert mtf(*arguments, f"--vocab={kind}:60").records[0]["vocab_size"] == 60
    built = named_vocabulary(shutil.copy(tmp_path / "corpus/vocab.model", f"{tmp_path}/v.{kind}"))
    assert len(built.encode("and one make")) == 3


def read(name, *classes):
    reading = Reading(ids=IdMeanings(SUBWORDS, classes))
    return list(open_source([name], reading=reading).examples())


def test_its_records_give_their_texts_and_their_very_ids():
    for name in "pairs", "packed":
        pairs = read(shard(name))
        assert [[x.inputs, x.targets] for x in pairs] == EXPECTED["pairs"]
        assert [[x.inputs.ids.tolist(), x.targets.ids.tolist()] for x in pairs] == EXPECTED["ids"]
    assert read(shard("documents")) == [[target] for _, target in EXPECTED["pairs"]]
    assert [x.targets for x in read(shard("classes"), "no", "yes")] == ["no", "yes", "no"]


def test_bad_records_are_named(tmp_path):
    path = tmp_path / "a-dev-00000-of-00001"
    path.write_bytes(Path(shard("pairs")).read_bytes()[:-3])
    with pytest.raises(UserError, match="record 3: this is damaged or cut short"):
        read(str(path))
    with pytest.raises(UserError, match="record 1: the target must be one class from 0 to 1"):
        read(shard("pairs"), "no", "yes")
    assert (
        "holds token ids" in mtf(*train_arguments(tmp_path / "a", shard("pairs"), "--vocab=99")).err
    )
    (tmp_path / "few.tokens").write_text("<pad>\n<EOS>\n")
    few = f"--vocab={tmp_path}/few.tokens", "--mesh=batch:1"
    result = mtf(*train_arguments(tmp_path / "b", shard("pairs"), *few))
    assert "record 1 has the id" in result.err
    path.write_text("A text may have such a name too.")
    assert ["".join(x) for x in read(str(path))] == [path.read_text()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model"),
    [("packed", TINY_T5), ("documents", []), ("classes", ["--gin_file=models/encoder.gin"])],
)
def test_its_records_train_as_their_text_does(name, model, tmp_path):
    texts = [
        {"inputs": a, "targets": str(n % 2) if name == "classes" else b}
        for n, (a, b) in enumerate(EXPECTED["pairs"])
    ]
    texts = [{"text": x["targets"]} for x in texts] if name == "documents" else texts
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, texts)))
    more = *model, VOCAB, "--mesh=batch:1", "--gin_param=sequence_length=32"
    of_records = losses(train(tmp_path / "records", shard(name), *more))
    assert of_records == losses(train(tmp_path / "text", tmp_path / "a.jsonl", *more))
    assert of_records[-1] < of_records[0]


def imported(folder, tmp_path, *more):
    return mtf("import", f"--from={folder}", f"--model_dir={tmp_path}/run", *more)


@pytest.mark.parametrize("mesh", [slow("batch:1"), "batch:2,model:2"])
@pytest.mark.parametrize(
    "name", ["pre_norm", *map(slow, ["post_norm", "relative", "language_model"])]
)
def test_a_checkpoint_gives_its_scores(name, mesh, tmp_path):
    space = ["--target_space_id=8"] if name.endswith("norm") else []
    result = imported(FILES / name, tmp_path, VOCAB, *space)
    assert result.status == 0, result.err
    pairs = [
        {"inputs": "" if "language" in name else a, "targets": b} for a, b in EXPECTED["pairs"]
    ]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    arguments = f"--model_dir={tmp_path}/run", f"--input={tmp_path}/pairs.jsonl", f"--mesh={mesh}"
    for ours, theirs in zip(mtf("score", *arguments).records, EXPECTED[name], strict=True):
        assert ours["tokens"] == len(theirs)
        print(abs(ours["log_prob"] - sum(theirs)) / len(theirs))
        assert ours["log_prob"] == pytest.approx(sum(theirs), abs=1e-5 * len(theirs))


@pytest.mark.slow
def test_an_imported_model_decodes_alike_on_any_mesh_and_streams(tmp_path):
    imported(FILES / "relative", tmp_path, VOCAB)
    texts = []
    for mesh in "batch:1", "model:2":
        with Predictor(f"{tmp_path}/run", mesh=mesh, max_new_tokens=6) as predictor:
            texts += [*predictor(["seven"]), "".join(predictor.stream("seven"))]
    assert len(set(texts)) == 1 and texts[0]


def test_what_we_lack_is_refused_by_name(tmp_path):
    folder = shutil.copytree(FILES / "pre_norm", tmp_path / "theirs")
    assert "holds no vocabulary" in imported(folder, tmp_path).err
    (tmp_path / "few.tokens").write_text("<pad>\n<EOS>\n")
    assert "was trained with" in imported(folder, tmp_path, f"--vocab={tmp_path}/few.tokens").err
    lacking = {"ffn_layer": "conv_relu_conv", "proximity_bias": True, "pos": "timing_from_features"}
    lacking |= {"prepend_mode": "prepend_inputs_full_attention", "layer_preprocess_sequence": "nd"}
    hparams = json.loads((folder / "hparams.json").read_text())
    (folder / "hparams.json").write_text(json.dumps(hparams | lacking))
    result = imported(folder, tmp_path, VOCAB)
    assert result.status == 2
    assert all(f"{name} = {value!r}" in result.err for name, value in lacking.items())
