"""Ids are those of `apply_chat_template`, and the loss covers the replies and nothing else."""

import functools
import importlib.util
import itertools
from dataclasses import replace
from pathlib import Path

import pytest

from mtf_lib.data.chat.messages import Conversation
from mtf_lib.data.chat.template import ChatTemplate
from mtf_lib.data.chat.turns import conversation_ids
from mtf_lib.exchange.hugging_face.hub import download
from mtf_lib.system.errors import UserError
from tests.commands import slow
from tests.exchange.tokenizer_folders import our_vocabulary, their_tokenizer
from tests.post_training.templates import TEMPLATES, TURN_ENDS, chat_model, says

TOOLS = [{"type": "function", "function": {"name": "add", "description": "a < b & é"}}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
WITH_A_CALL = [
    {"role": "user", "content": "Add."},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "2"},
    {"role": "assistant", "content": "It is 2."},
]
CONVERSATIONS = [
    says("Hi", "Hello there!"),
    says("The capital?", "Paris.", "And of Italy?", "Rome, é中.", system="Be kind."),
    # A reply that the question holds too, or that reads as a role's name.
    says("Say assistant", "assistant", "Say it again: assistant", "assistant", "Bye"),
]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """Gives our template and their tokenizer, for a template's text."""
    folder = chat_model(tmp_path_factory.mktemp("templates") / "model")
    vocabulary = our_vocabulary(folder)

    @functools.cache
    def for_template(text):
        tokenizer = their_tokenizer(folder)
        tokenizer.chat_template = text
        return ChatTemplate(vocabulary.for_chat(text, None)), tokenizer

    return for_template


def counted_texts(template, tokenizer, messages, loss="assistant", **variables):
    """The text of each run of tokens that count, once all ids have been compared."""
    ids, counted = conversation_ids(template, Conversation(messages, variables=variables), loss)
    assert ids.tolist() == tokenizer.apply_chat_template(messages, return_dict=False, **variables)
    runs = itertools.groupby(zip(counted, ids.tolist(), strict=True), lambda pair: pair[0])
    return [tokenizer.decode([x for _, x in run]) for counts, run in runs if counts]


def replies(messages):
    return [x["content"] for x in messages if x["role"] == "assistant"]


@pytest.mark.parametrize("kind", TEMPLATES)
def test_each_reply_counts_with_its_end_of_turn(both, kind):
    template, tokenizer = both(TEMPLATES[kind])
    space = " " * (kind == "mistral")
    for messages in CONVERSATIONS:
        expected = [space + text + TURN_ENDS[kind] for text in replies(messages)]
        assert counted_texts(template, tokenizer, messages) == expected
        assert counted_texts(template, tokenizer, messages, "last") == expected[-1:]
    prompt = CONVERSATIONS[1][:-1]
    theirs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
    assert template.prompt(Conversation(prompt)).ids == theirs


@pytest.mark.parametrize(("kind", "around"), [("llama", "{}"), ("qwen", "<call>{}</call>")])
def test_a_call_counts_and_its_result_does_not(both, kind, around):
    call = around.format('{"name": "add", "arguments": {"a": 1}}')
    found = counted_texts(*both(TEMPLATES[kind]), WITH_A_CALL, tools=TOOLS)
    assert found == [call + TURN_ENDS[kind], "It is 2." + TURN_ENDS[kind]]


def test_reasoning_counts_where_the_template_keeps_it(both):
    messages = says("1?", "<think>old</think>One.", "2?", "<think>new</think>Two.")
    expected = ["One.<|im_end|>", "<think>\nnew\n</think>\n\nTwo.<|im_end|>"]
    assert counted_texts(*both(TEMPLATES["qwen"]), messages) == expected


def test_replies_in_a_prompt_or_of_weight_0_do_not_count(both):
    template, tokenizer = both(TEMPLATES["smol"])
    messages = says("a", "One.", "b", "Two.", "c", "Three.")
    messages[3]["weight"] = 0
    assert counted_texts(template, tokenizer, messages) == ["One.<|im_end|>", "Three.<|im_end|>"]
    completion = replace(Conversation(messages), prompt_length=3)
    ids, counted = conversation_ids(template, completion, "assistant")
    assert tokenizer.decode(ids[counted]) == "Three.<|im_end|>"


def test_marks_decide_where_a_template_has_them(both):
    text = (
        "{% for x in messages %}{% if x.role == 'user' %}{{ x.content }}{% else %}"
        "{% generation %}=> {{ x.content }}{% endgeneration %}</s>{% endif %}{% endfor %}"
    )
    assert counted_texts(*both(text), says("Hi", "abc")) == ["=> abc</s>"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{% for x in messages %}{{ x.content }}{% endfor %}", "ends an assistant's turn with no"),
        (
            "{{ messages | map(attribute='content') | join | length }}"
            "{% for x in messages %}{{ x.content }}</s>{% endfor %}",
            "cannot be found safely",
        ),
        ("{{ messages.__class__.__mro__ }}", "reaches outside its sandbox"),
        ("{{ cycler.__init__.__globals__.os }}", "reaches outside its sandbox"),
        ("{% include 'setup.cfg' %}", "no loader"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "calls itself without end"),
        ("{{ 'x' * 2 ** 40 }}", "MiB of memory"),
        ("{% for x in %}", "not Jinja, at line 1"),
        ("{{ raise_exception('No system role') }}", "fails: No system role"),
        slow(
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "may loop without end",
        ),
    ],
)
def test_a_template_is_refused_with_the_reason(both, text, message):
    with pytest.raises(UserError, match=message):
        conversation_ids(both(text)[0], Conversation(CONVERSATIONS[1]), "assistant")


@pytest.mark.slow
def test_smollm2s_own_template():
    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct", None)
    template, tokenizer = ChatTemplate(our_vocabulary(folder)), their_tokenizer(folder)
    for messages in CONVERSATIONS:
        expected = [f"{text}<|im_end|>" for text in replies(messages)]
        assert counted_texts(template, tokenizer, messages) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "end"),
    [
        *((name, "<|eot_id|>") for name in ("llama3", "llama3_1", "llama3_2")),
        *((name, "<|im_end|>") for name in ("qwen2_5", "qwen3")),
        *((name, "<end_of_turn>") for name in ("gemma", "gemma3")),
        ("mistral", "</s>"),
    ],
)
def test_the_published_templates_that_trl_keeps(both, name, end):
    package = Path(importlib.util.find_spec("trl").origin).parent
    template, tokenizer = both((package / f"chat_templates/{name}.jinja").read_text())
    for messages in CONVERSATIONS:
        messages = [x for x in messages if name != "gemma" or x["role"] != "system"]
        found = [text.strip() for text in counted_texts(template, tokenizer, messages)]
        assert found == [text + end for text in replies(messages)]
    if name in ("llama3_1", "llama3_2", "qwen2_5", "qwen3"):
        call, reply = counted_texts(template, tokenizer, WITH_A_CALL, tools=TOOLS)
        assert ('"name": "add"' in call, call.endswith(end), reply) == (
            True,
            True,
            f"It is 2.{end}",
        )
