"""/v1/chat/completions."""

from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

from mtf_lib.data.chat.messages import ASSISTANT, Conversation, Message, as_messages
from mtf_lib.serving.answer import Answer, Choice, Json, Part
from mtf_lib.serving.bodies import ChatBody, unsupported
from mtf_lib.serving.errors import ApiError
from mtf_lib.serving.log_probs import TokenWriter
from mtf_lib.serving.served import Served, seed_of
from mtf_lib.serving.tool_calls import CallReader, call_form

_ROLES = "system", "developer", "user", ASSISTANT, "tool"

# What a chat template gets from the other fields of a request.
_OWN_VARIABLES = {"messages", "tools", "add_generation_prompt"}


def _for_template(call: Any, where: str) -> Json:
    """An earlier call with its arguments as an object. The API has them as a text of JSON."""
    try:
        function = call["function"]
        arguments = function.get("arguments") or {}
        # This parser limits the depth.
        arguments = from_json(arguments) if isinstance(arguments, str) else arguments
        return {**call, "function": {**function, "name": function["name"], "arguments": arguments}}
    except (ValueError, TypeError, KeyError, AttributeError):
        message = f"{where}: a call needs a function with a name, and arguments in JSON."
        raise ApiError(message, "messages") from None


def _messages(body: ChatBody) -> list[Message]:
    """A request's messages, checked, as chat templates expect them."""
    messages = as_messages(body.messages, "messages")
    for number, message in enumerate(messages, 1):
        where = f"messages, message {number}"
        if message["role"] not in _ROLES:
            raise ApiError(f"{where}: the role must be one of {', '.join(_ROLES)}.", "messages")
        if message["role"] == "developer":
            message["role"] = "system"
        calls = message.pop("tool_calls", [])
        if not isinstance(calls, list):
            raise ApiError(f"{where}: tool_calls must be a list.", "messages")
        if calls:
            message["tool_calls"] = [_for_template(call, where) for call in calls]
    return messages


def _tool_names(body: ChatBody) -> list[str]:
    """The names of the tools that the model may call."""
    if body.tool_choice not in ("auto", "none"):
        raise unsupported("tool_choice", "a tool_choice other than 'auto' or 'none'")
    if body.tool_choice == "none":
        return []
    if body.tools and not body.parallel_tool_calls:
        raise unsupported("parallel_tool_calls", "a limit of one call")
    names = []
    for tool in body.tools:
        function = tool.get("function")
        is_function = tool.get("type") == "function" and isinstance(function, dict)
        if not (function and is_function and isinstance(function.get("name"), str)):
            raise ApiError(
                "Each tool needs the type 'function', and a function with a name.", "tools"
            )
        if function.get("strict"):
            raise unsupported("tools", "a strict schema")
        names.append(function["name"])
    return names


class ChatCompletion(Answer):
    """The replies to a conversation."""

    id_prefix = "chatcmpl"
    kinds = "chat.completion", "chat.completion.chunk"
    body: ChatBody

    def __init__(self, served: Served, writer: TokenWriter, content: bytes) -> None:
        """Checks a request's body, and puts its messages through the chat template."""
        body = ChatBody.parse(content)
        served.check_name(body.model)
        served.check_count(body.n)
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        for name in body.chat_template_kwargs.keys() & _OWN_VARIABLES:
            raise ApiError(f"'{name}' is set by the server.", "chat_template_kwargs")
        run = served.run
        names = _tool_names(body)
        chat = run.chat(served.generation(body))
        variables = body.chat_template_kwargs | {"tools": body.tools if names else None}
        conversation = Conversation(_messages(body), "messages", variables)
        if served.may_be_too_long(len(content)):
            served.check_start_fits(run.chat_template.text(conversation), "messages")
        prompt = chat.prompt(conversation)
        asked = (
            body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        )
        requests = served.requests(
            prompt, chat.generation, range(body.n), "messages", (asked, None)
        )
        seed = seed_of(body)
        rivals = body.top_logprobs if body.logprobs else None
        choices = [Choice(request, body, seed, rivals=rivals) for request in requests]
        super().__init__(served.name, body, choices)
        self._writer = writer
        self._readers = []
        if names:
            form = run.built_once("call form", lambda: call_form(run.chat_template))
            self._readers = [CallReader(form, names) for _ in choices]

    def _content_and_calls(self, part: Part) -> tuple[str, list[Json]]:
        """What a part adds to a reply's content, and at its end the calls."""
        if not self._readers:
            return part.text, []
        reader = self._readers[part.number]
        content = reader.add(part.text)
        rest, calls = reader.finish() if part.finish_reason else ("", [])
        return content + rest, calls

    def _choice(self, part: Part, calls: list[Json]) -> Json:
        """The fields that a part has in a whole answer and in a chunk."""
        ends = self.choices[part.number].row.end_ids
        printed = [token for token in part.tokens if token.id not in ends]
        has_called = calls and part.finish_reason == "stop"
        return {
            "index": part.number,
            "logprobs": self._writer.for_chat(printed) if self.body.logprobs else None,
            "finish_reason": "tool_calls" if has_called else part.finish_reason,
            **self.token_ids(part),
        }

    def whole_choice(self, part: Part) -> Json:
        content, calls = self._content_and_calls(part)
        message: Json = {"role": ASSISTANT, "content": content, "refusal": None}
        if calls:
            message |= {"content": content or None, "tool_calls": calls}
        return self._choice(part, calls) | {"message": message}

    def streamed_choices(self, part: Part) -> Iterator[Json]:
        if part.is_first:
            opening = {"role": ASSISTANT, "content": ""}
            yield {"index": part.number, "delta": opening, "logprobs": None, "finish_reason": None}
        content, calls = self._content_and_calls(part)
        delta: Json = {"content": content} if content else {}
        if calls:
            delta["tool_calls"] = [{"index": n, **call} for n, call in enumerate(calls)]
        yield self._choice(part, calls) | {"delta": delta}
