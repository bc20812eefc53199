import json
import os
import subprocess
import sys

import pytest

from tests.commands import ROOT
from tests.exchange.runs import decoded
from tests.exchange.test_against_transformers import greedy, load
from tests.exchange.test_saved_model import served

pytestmark = pytest.mark.slow


def run_example(name, folder):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    printed = subprocess.check_output(
        [ROOT / "examples" / name, folder], env=os.environ | {"PATH": path}, text=True
    )
    print(printed)
    return list(map(json.loads, printed.splitlines()))


def test_a_small_model_learns_to_reverse(tmp_path):
    (result,) = run_example("reverse.sh", tmp_path)
    assert min(result["sequence_accuracy"], result["exact_match"]) >= 0.99


def test_t5_improves_and_its_exports_give_its_text(tmp_path):
    import transformers

    before, after = run_example("fine_tune_t5.sh", tmp_path)
    assert after["exact_match"] > before["exact_match"] + 0.3

    prompts = [x.split("\t")[0] for x in (tmp_path / "test.tsv").read_text().splitlines()[:20]]
    ours = decoded(tmp_path / "tuned", prompts, "--max_new_tokens=16", "--mesh=batch:1")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "huggingface")
    assert greedy(load(transformers, tmp_path / "huggingface"), tokenizer, prompts, 16)[0] == ours
    ids = served(tmp_path / "saved_model", tokenizer(prompts).input_ids)
    assert tokenizer.batch_decode(ids, skip_special_tokens=True) == ours
