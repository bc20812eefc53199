"""Finding the calls of tools in a reply, in the form in which the chat template writes them."""

import json
import re
import secrets
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from mtf_lib.data.chat.messages import ASSISTANT, Conversation, Message
from mtf_lib.data.chat.template import PROBE, PROBE_MESSAGE, ChatTemplate
from mtf_lib.data.token_ids import shared_start
from mtf_lib.serving.errors import ApiError

_NAME = "probe_tool"
_ARGUMENTS = {"probe_argument": 1}
_TOOL = {
    "type": "function",
    "function": {
        "name": _NAME,
        "description": "A tool.",
        "parameters": {"type": "object", "properties": {}, "required": []},
    },
}


def _new_call(name: str, arguments: Any) -> dict[str, Any]:
    """A call as the API gives it. Mistral's templates insist on an id of nine characters."""
    function = {"name": name, "arguments": arguments}
    return {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON.")


@dataclass(frozen=True)
class CallForm:
    """The texts around calls, each of which is a JSON object with a name and arguments.

    With no `opening`, a reply is either calls from its start, or has none.
    """

    opening: str = "<tool_call>"
    closing: str = "</tool_call>"

    def parse(self, text: str, names: Collection[str]) -> list[dict[str, Any]]:
        """The calls that `text` is made of. None, unless it is all calls of those `names`."""
        marks = "|".join(re.escape(x) for x in (self.opening, self.closing) if x)
        between = re.compile(rf"(?:{marks or ' '}|[\s,;\[\]])*")
        decoder = json.JSONDecoder(parse_constant=_refuse_constant)
        calls = []
        place = 0
        while (place := between.match(text, place).end()) < len(text):  # type: ignore[union-attr]
            try:
                call, place = decoder.raw_decode(text, place)
                name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
                written = json.dumps(arguments, ensure_ascii=False)
            except (ValueError, TypeError, KeyError, RecursionError):
                return []
            if not (isinstance(name, str) and name in names and isinstance(arguments, dict)):
                return []
            calls.append(_new_call(name, written))
        return calls

    def start_in(self, text: str) -> int:
        """Where calls may begin in a reply so far, with the white space before them."""
        if not self.opening:
            return 0 if text.lstrip()[:1] in "{[" else len(text)
        start = text.find(self.opening)
        if start < 0:
            begun = (n for n in range(len(self.opening), 0, -1) if text.endswith(self.opening[:n]))
            start = len(text) - next(begun, 0)
        return len(text[:start].rstrip())


def call_form(template: ChatTemplate) -> CallForm:
    """The form of a model's calls, found by having its template write one."""
    question: Message = {"role": "user", "content": "Why?"}

    def text(*messages: Message, tools: Any = (_TOOL,)) -> str:
        variables = {"tools": list(tools) or None}
        return template.text(Conversation([question, *messages], "With a tool", variables))

    if text() == text(tools=()):
        raise ApiError("This model's chat template has no place for tools.", "tools")
    plain = text(PROBE_MESSAGE)
    calling = text({"role": ASSISTANT, "content": "", "tool_calls": [_new_call(_NAME, _ARGUMENTS)]})
    before, _, after = plain.partition(PROBE)
    written = calling[len(shared_start(before, calling)) :].removesuffix(after)
    if _NAME not in written:  # It lists tools and never writes a call, so the usual form must do.
        return CallForm()
    # A reply's text lacks the special tokens.
    written = template.vocabulary.decode(template.vocabulary.encode(written))
    opening = written.partition("{")[0].rstrip("[ \n").strip()
    form = CallForm(opening, written.rpartition("}")[2].lstrip("] \n").strip())
    calls = form.parse(written, [_NAME])
    if [call["function"]["arguments"] for call in calls] != [json.dumps(_ARGUMENTS)]:
        message = "This model's template does not write calls as JSON, so they cannot be read."
        raise ApiError(message, "tools", "unsupported_parameter")
    return form


class CallReader:
    """Parts a growing reply into its content, and the calls that end it."""

    def __init__(self, form: CallForm, names: Collection[str]) -> None:
        self._form = form
        self._names = names
        # Text that may yet turn out to begin a call.
        self._held = ""
        self._may_call = True
        # The pieces from the first call's start on. Joining them at each token would be quadratic.
        self._call_pieces: list[str] = []

    def add(self, text: str) -> str:
        """Takes more of the reply, and gives what is then known to be content."""
        if self._call_pieces:
            self._call_pieces.append(text)
            return ""
        self._held += text
        start = self._form.start_in(self._held) if self._may_call else len(self._held)
        content, self._held = self._held[:start], self._held[start:]
        self._may_call = bool(self._form.opening) or (self._may_call and not content)
        stripped = self._held.lstrip()
        call_has_begun = bool(stripped) and stripped.startswith(self._form.opening)
        if call_has_begun:
            self._call_pieces.append(self._held)
            self._held = ""
        return content

    def finish(self) -> tuple[str, list[dict[str, Any]]]:
        """The rest of the content, and the calls. What is no valid call stays content."""
        rest = self._held + "".join(self._call_pieces)
        calls = self._form.parse(rest, self._names)
        return "" if calls else rest, calls
