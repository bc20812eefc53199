"""A program that renders chat templates: a line of JSON in, and a line of JSON out.

A template comes with a model, so it is a stranger's code. Jinja's sandbox keeps it from files and
from Python's insides, but not from looping for ever or filling the memory. So it runs in this
process, which the system ends at a limit. It imports nothing of ours, and so starts at once.
"""

import functools
import json
import resource
import signal
import sys
from contextlib import suppress
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

MAX_SECONDS = 5
MAX_BYTES = 2**30
MAX_CHARACTERS = 2**25


class _GenerationTag(Extension):
    """`{% generation %}`, whose body is put between the two texts of `generation_marks`."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        call = self.call_method("marked", [nodes.ContextReference()])
        return nodes.CallBlock(call, [], [], body).set_lineno(line)

    def marked(self, context: Any, caller: Any) -> str:
        """The rendered body of one such block, between the marks if there are any."""
        opens, closes = context.get("generation_marks", ("", ""))
        return opens + caller() + closes


class _Environment(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, in which reaching for Python's insides is an error and not an empty text."""

    def unsafe_undefined(self, obj: Any, attribute: str) -> jinja2.Undefined:
        if attribute.startswith("_"):
            raise SecurityError(f"it reaches outside its sandbox, for '{attribute}'")
        return super().unsafe_undefined(obj, attribute)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **more: Any) -> str:
    """The filter `tojson` as models were trained with it. Jinja's own escapes HTML, and sorts."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **more)


@functools.lru_cache(4)
def _compiled(source: str) -> jinja2.Template:
    """A template, in the same environment as `transformers` gives it."""
    environment = _Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    return environment.from_string(source)


def _answer(request: dict[str, Any]) -> dict[str, str]:
    """The `text` that a request's template gives for its variables, or else an `error`."""
    today = datetime.fromisoformat(request["date"])
    try:
        template = _compiled(request["source"])
        text = template.render({"strftime_now": today.strftime} | request["variables"])
    except jinja2.TemplateSyntaxError as error:
        return {"error": f"it is not Jinja, at line {error.lineno}: {error.message}"}
    except MemoryError:
        return {"error": f"it needs more than {MAX_BYTES >> 20:,} MiB of memory"}
    except RecursionError:
        return {"error": "it calls itself without end"}
    except Exception as error:  # A template may raise anything.
        return {"error": str(error)[:300]}
    if len(text) > MAX_CHARACTERS:
        return {"error": f"it gives more than {MAX_CHARACTERS:,} characters"}
    return {"text": text}


def main() -> None:
    """Answers each line of the standard input, until that ends."""
    with suppress(ValueError, OSError):  # The limit is lower already, or the system has none.
        resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for line in sys.stdin:
        # It counts the processor's time, so a busy machine does not set it off.
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
        print(json.dumps(_answer(json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
