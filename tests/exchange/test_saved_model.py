import json
import subprocess
import sys
from pathlib import Path

import pytest

from mtf_lib.compat.tensorflow import tf
from mtf_lib.data.vocabulary.kinds import ByteVocabulary
from tests.commands import train
from tests.exchange.runs import decoded, succeed

PROMPTS, BYTES = ["after 8", "1", "after 123456"], ByteVocabulary()


def served(folder, rows):
    command = [sys.executable, "-I", Path(__file__).with_name("serve.py"), folder, json.dumps(rows)]
    return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))


def text_of(ids):
    return BYTES.decode([token for token in ids if token < BYTES.size])


def export(run, folder, *more):
    succeed("export", f"--model_dir={run}", f"--output={folder}", "--format=saved_model", *more)


@pytest.mark.slow
def test_beam_search_is_served_without_this_package(tmp_path, pairs_run):
    export(pairs_run, tmp_path, "--beam_size=2", "--batch_size=2")
    found = served(tmp_path, [[*BYTES.encode(x), 1] for x in PROMPTS])
    expected = decoded(pairs_run, PROMPTS, "--beam_size=2", "--mesh=batch:1")
    assert list(map(text_of, found)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("model", ["lm_char", "lm_dropless", "prefix_lm", "t5_switch"])
def test_greedy_decoding_is_served_for_other_models(tmp_path, pairs_file, model):
    settings = [f"--gin_file=models/{model}.gin", "--gin_param=num_layers=2", "--mesh=batch:1"]
    run = train(tmp_path / "run", pairs_file, *settings, "--steps=0")
    export(run, tmp_path / "out", "--max_new_tokens=3")
    rows = [[0, *x] if model.startswith("lm") else [*x, 1] for x in map(BYTES.encode, PROMPTS)]
    expected = decoded(run, PROMPTS, "--max_new_tokens=3", "--temperature=0", "--mesh=batch:1")
    assert list(map(text_of, served(tmp_path / "out", rows))) == expected
    loaded = tf.saved_model.load(str(tmp_path / "out"))
    with pytest.raises(tf.errors.InvalidArgumentError, match="--input_length"):
        loaded.decode([[5] * 17])


@pytest.mark.slow
def test_an_encoder_serves_a_label_at_each_place(tmp_path):
    (tmp_path / "a.tsv").write_text("after 8\t0\n1\t1\n" * 8)
    settings = ["--gin_file=models/encoder.gin", "--gin_param=learning_rate=1", "--steps=30"]
    run = train(tmp_path / "run", tmp_path / "a.tsv", *settings, "--mesh=batch:1")
    assert decoded(run, PROMPTS[:2]) == ["0", "1"]
    export(run, tmp_path / "out")
    found = served(tmp_path / "out", [[*BYTES.encode(x), 1] for x in PROMPTS[:2]])
    assert found == [[0] * 8, [1] * 2]
