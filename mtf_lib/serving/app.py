"""The routes of the server."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from importlib import resources
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from mtf_lib.data.chat.sources import DEFAULT, templates_of
from mtf_lib.serving.answer import Answer
from mtf_lib.serving.chat import ChatCompletion
from mtf_lib.serving.completions import Completion
from mtf_lib.serving.errors import ApiError
from mtf_lib.serving.guards import CLIENT_LEFT, Guards
from mtf_lib.serving.inside import Inside
from mtf_lib.serving.log_probs import TokenWriter
from mtf_lib.serving.metrics import Metrics
from mtf_lib.serving.served import Served
from mtf_lib.system.errors import JobError, UserError
from mtf_lib.system.progress import log
from mtf_lib.tools.inside_page import STYLE

Endpoint = Callable[[Request], Awaitable[Response]]

# The page loads nothing from elsewhere, and no markup that reached it could run a script.
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


def _page_file(path: str, name: str, media_type: str, before: str = "") -> Route:
    """The route of one of the page's files, which hold nothing of the model and so need no key."""
    content = before + resources.files("mtf_lib.serving").joinpath(name).read_text("utf-8")

    async def endpoint(_: Request) -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    return Route(path, endpoint)


async def _events(answer: Answer) -> AsyncIterator[str]:
    """An answer's chunks as server-sent events."""
    try:
        async for chunk in answer.chunks():
            yield f"data: {json.dumps(chunk)}\n\n"
    except ApiError as error:
        yield f"data: {json.dumps(error.body)}\n\n"
    yield "data: [DONE]\n\n"


def _json_response(content: Any) -> Response:
    """A response in ASCII, which can hold any text that a model has written."""
    return Response(json.dumps(content), media_type="application/json")


async def _routing_error(request: Request, error: Any) -> Response:
    """The response to a path or a method that the server lacks."""
    message = f"{error.detail}: {request.method} {request.scope['path'][:200]!a}."
    response = ApiError(message, status=error.status_code).response()
    response.headers.update(error.headers or {})
    return response


class Endpoints:
    """Answers requests for a served model."""

    def __init__(self, served: Served, guards: Guards) -> None:
        self._served = served
        self._guards = guards
        self._metrics = Metrics(served.worker.engine)
        self._writer = TokenWriter(served.run.vocabulary)
        self._inside = Inside(served)
        # The requests whose bodies are being read or tokenized.
        self._arriving = 0
        # The event loop keeps only weak references to its tasks.
        self._watchers: set[asyncio.Task[None]] = set()

    def guarded(self, endpoint: Endpoint) -> Endpoint:
        """An endpoint that checks its client first, turns errors into responses, and is counted."""

        async def respond(request: Request) -> Response:
            try:
                self._guards.check_client(request)
                response = await endpoint(request)
            except UserError as error:
                response = ApiError(str(error)).response()
            except ApiError as error:
                response = error.response()
            except JobError as error:
                log.error("Error: %s", error)
                response = ApiError(str(error), status=500).response()
            self._metrics.requests.labels(response.status_code).inc()
            return response

        return respond

    async def _on_body(self, request: Request, read: Callable[[bytes], Any]) -> Any:
        """What `read` makes of a request's body, in a thread. Only so many are held at once."""
        self._served.worker.check_room(1)
        # An answer that its client does not read has a watcher still, and holds its memory.
        if self._arriving + len(self._watchers) >= self._served.worker.capacity:
            raise ApiError("Too many requests are open.", code="queue_full", status=429)
        self._arriving += 1
        try:
            return await run_in_threadpool(read, await self._guards.body(request))
        finally:
            self._arriving -= 1

    async def _until_closed(self, request: Request, answer: Answer, start: float) -> None:
        """Waits until the response is sent or the client has left, and then frees the rows."""
        try:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            self._metrics.note(answer, start, time.monotonic())
        finally:
            answer.cancel()

    async def _generate(
        self, request: Request, kind: type[Completion | ChatCompletion]
    ) -> Response:
        start = time.monotonic()
        answer = await self._on_body(request, lambda body: kind(self._served, self._writer, body))
        answer.listen()
        self._served.worker.submit([choice.row for choice in answer.choices])
        watcher = asyncio.create_task(self._until_closed(request, answer, start))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        if answer.body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(_events(answer), 200, headers, "text/event-stream")
        parts = [part async for part in answer.parts()]
        if watcher.done():
            return Response(status_code=CLIENT_LEFT)
        return await run_in_threadpool(lambda: _json_response(answer.whole(parts)))

    async def complete(self, request: Request) -> Response:
        return await self._generate(request, Completion)

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, ChatCompletion)

    async def inside(self, request: Request) -> Response:
        return HTMLResponse(await self._on_body(request, self._inside), headers=_PAGE_HEADERS)

    def _card(self) -> dict[str, Any]:
        """The model's description. The last three fields are not in OpenAI's."""
        served = self._served
        has_template = DEFAULT in templates_of(served.run.vocabulary)
        return {
            "id": served.name,
            "object": "model",
            "created": served.created,
            "owned_by": "mtf_lib",
            "max_model_len": served.context_length,
            "max_new_tokens": served.max_new_tokens or served.context_length,
            "chats": has_template and served.model.example_format.continues_prompt,
        }

    async def models(self, _: Request) -> Response:
        return _json_response({"object": "list", "data": [self._card()]})

    async def model(self, request: Request) -> Response:
        if request.path_params["name"] != self._served.name:
            raise ApiError("There is no such model.", "model", "model_not_found", 404)
        return _json_response(self._card())

    async def metrics(self, _: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def health(self, _: Request) -> Response:
        if self._served.worker.is_alive:
            return JSONResponse({"status": "ok"})
        return JSONResponse({"status": "stopped"}, 503)


def make_app(served: Served, guards: Guards) -> Starlette:
    """The ASGI application."""
    endpoints = Endpoints(served, guards)
    guarded = endpoints.guarded
    routes = [
        Route("/v1/completions", guarded(endpoints.complete), methods=["POST"]),
        Route("/v1/chat/completions", guarded(endpoints.chat), methods=["POST"]),
        Route("/v1/models", guarded(endpoints.models)),
        Route("/v1/models/{name:path}", guarded(endpoints.model)),
        Route("/metrics", guarded(endpoints.metrics)),
        Route("/health", endpoints.health),
        Route("/inside", guarded(endpoints.inside), methods=["POST"]),
        _page_file("/", "page.html", "text/html"),
        _page_file("/page.js", "page.js", "text/javascript"),
        _page_file("/page.css", "page.css", "text/css", before=STYLE),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _routing_error})
