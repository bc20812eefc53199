"""Chat templates with the habits of five families, and a tiny model with their special tokens."""

from tokenizers import Tokenizer

from tests.exchange.tokenizer_folders import model_folder, update_json

# It has a system message of its own.
SMOL = """\
{% if messages[0].role != 'system' %}<|im_start|>system
Be brief.<|im_end|>
{% endif %}
{% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""

# It writes the start token and the date, trims each message, and gives a call as JSON.
LLAMA = """\
{%- macro header(role) %}<|start_header_id|>{{ role }}<|end_header_id|>{{ '\\n\\n' }}{% endmacro %}
{{- bos_token + header('system') + 'Year: ' + strftime_now('%Y') }}
{%- if tools %}{{ ' Tools: ' + tools | tojson(indent=1) }}{% endif %}<|eot_id|>
{%- for message in messages %}
    {{- header('ipython' if message.role == 'tool' else message.role) }}
    {%- if message.tool_calls %}{{ message.tool_calls[0].function | tojson }}
    {%- else %}{{ message.content | trim }}{% endif %}<|eot_id|>
{%- endfor %}
{%- if add_generation_prompt %}{{ header('assistant') }}{% endif %}"""

# It drops the reasoning before the last question, and writes an empty one in the last reply.
QWEN = """\
{%- set last = namespace(question=0) %}
{%- for message in messages %}
    {%- if message.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}
{%- endfor %}
{%- if tools %}<|im_start|>system{{ '\\n' + tools | tojson }}<|im_end|>{{ '\\n' }}{% endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + ('user' if message.role == 'tool' else message.role) + '\\n' }}
    {%- if message.role == 'assistant' %}
        {%- set parts = message.content.split('</think>') %}
        {%- set thought = parts[0].split('<think>')[-1].strip() if parts | length > 1 else '' %}
        {%- if loop.index0 > last.question and (loop.last or thought) %}
            {{- '<think>\\n' + thought + '\\n</think>\\n\\n' }}
        {%- endif %}
        {{- parts[-1].lstrip() }}
        {%- for call in message.tool_calls or [] %}<call>{{ call.function | tojson }}</call>
        {%- endfor %}
    {%- elif message.role == 'tool' %}<result>{{ message.content }}</result>
    {%- else %}{{ message.content }}{% endif %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}
    {%- if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}
{%- endif %}"""

# It calls the assistant 'model', puts the system message in the first turn, and insists on turns.
GEMMA = """\
{{- bos_token }}
{%- set has_system = messages[0].role == 'system' %}
{%- for message in messages[has_system | int:] %}
    {%- if (message.role == 'user') != (loop.index0 is even) %}
        {{- raise_exception('Roles must take turns') }}
    {%- endif %}
    {{- '<start_of_turn>' + ('user' if message.role == 'user' else 'model') + '\\n' }}
    {%- if has_system and loop.first %}{{ messages[0].content + '\\n\\n' }}{% endif %}
    {{- message.content | trim + '<end_of_turn>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"""

# It opens a reply with nothing, and has the system message only in a last question.
MISTRAL = """\
{{- bos_token }}
{%- set has_system = messages[0].role == 'system' %}
{%- for message in messages[has_system | int:] %}
    {%- if message.role == 'user' %}[INST]{{ ' ' }}
        {%- if has_system and loop.last %}{{ messages[0].content + '\\n\\n' }}{% endif %}
        {{- message.content }}[/INST]
    {%- else %}{{ ' ' + message.content | trim + eos_token }}{% endif %}
{%- endfor %}"""

TEMPLATES = {"smol": SMOL, "llama": LLAMA, "qwen": QWEN, "gemma": GEMMA, "mistral": MISTRAL}
TURN_ENDS = {"smol": "<|im_end|>", "llama": "<|eot_id|>", "qwen": "<|im_end|>"}
TURN_ENDS |= {"gemma": "<end_of_turn>", "mistral": "</s>"}
_SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<start_of_turn>", "<end_of_turn>"]
_SPECIAL += ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "[INST]", "[/INST]"]


def chat_model(folder, template=SMOL, eos="</s>"):
    """Writes a Llama of one layer in Hugging Face's format, with that chat template."""
    model_folder(folder, "metaspace", "tokenizer_json")
    other = model_folder(folder.with_name(f"{folder.name}_bytes"), "byte_level", "tokenizer_json")
    tokenizer = Tokenizer.from_file(str(other / "tokenizer.json"))
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"bos_token": "<s>", "eos_token": eos, "pad_token": "<|endoftext|>", "unk_token": None}
    update_json(folder / "tokenizer_config.json", chat_template=template, **names)
    ids = {f"{x}_token_id": tokenizer.token_to_id(names[f"{x}_token"]) for x in ("bos", "eos")}
    update_json(folder / "config.json", architectures=["LlamaForCausalLM"])
    update_json(folder / "config.json", max_position_embeddings=1024, **ids)
    return folder


def says(*texts, system=None):
    """The messages of a user and an assistant who take turns."""
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return [{"role": "system", "content": system}, *messages] if system else messages
