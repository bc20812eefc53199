"""Where a chat template's text comes from: a model's tokenizer files, or the user."""

import json
from collections.abc import Mapping
from typing import Any

from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.system import files, text_files

MAX_TEMPLATE_CHARACTERS = 2**20
TEMPLATE_FILE = "chat_template.jinja"
DEFAULT = "default"
_NAMED_TEMPLATES = "additional_chat_templates/"
# For a model that has no template of its own. It needs no special token but the start and the end.
_PLAIN = (
    "{{ bos_token }}"
    "{% if tools %}{{ 'tools: ' + tools | tojson + eos_token }}{% endif %}"
    "{% for message in messages %}"
    "{{ message.role + ':\\n' + message.content }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}"
    "{{ eos_token }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)


def read_template(name: str) -> str:
    """The text of the template that a user names: 'plain', or a file of Jinja."""
    if name == "plain":
        return _PLAIN
    return text_files.read_text(files.absolute(name), MAX_TEMPLATE_CHARACTERS)


def _json_file(vocabulary: Vocabulary, name: str) -> Mapping[str, Any]:
    """The settings in one of the tokenizer's files. Empty if it has no such file."""
    return json.loads(vocabulary.companions.get(name, "{}"))


def templates_of(vocabulary: Vocabulary) -> dict[str, str]:
    """A run's templates by name: the user's, or else those that came with the model, if any."""
    if vocabulary.chat_template:
        return {DEFAULT: vocabulary.chat_template}
    templates = {
        name.removeprefix(_NAMED_TEMPLATES).removesuffix(".jinja"): text
        for name, text in vocabulary.companions.items()
        if name.startswith(_NAMED_TEMPLATES)
    }
    if TEMPLATE_FILE in vocabulary.companions:
        templates[DEFAULT] = vocabulary.companions[TEMPLATE_FILE]
    if templates:
        return templates
    for name in "tokenizer_config.json", "chat_template.json":
        stored = _json_file(vocabulary, name).get("chat_template")
        if isinstance(stored, list):
            return {entry["name"]: entry["template"] for entry in stored}
        if stored:
            return dict(stored) if isinstance(stored, dict) else {DEFAULT: stored}
    return {}


def named_tokens(vocabulary: Vocabulary) -> dict[str, str]:
    """The texts that a template knows as `bos_token`, `eos_token` and so on."""
    names = vocabulary.chat_names
    tokens: dict[str, Any] = {
        "bos_token": names.get(vocabulary.start_id),
        "eos_token": names.get(vocabulary.eos_id),
    }
    for file in "special_tokens_map.json", "tokenizer_config.json":
        settings = _json_file(vocabulary, file)
        extra = settings.get("extra_special_tokens")
        tokens |= extra if isinstance(extra, dict) else {}
        tokens |= {name: x for name, x in settings.items() if name.endswith("_token")}
    texts = {name: x.get("content") if isinstance(x, dict) else x for name, x in tokens.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}
