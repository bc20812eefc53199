from concurrent.futures import ThreadPoolExecutor

import pytest

import mtf_lib
from mtf_lib.jobs.sampling import choosing, engine_sampler
from mtf_lib.runners.xla import runner
from tests.commands import mtf
from tests.exchange.runs import decoded
from tests.post_training.templates import says

PROMPTS = ["12 and", "a prompt that is longer than the model's row", ""]
ONE = "--mesh=batch:1"


@pytest.mark.slow
def test_a_call_brings_its_own_settings_and_compiles_nothing(trained_run, monkeypatch):
    """The outputs are longer than the model's row, so its window slides."""
    flags = ONE, "--seed=3", "--top_k=9", "--temperature=0.5", "--max_new_tokens=40"
    expected = decoded(trained_run, PROMPTS, *flags)
    settings = {"top_k": 9, "temperature": 0.5, "max_new_tokens": 40}
    with mtf_lib.Predictor(trained_run, mesh="batch:2", temperature=0, input_length=2) as predict:
        monkeypatch.delattr(runner, "lower_with_cache")
        greedy = predict(PROMPTS[0], max_new_tokens=9)
        assert predict(PROMPTS, 3, **settings) == expected
        assert predict(PROMPTS[0], max_new_tokens=9) == greedy

        pieces = list(predict.stream(PROMPTS[0], 3, **settings))
        assert "".join(pieces) == expected[0] and len(pieces) > 16
        stop = expected[0][20:23]
        cut = expected[0].partition(stop)[0]
        assert "".join(predict.stream(PROMPTS[0], 3, stop=stop, **settings)) == cut
        assert predict(PROMPTS[0], 3, stop=stop, **settings) == cut

        unread = predict.stream(PROMPTS[0], 3, **settings)
        first = next(unread)
        with ThreadPoolExecutor(3) as threads:
            found = threads.map(lambda _: "".join(predict.stream(PROMPTS[0], 3, **settings)), "abc")
            assert list(found) == [expected[0]] * 3
        assert first + "".join(unread) == expected[0]
        with pytest.raises(mtf_lib.UserError, match="Did you mean 'top_k'"):
            predict("a", topk=1)
    with pytest.raises(mtf_lib.UserError, match="closed"):
        predict.stream("a")


@pytest.mark.slow
def test_a_reply_streams_and_a_long_text_gets_a_larger_engine(chat_run, monkeypatch):
    monkeypatch.setattr(choosing, "_FIRST_LENGTH", 64)
    long = "a b " * 60
    expected = decoded(chat_run, [long], ONE, "--chat", "--max_new_tokens=12")
    with mtf_lib.Predictor(chat_run, mesh="batch:1", input_length=8, max_new_tokens=3) as predict:
        assert [predict.chat(long, max_new_tokens=12)] == expected
        assert ["".join(predict.stream(says(long), max_new_tokens=12))] == expected
        assert list(predict.stream("a", beam_size=2)) == [predict("a", beam_size=2)]


@pytest.mark.slow
def test_a_model_large_enough_for_the_engine_samples_and_learns_the_same(
    tmp_path, chat_run, monkeypatch
):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "a b c d e f g h i j k l"}\n' * 4)
    grpo = "--objective=grpo", "--reward=tests.post_training.rewards.letters", "--max_new_tokens=6"
    grpo += f"--init_from={chat_run}", f"--data={tmp_path}/prompts.jsonl", "--steps=3"
    grpo += "--gin_param=sequence_length=64", "--gin_param=learning_rate=0.05", "--log_every=1"
    flags = "--mesh=batch:2", "--max_new_tokens=30", "--stop=e ", "--top_p=0.9"
    found = []
    for least in 10**7, 0:
        monkeypatch.setattr(engine_sampler, "_LEAST_PARAMETERS", least)
        result = mtf("train", f"--model_dir={tmp_path}/{least}", *grpo, "--mesh=batch:2")
        assert result.status == 0 and ("choosing step" in result.err) == (not least), result.err
        samples = (tmp_path / str(least) / "training_samples.jsonl").read_text()
        found.append((samples, decoded(tmp_path / str(least), PROMPTS * 5, *flags)))
    assert found[0] == found[1]
