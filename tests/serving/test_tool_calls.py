import json

import pytest

from mtf_lib.data.chat.template import ChatTemplate
from mtf_lib.data.vocabulary.kinds import ByteVocabulary
from mtf_lib.serving.errors import ApiError
from mtf_lib.serving.tool_calls import CallForm, CallReader, call_form
from tests.post_training.templates import LLAMA, QWEN, SMOL

CALL = '{"name": "add", "arguments": {"a": "}</tool_call>"}}'
LISTED = """{{ tools | tojson }}{% for m in messages %}{{ m.content }}
{%- if m.tool_calls %}[CALLS] {{ m.tool_calls | map(attribute='function') | list | tojson }}
{%- endif %}</s>{% endfor %}"""
IN_XML = """{{ tools | tojson }}{% for m in messages %}{{ m.content }}
{%- for call in m.tool_calls or [] %}<function={{ call.function.name }}>{% endfor %}</s>
{%- endfor %}"""


def form_of(source):
    return call_form(ChatTemplate(ByteVocabulary().for_chat(source, None)))


def test_the_form_of_a_call_is_read_off_the_template():
    assert form_of(QWEN) == CallForm("<call>", "</call>")
    assert form_of(LLAMA) == CallForm("", "")
    assert form_of(LISTED) == CallForm("[CALLS]", "")
    assert form_of("{{ tools }}" + SMOL) == CallForm()
    for source, message in (SMOL, "no place for tools"), (IN_XML, "not write calls as JSON"):
        with pytest.raises(ApiError, match=message):
            form_of(source)


@pytest.mark.parametrize(
    ("form", "text", "content", "count"),
    [
        (CallForm(), f"So:\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}", "So:", 2),
        (CallForm(), f"<tool_call>[{CALL}, {CALL}]</tool_call>", "", 2),
        (CallForm("", ""), " " + CALL.replace("arguments", "parameters"), "", 1),
        (CallForm("", ""), f"Write {CALL}", None, 0),
        (CallForm("", ""), "[1, 2]", None, 0),
        (CallForm(), f"<tool_call>{CALL[:-1]}", None, 0),
        (CallForm(), f"<tool_call>{CALL}</tool_call> and more", None, 0),
        (CallForm(), f"<tool_call>{CALL.replace('add', 'other')}</tool_call>", None, 0),
        (CallForm(), "a <tool ", None, 0),
    ],
)
@pytest.mark.parametrize("size", [1, 5, 1000])
def test_what_is_no_call_stays_content_however_the_reply_is_cut(form, text, content, count, size):
    reader = CallReader(form, ["add"])
    given = "".join(reader.add(text[n : n + size]) for n in range(0, len(text), size))
    rest, calls = reader.finish()
    assert given + rest == (text if content is None else content)
    arguments = [json.loads(call["function"]["arguments"]) for call in calls]
    assert arguments == [{"a": "}</tool_call>"}] * count
