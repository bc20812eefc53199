import io
import json

import numpy as np
import pytest

import mtf_lib
from mtf_lib.jobs.sampling import text as sampling
from tests.commands import TINY_T5, losses, metrics, mtf, saved_bytes, train, train_arguments

ONE, FOUR = "--mesh=batch:1", "--mesh=batch:2,model:2"
PROMPTS = ["after 8", "a", "after 123456789"]


@pytest.mark.slow
def test_training_is_the_same_on_a_split_mesh(tmp_path, pairs_file, pairs_run):
    train(tmp_path, pairs_file, FOUR, *TINY_T5)
    np.testing.assert_allclose(losses(tmp_path), losses(pairs_run), rtol=1e-4)


def test_scores_are_in_order_and_add_up_to_the_loss(tmp_path, pairs_file, pairs_run):
    run = [f"--model_dir={pairs_run}", ONE]
    scores = mtf("score", *run, f"--input={pairs_file}").records
    assert [x["tokens"] for x in scores] == [len(str(n**3 + 1)) + 1 for n in range(30)]
    (result,) = mtf("eval", *run, f"--data={pairs_file}", "--max_new_tokens=6").records
    assert -sum(x["log_prob"] for x in scores) == pytest.approx(result["loss"] * result["tokens"])
    assert {"bleu", "rougeL", "edit_distance", "sequence_accuracy"} < result.keys()

    (tmp_path / "a.csv").write_text("target,input\n28,after 27\n")
    (alone,) = mtf("score", *run, f"--input={tmp_path}/a.csv").records
    assert alone == pytest.approx(scores[3])


def test_a_file_a_keyboard_and_a_predictor_decode_alike(tmp_path, pairs_run, monkeypatch):
    (tmp_path / "in.txt").write_text("\n".join(PROMPTS))
    sample = ["sample", f"--model_dir={pairs_run}", ONE, "--json", "--beam_size=2"]
    from_file = mtf(*sample, f"--input={tmp_path}/in.txt", "--n_best=2").records
    assert [x["input"] for x in from_file] == PROMPTS
    for record in from_file:
        best, second = record["n_best"]
        assert best == {"output": record["output"], "score": record["score"]}
        assert best["output"] != second["output"]
    outputs = [x["output"] for x in from_file]

    monkeypatch.setattr("sys.stdin", io.StringIO("\n\n".join(PROMPTS)))
    assert [x["output"] for x in mtf(*sample, "--interactive").records] == outputs

    with mtf_lib.Predictor(pairs_run, mesh="batch:1", beam_size=2) as predict:
        monkeypatch.delattr(sampling, "decoding_step")
        assert predict(PROMPTS) == outputs
        assert predict(PROMPTS[1]) == outputs[1]
        assert predict([]) == []


def test_fine_tuning_reports_what_it_loads_and_keeps_what_is_frozen(
    tmp_path, pairs_file, pairs_run
):
    start = [f"--model_dir={tmp_path}", f"--init_from={pairs_run}", f"--data={pairs_file}", ONE]
    changed = ["--gin_param=encoder/Stack.num_layers=2", "--freeze", "encoder", "*/norm/*"]
    result = mtf("train", *start, "--steps=1", *changed)
    assert result.status == 0, result.err
    assert "8 variable(s) start afresh: encoder/block_1/" in result.err
    before, after = saved_bytes(pairs_run), saved_bytes(tmp_path)
    for name in before:
        frozen = name.startswith("encoder/") or "/norm/" in name
        if not name.startswith("optimizer/"):
            assert (before[name] == after[name]) == frozen, name
    assert not [name for name in after if name.startswith("optimizer/encoder/")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sample", "--beam_size=2", "--top_k=5"], "does not sample"),
        (["sample", "--beam_size=2", "--n_best=3"], "n_best"),
        (["train", "--freeze=encodr", "--steps=11"], "'encodr' matches no variable"),
        (["score", f"--input={__file__}"], "holds no pairs"),
    ],
)
def test_bad_input_is_named(pairs_run, arguments, message):
    result = mtf(*arguments, f"--model_dir={pairs_run}", ONE)
    assert (result.status, result.out) == (2, "")
    assert message in result.err
    assert "Compiling" not in result.err


