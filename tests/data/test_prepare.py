import json

import pytest

from mtf_lib.data import tokenizing
from tests.commands import losses, mtf, train, train_arguments


@pytest.fixture
def documents(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizing, "SHARD_CHARACTERS", 1000)
    path = tmp_path / "documents.jsonl"
    path.write_text(
        "".join(json.dumps({"text": f"number {n} " * (n % 5)}) + "\n" for n in range(100))
    )
    return path


@pytest.mark.slow
def test_prepared_shards_train_as_the_files_do(tmp_path, documents):
    result = mtf("prepare", f"--data={documents}", f"--output={tmp_path}/shards", "--vocab=40")
    assert result.records[0]["vocab_size"] == 40
    assert "20 empty document" in result.err
    assert len(list(tmp_path.glob("shards/*.tokens"))) > 3
    direct = train(tmp_path / "direct", documents, "--mesh=batch:1", "--vocab=40")
    documents.unlink()
    assert losses(train(tmp_path / "run", f"file://{tmp_path}/shards", "--mesh=batch:1")) == losses(
        direct
    )
    mismatch = mtf(
        *train_arguments(tmp_path / "other", tmp_path / "shards", "--mesh=batch:1", "--vocab=bytes")
    )
    assert "prepared with the vocabulary sentencepiece (40 ids" in mismatch.err


def test_a_restart_keeps_the_finished_shards(tmp_path, documents, monkeypatch):
    def prepare(name):
        return mtf("prepare", f"--data={documents}", f"--output={tmp_path / name}")

    def contents(name):
        return {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}

    write, written = tokenizing._write_shard, []

    def write_until_interrupted(folder, number, *rest):
        written.append(number)
        if len(written) == 3:
            raise KeyboardInterrupt
        return write(folder, number, *rest)

    assert prepare("calm").status == 0
    monkeypatch.setattr(tokenizing, "_write_shard", write_until_interrupted)
    assert prepare("stopped").status == 130
    assert (
        "unfinished"
        in mtf(*train_arguments(tmp_path / "run", tmp_path / "stopped", "--mesh=batch:1")).err
    )
    assert prepare("stopped").status == 0
    assert written[:5] == [0, 1, 2, 2, 3]
    assert contents("stopped") == contents("calm")

    documents.write_text('{"text": "new"}')
    assert "prepared from other data" in prepare("stopped").err
    assert "already holds other files" in prepare(".").err


def test_what_is_said_of_a_file_is_said_once_though_a_vocabulary_is_trained_on_it(tmp_path):
    table = tmp_path / "next.tsv"
    table.write_text("".join(f"after {n**3}\t{n**3 + 1}\n" for n in range(30)))
    for output in "first", "second":
        result = mtf("prepare", f"--data={table}", f"--output={tmp_path / output}", "--vocab=40")
        assert result.status == 0, result.err
        assert result.err.count("is read as data, not a header") == 1
