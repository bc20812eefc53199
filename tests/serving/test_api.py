"""Through OpenAI's own client."""

import json

import numpy as np
import openai
import pytest

from mtf_lib.engine.rows import Row
from tests.commands import ROOT, mtf
from tests.exchange.runs import run_logits
from tests.formulas import softmax
from tests.manual.pages import snippets
from tests.post_training.templates import says
from tests.serving.servers import in_a_thread

PROMPT = "the café is"
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


def complete(server, prompt=PROMPT, **settings):
    return server.client.completions.create(model="tiny", prompt=prompt, **settings)


def chat(server, messages=None, **settings):
    messages = messages or says("hello")
    return server.client.chat.completions.create(model="tiny", messages=messages, **settings)


def sampled(run, *flags):
    records = mtf("sample", f"--model_dir={run}", "--mesh=batch:1", "--json", *flags).records
    return [record["output"] for record in records]


@pytest.fixture
def dictate(server, monkeypatch):
    """Makes the model write a text, through the engine's own input for a token that is given."""
    inputs_after = Row.inputs_after

    def force(text):
        ids = server.served.run.vocabulary.encode(text)

        def given(row, position):
            return inputs_after(row, position) | {"given": ids[position + 1 - len(row.prompt)]}

        monkeypatch.setattr(Row, "inputs_after", given)
        return ids

    return force


def test_seeded_completions_and_replies_are_those_of_mtf_sample(server, chat_run, tool_template):
    flags = "--max_new_tokens=20", "--seed=5", "--top_k=50", "--top_p=0.9", "--temperature=1.3"
    settings = {"max_tokens": 20, "seed": 5, "top_p": 0.9, "temperature": 1.3, "n": 2}
    settings["extra_body"] = {"top_k": 50}
    expected = sampled(chat_run, *flags, *["--prompt=a"] * 2, *[f"--prompt={PROMPT}"] * 2)
    found = complete(server, ["a", PROMPT], **settings)
    assert [x.index for x in found.choices] == [0, 1, 2, 3]
    assert [x.text for x in found.choices] == expected and len(set(expected)) == 4

    expected = sampled(chat_run, *flags, "--chat", tool_template, *["--prompt=hello"] * 2)
    assert [x.message.content for x in chat(server, **settings).choices] == expected
    assert len({complete(server).choices[0].text for _ in range(3)}) > 1


def test_echo_scores_the_prompt_as_a_whole_pass_does(server, chat_run):
    vocabulary = server.served.run.vocabulary
    ids = vocabulary.encode(PROMPT * 4)
    expected = np.log(softmax(run_logits(chat_run, [ids])[0]))
    found = complete(server, ids, echo=True, logprobs=3, max_tokens=1, temperature=0)
    scores = found.choices[0].logprobs
    assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
    own = [expected[n, token] for n, token in enumerate(ids[1:])]
    np.testing.assert_allclose(scores.token_logprobs[1:-1], own, atol=1e-4)
    best = [max(x.values()) for x in scores.top_logprobs[1:]]
    np.testing.assert_allclose(best, expected.max(-1), atol=1e-4)
    assert (found.usage.prompt_tokens, found.usage.completion_tokens) == (len(ids), 1)

    (only,) = complete(server, PROMPT, echo=True, logprobs=0, max_tokens=0).choices
    assert (only.text, only.finish_reason) == (PROMPT, "length")
    for token, offset in zip(only.logprobs.tokens, only.logprobs.text_offset, strict=True):
        assert PROMPT[offset:].startswith("é" if token.startswith("bytes:") else token)


@pytest.mark.parametrize("seed", range(4))
def test_a_stream_adds_up_to_the_whole_answer(server, seed):
    settings = {"seed": seed, "n": 3, "max_tokens": 40, "echo": True, "logprobs": 2}
    text = complete(server, **settings).choices[0].text
    settings["stop"] = [text[-12:-8], "never"]
    whole = complete(server, **settings)
    assert whole.choices[0].finish_reason == "stop" and text.startswith(whole.choices[0].text)
    *chunks, last = complete(
        server, **settings, stream=True, stream_options={"include_usage": True}
    )
    assert len(chunks) > 10 and last.usage.total_tokens == whole.usage.total_tokens
    for choice in whole.choices:
        parts = [x.choices[0] for x in chunks if x.choices[0].index == choice.index]
        assert "".join(x.text for x in parts) == choice.text
        assert [t for x in parts for t in x.logprobs.tokens] == choice.logprobs.tokens
        assert [x.finish_reason for x in parts] == [None] * (len(parts) - 1) + [
            choice.finish_reason
        ]