@pytest.mark.slow
def test_a_mixture_with_a_preprocessor_resumes_exactly(
    tmp_path, text_file, pairs_file, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "swapping.py").write_text(
        "import gin\n@gin.register\ndef swap(x):\n"
        "    return {'inputs': x['targets'], 'targets': x['inputs']}"
    )
    (tmp_path / "pairs.tsv").write_text(pairs_file.read_text())
    (tmp_path / "mix.gin").write_text(f"""
import swapping
Data.tasks = [@spans/Task(), @back/Task()]
spans/Task.name = 'spans'
spans/Task.train = {json.dumps(str(text_file))}
spans/Task.weight = 1
back/Task.name = 'back'
back/Task.train = 'pairs.tsv'
back/Task.preprocessor = @swap
back/Task.weight = 2
""")
    more = [ONE, *TINY_T5, "--gin_file=mix.gin", "--holdout=0.1", "--eval_decode"]
    train(tmp_path / "whole", None, *more)
    train(tmp_path / "halves", None, *more, "--steps=4")
    monkeypatch.chdir(tmp_path / "whole")
    result = mtf("train", f"--model_dir={tmp_path}/halves", ONE, "--steps=10")
    assert result.status == 0, result.err
    assert saved_bytes(tmp_path / "halves") == saved_bytes(tmp_path / "whole")
    (evaluation,) = metrics(tmp_path / "whole", "eval_loss")
    assert evaluation["eval_back/tokens"] == 3 * len("after 19683.")
    assert {"eval_spans/loss", "eval_back/bleu"} < evaluation.keys()


def test_documents_are_refused_where_pairs_are_needed(tmp_path, text_file):
    result = mtf(*train_arguments(tmp_path, text_file, ONE, "--gin_file=models/encoder.gin"))
    assert result.status == 2
    assert "holds documents, but this model reads pairs" in result.err


def test_the_encoder_of_a_t5_becomes_a_classifier(tmp_path, pairs_run):
    (tmp_path / "a.tsv").write_text("no\t0\nyes\t1\n")
    start = [f"--model_dir={tmp_path}/run", f"--init_from={pairs_run}", f"--data={tmp_path}/a.tsv"]
    settings = ["--gin_param=Encoder.classes=[0, 1]", "--gin_param=Encoder.learned_positions=False"]
    result = mtf("train", *start, ONE, "--steps=0", "--gin_file=parts/encoder.gin", *settings)
    assert "2 variable(s) start afresh: labels" in result.err
    before, after = saved_bytes(pairs_run), saved_bytes(tmp_path / "run")
    names = [name for name in before if name.startswith(("encoder/", "embedding"))]
    assert [after[name] for name in names] == [before[name] for name in names]


def test_shorter_rows_keep_the_first_positions(tmp_path, trained_run, text_file):
    start = [f"--model_dir={tmp_path}", f"--init_from={trained_run}", f"--data={text_file}"]
    result = mtf("train", *start, ONE, "--steps=0", "--gin_param=sequence_length=8")
    assert "the first 8 of the 16 rows of decoder/positions" in result.err
    before, after = (saved_bytes(run)["decoder/positions"] for run in (trained_run, tmp_path))
    assert after == before[: len(before) // 2]


def test_an_output_that_fills_the_row_is_counted(trained_run):
    search = ["--beam_size=2", "--prompt=1 and one make ", "--max_new_tokens=9"]
    result = mtf("sample", f"--model_dir={trained_run}", ONE, *search)
    assert "1 output(s) filled the model's 16 tokens" in result.err
