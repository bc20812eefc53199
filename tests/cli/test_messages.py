"""What the commands say does not mislead."""

import pytest

from mtf_lib.cluster import hardware
from tests.commands import ROOT, metrics, mtf, train

ONE = "--mesh=batch:1"


@pytest.mark.parametrize("length", [16, 96])
def test_scoring_suits_its_lengths_to_the_mesh(
    tmp_path, trained_run, pairs_run, pairs_file, length
):
    run = trained_run if length == 16 else pairs_run
    arguments = "score", f"--model_dir={run}", f"--input={pairs_file}"
    more = [f"--gin_param=EncoderDecoder.max_length={length}"] if run is pairs_run else []
    split, whole = (
        [line["log_prob"] for line in mtf(*arguments, *more, *where).records]
        for where in (["--mesh=x:3", "--layout=length:x"], [ONE])
    )
    assert split == pytest.approx(whole, rel=1e-4)


def test_json_keeps_its_accents_and_its_lines(trained_run):
    result = mtf(
        "sample", f"--model_dir={trained_run}", "--prompt=é\u2028", "--max_new_tokens=0", "--json"
    )
    assert '"é\\u2028"' in result.out and result.records[0]["input"] == "é\u2028"


def test_a_classifier_counts_examples(tmp_path):
    (tmp_path / "a.tsv").write_text("good\tyes\nbad\tno\nfine\tyes\n")
    model = "--gin_file=models/denoiser.gin", "--gin_file=parts/encoder.gin"
    more = *model, "--gin_param=Encoder.classes=['no', 'yes']", ONE, "--steps=0"
    train(tmp_path / "run", tmp_path / "a.tsv", *more)
    (result,) = mtf(
        "eval", f"--model_dir={tmp_path}/run", f"--data={tmp_path}/a.tsv", "--no_decode"
    ).records
    assert result["examples"] == 3


def test_a_utilization_above_the_peak_is_left_out(tmp_path, text_file, monkeypatch):
    monkeypatch.setattr(hardware, "_rate_of_this_host", lambda: 1.0)
    train(tmp_path, text_file, ONE)
    assert metrics(tmp_path, "tokens_per_second") and not metrics(tmp_path, "flop_utilization")


@pytest.mark.parametrize(
    ("page", "words"),
    [
        ("training.md", "pip install tensorboard"),
        ("layouts.md", "contrastive"),
        ("data.md", "U+2581"),
    ],
)
def test_the_manual_names_what_would_surprise(page, words):
    assert words in (ROOT / "docs/guides" / page).read_text()
