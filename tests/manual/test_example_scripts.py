import json
import os
import subprocess
import sys

import pytest

from mtf_lib.data.vocabulary.saved import saved_vocabulary
from tests.commands import ROOT, mtf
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


def test_a_chat_model_learns_a_format_and_its_export_replies_alike(tmp_path):
    import transformers

    before, after = run_example("chat_format.sh", tmp_path)
    assert before["sequence_accuracy"] == 0 and after["sequence_accuracy"] >= 0.7

    given = "--chat", f"--input={tmp_path}/test.jsonl", "--max_new_tokens=32", "--temperature=0"
    ours = mtf(
        "sample",
        f"--model_dir={tmp_path}/tuned",
        *given,
        "--json",
        "--gin_param=batch_size=32",
        "--mesh=batch:1",
    ).records
    generate = transformers.pipeline("text-generation", tmp_path / "huggingface", dtype="float32")
    assert all(list(json.loads(x["output"])) == ["name", "city", "day"] for x in ours)
    for record in ours[:8]:
        (theirs,) = generate(record["input"], max_new_tokens=32, do_sample=False)
        assert theirs["generated_text"][-1]["content"] == record["output"]


def test_dpo_teaches_a_preference_between_replies_of_one_length(tmp_path):
    before, after = run_example("dpo.sh", tmp_path)
    assert before["likelihood_accuracy"] < 0.6
    assert min(after["likelihood_accuracy"], after["accuracy"]) >= 0.9

    encode = saved_vocabulary(str(tmp_path / "base")).encode
    for record in map(json.loads, (tmp_path / "test.jsonl").read_text().splitlines()):
        assert len({len(encode(record[x][0]["content"])) for x in ("chosen", "rejected")}) == 1


def test_grpo_teaches_a_checkable_task(tmp_path):
    before, after = run_example("grpo.sh", tmp_path)
    assert before["reward"] < 0.3 and after["reward"] > 0.8