def test_a_reply_ends_with_its_turn_and_its_tokens_spell_it(server, dictate):
    ids = dictate("né 世界<|im_end|> more")
    found = chat(server, logprobs=True, top_logprobs=2)
    (choice,) = found.choices
    assert (choice.message.content, choice.finish_reason) == ("né 世界", "stop")
    assert b"".join(bytes(x.bytes) for x in choice.logprobs.content).decode() == "né 世界"
    assert {len(x.top_logprobs) for x in choice.logprobs.content} == {2}
    assert found.usage.completion_tokens == len(choice.logprobs.content) + 1 < len(ids)
    deltas = [x.choices[0].delta for x in chat(server, stream=True)]
    assert deltas[0].role == "assistant" and "".join(x.content or "" for x in deltas) == "né 世界"
    assert chat(server, max_completion_tokens=1).choices[0].finish_reason == "length"


def test_calls_of_tools_come_out_and_go_back_in(server, dictate):
    call = '<call>{"name": "add", "arguments": {"a": 1}}</call>'
    dictate(f"Let me <c add.\n{call}\n{call}<|im_end|>")
    (choice,) = chat(server, tools=TOOLS).choices
    with server.client.chat.completions.stream(model="", messages=says("hello"), tools=TOOLS) as s:
        (streamed,) = s.get_final_completion().choices
    for x in choice, streamed:
        assert (x.message.content, x.finish_reason) == ("Let me <c add.", "tool_calls")
        functions = [y.function for y in x.message.tool_calls]
        assert [(y.name, json.loads(y.arguments)) for y in functions] == [("add", {"a": 1})] * 2
    assert call in chat(server, tools=TOOLS, tool_choice="none").choices[0].message.content

    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "2"}
    messages = [*says("hello"), choice.message, result]
    more = {"tools": TOOLS, "max_tokens": 1, "extra_body": {"return_token_ids": True}}
    prompt = chat(server, messages, **more).choices[0].prompt_token_ids
    text = server.served.run.vocabulary.decode(prompt)
    assert '"arguments": {"a": 1}' in text and "<result>2</result>" in text


def test_the_models_and_the_form_of_errors(server):
    (model,) = server.client.models.list()
    assert server.client.models.retrieve("tiny") == model and model.max_model_len == 512
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("other")
    with pytest.raises(openai.BadRequestError) as refusal:
        complete(server, presence_penalty=0.5)
    assert (refusal.value.param, refusal.value.code) == (
        "presence_penalty",
        "unsupported_parameter",
    )
    assert complete(server, presence_penalty=0, logit_bias={}, user="me", stop=None).choices


@pytest.mark.slow
def test_an_encoder_decoder_on_a_mesh(pairs_run):
    prompts = ["after 8", "after 1000", ""]
    expected = sampled(pairs_run, "--max_new_tokens=6", *(f"--prompt={x}" for x in prompts))
    with in_a_thread(pairs_run, "--mesh=batch:2,model:2") as server:
        assert [x.text for x in complete(server, prompts, max_tokens=6).choices] == expected
        for refused in (lambda: complete(server, echo=True)), (lambda: chat(server)):
            with pytest.raises(openai.BadRequestError):
                refused()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("training", "serving"),
    [
        (["--lora=2"], ["--weights=int8"]),
        (["--gin_param=Stack.loop=True"], ["--weights=int4"]),
        (["--gin_param=activation_dtype='bfloat16'"], ["--weights=bfloat16"]),
        ([], ["--layout=batch:batch,heads:model,stored.d_model:batch"]),
        ([], ["--layout=length:batch,d_model:model"]),
    ],
)
def test_adapters_narrow_weights_and_other_layouts(
    tmp_path, chat_run, text_file, training, serving
):
    short = "--steps=3", "--gin_param=sequence_length=16", "--gin_param=learning_rate=0.02"
    start = f"--model_dir={tmp_path}", f"--init_from={chat_run}", f"--data={text_file}"
    assert mtf("train", *start, *short, "--mesh=batch:1", *training).status == 0
    weights = [x for x in serving if "weights" in x]
    expected = sampled(tmp_path, f"--prompt={PROMPT}", "--max_new_tokens=5", "--seed=1", *weights)
    with in_a_thread(tmp_path, "--mesh=batch:2,model:2", *serving) as server:
        assert [complete(server, max_tokens=5, seed=1).choices[0].text] == expected


def test_the_manuals_client_works(server, capsys):
    (snippet,) = snippets("python", [ROOT / "docs/guides/serving.md"])
    exec(snippet.replace("http://127.0.0.1:8000", server.url), {})
    assert capsys.readouterr().out
