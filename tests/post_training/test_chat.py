"""Talking to a model, and stop strings."""

import io

import pytest

import mtf_lib
from tests.commands import mtf
from tests.exchange.tokenizer_folders import their_tokenizer
from tests.post_training.inputs import write_lines
from tests.post_training.templates import says

GREEDY = "--json", "--temperature=0", "--max_new_tokens=8", "--mesh=batch:1"


@pytest.fixture(scope="module")
def predictor(chat_run):
    with mtf_lib.Predictor(chat_run, mesh="batch:1", temperature=0, max_new_tokens=8) as loaded:
        yield loaded


def outputs(run, *more):
    return [x["output"] for x in mtf("sample", f"--model_dir={run}", *GREEDY, *more).records]


def test_a_reply_continues_what_the_template_writes(chat_run, chat_folder, predictor, tmp_path):
    conversations = [says("Hi", system="Be kind."), says("a", "b", "c", system="Count.")]
    render = their_tokenizer(chat_folder).apply_chat_template
    texts = [render(x, tokenize=False, add_generation_prompt=True) for x in conversations]
    expected = predictor(texts)
    assert all(expected) and list(map(predictor.chat, conversations)) == expected
    # A reply that ends a conversation in a file is the one to give again.
    records = [{"messages": [*x, {"role": "assistant", "content": "old"}]} for x in conversations]
    assert outputs(chat_run, "--chat", f"--input={write_lines(tmp_path / 'a.jsonl', records)}") == (
        expected
    )
    assert outputs(chat_run, "--chat", "--system=Be kind.", "--prompt=Hi") == expected[:1]


def test_an_interactive_chat_keeps_its_history(chat_run, predictor, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n\nAnd then?\n"))
    first, second = mtf(
        "sample", f"--model_dir={chat_run}", *GREEDY, "--chat", "--interactive"
    ).records
    assert first["output"] == predictor.chat("Hi")
    assert second["input"] == says("Hi", first["output"], "And then?")
    assert second["output"] == predictor.chat(second["input"]) != predictor.chat("And then?")


def test_an_output_ends_before_its_first_stop_string(trained_run):
    settings = "--prompt=1 and", "--temperature=1", "--max_new_tokens=11"
    (whole,) = outputs(trained_run, *settings)
    stops = [x for x in (whole[n : n + 2] for n in range(2, 10)) if x.isascii() and x.isprintable()]
    for stop in stops[0], stops[0][0]:
        expected = whole.partition(stop)[0]
        assert outputs(trained_run, *settings, f"--stop={stop}", "--stop=never") == [expected]


def test_a_model_without_a_template_says_what_to_do(trained_run, tmp_path):
    sample = "sample", f"--model_dir={trained_run}", "--chat", "--prompt=Hi"
    assert "Give --chat_template a file of Jinja, or the word plain" in mtf(*sample).err
    (tmp_path / "t.jinja").write_text("<s>{% for x in messages %}{{ x.content }}.{% endfor %}")
    own = outputs(trained_run, "--chat", "--prompt=Hi", f"--chat_template={tmp_path}/t.jinja")
    assert own == [x.partition(".")[0] for x in outputs(trained_run, "--prompt=Hi.")]


@pytest.mark.slow
def test_a_run_keeps_its_own_template_and_exports_it(tuning, tmp_path):
    assert mtf(*tuning("sft", tmp_path / "run", "--chat_template=plain")).status == 0
    assert mtf("export", f"--model_dir={tmp_path}/run", f"--output={tmp_path}/out").status == 0
    tokenizer = their_tokenizer(tmp_path / "out")
    text = tokenizer.apply_chat_template(says("Hi"), tokenize=False, add_generation_prompt=True)
    assert text == "<s>user:\nHi<|im_end|>assistant:\n"
    run = tmp_path / "run"
    assert outputs(run, "--chat", "--prompt=Hi") == outputs(run, f"--prompt={text}")
