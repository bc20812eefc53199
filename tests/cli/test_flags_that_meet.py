"""Flags that would undo each other, or be taken for those of an earlier call."""

import io
import shutil
import sys
from argparse import Namespace

import pytest

from mtf_lib.cli.common import with_lora_defaults
from mtf_lib.cli.results import check_page
from mtf_lib.cli.typed import typed_lines
from tests.commands import ROOT, mtf


def test_loras_defaults_follow_a_shipped_model_under_any_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    (tmp_path / "models/mine.gin").touch()
    shipped = str(ROOT / "gin/models/lm_base.gin")
    options = Namespace(lora=2, gin_file=[shipped, "models/mine.gin"], gin_param=[])
    found = with_lora_defaults(options, None).gin_file
    assert found == [shipped, "parts/lora.gin", "models/mine.gin"]


@pytest.mark.parametrize(("flag", "name"), [("--lora", "LoRA.rank"), ("--steps", "Training.steps")])
def test_a_sweep_does_not_vary_what_a_flag_sets(flag, name, tmp_path):
    pytest.importorskip("optuna")
    result = mtf("sweep", f"--model_dir={tmp_path}", f"{flag}=2", f"--vary={name}=4|8")
    assert result.status == 2 and "a flag sets too" in result.err


def test_a_bad_byte_costs_only_its_own_line(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9\ntea\n"), "utf-8"))
    assert list(typed_lines()) == ["tea"]


@pytest.mark.slow
def test_a_page_of_attention_may_be_written_again(trained_run, tmp_path):
    page = f"{tmp_path}/a.html"
    assert mtf("inspect", f"--model_dir={trained_run}", "--prompt=1", f"--html={page}").status == 0
    check_page(page)


@pytest.mark.slow
def test_other_weights_are_translated_and_watched_anew(pairs_run, pairs_file, tmp_path):
    run = shutil.copytree(pairs_run, tmp_path / "run")
    (lines := tmp_path / "lines.txt").write_text("after 8\n")
    usual = f"--model_dir={run}", "--mesh=batch:1", "--max_new_tokens=2"
    for weights in [], ["--weights=int8"]:
        assert mtf("bleu", *usual, *weights, f"--input={lines}", f"--reference={lines}").records
        assert mtf("eval", *usual, *weights, f"--data={pairs_file}", "--watch").records
    assert len(list(run.glob("bleu-*"))) == len(list(run.glob("eval-*"))) == 2


@pytest.mark.slow
def test_a_plan_counts_an_objectives_reference(chat_run):
    def held(*flags):
        usual = f"--model_dir={chat_run}", "--mesh=batch:1", "--json"
        return mtf("plan", *usual, *flags).records[0]["bytes_per_device"]

    assert held("--objective=dpo") > held("--objective=sft")
