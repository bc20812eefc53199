"""`mtf serve`."""

import os
import signal
from argparse import Namespace

from mtf_lib.cli.common import chat_flags, configure, loaded_run, trained_run
from mtf_lib.config.frozen import open_frozen_run
from mtf_lib.engine.choice import EngineSettings
from mtf_lib.jobs.serving_engine import ready_engine
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import SIGNALLED, UserError
from mtf_lib.system.extras import import_extra
from mtf_lib.system.progress import log

for _library in "pydantic", "prometheus_client", "starlette", "uvicorn":
    import_extra(_library, "serve", "`mtf serve`")

from mtf_lib.serving.app import make_app
from mtf_lib.serving.guards import Guards, is_loopback
from mtf_lib.serving.listening import bound_socket, listen, url_of
from mtf_lib.serving.served import Served
from mtf_lib.serving.worker import Worker

_USUAL_CONTEXT = 8192


def _guards(options: Namespace) -> Guards:
    """Who may use the server. Another machine may not, unless the flags say so."""
    key = os.environ.get("MTF_API_KEY") or None if options.api_key is None else options.api_key
    if key is not None and not (key.isascii() and key.isprintable() and key.split() == [key]):
        raise UserError("The API key must be ASCII, with no spaces, and not empty.")
    if key and options.no_api_key:
        raise UserError(
            "There is an API key, from --api_key or MTF_API_KEY, and also --no_api_key."
        )
    if not (key or options.no_api_key or is_loopback(options.host)):
        raise UserError(
            f"Other machines can reach --host {options.host}, so give --api_key. To let anyone "
            "use the model, give --no_api_key."
        )
    check_count("--max_body_bytes", options.max_body_bytes)
    return Guards(key, not options.no_api_key, options.max_body_bytes)


def _engine_settings(options: Namespace, max_length: int) -> EngineSettings:
    """The sizes that the flags ask for, for a model that reads `max_length` tokens."""
    length = options.context_length
    if length is None:
        length = min(max_length, _USUAL_CONTEXT)
    check_count("--context_length", length, most=max_length)
    sizes = options.cache_tokens, options.chunk_size, options.guesses
    return EngineSettings(options.batch_size, length, *sizes, fine_sizes=True)


def run(options: Namespace) -> int:
    """Serves a run until a signal comes. Its address goes to standard output once it is ready."""
    guards = _guards(options)
    check_count("--port", options.port, 0, 65_535)
    check_count("--max_queue", options.max_queue, least=0)
    check_count("--shutdown_timeout", options.shutdown_timeout, least=0)
    if options.max_new_tokens is not None:
        check_count("--max_new_tokens", options.max_new_tokens)
    if options.seed is not None:
        raise UserError("Each request gives its own seed, so leave --seed out.")
    model_dir = trained_run(options)
    config = configure(options, chat_flags(options), model_dir)
    model = config.any_model(config.vocabulary()).as_token_model("be served")
    settings = _engine_settings(options, model.max_length)
    recipe = config.recipe()
    draft = open_frozen_run("draft", options.draft, options.weights) if options.draft else None
    with bound_socket(options.host, options.port) as bound, loaded_run(options, config) as loaded:
        engine = ready_engine(loaded, settings, draft, recipe)
        name = options.name or os.path.basename(model_dir)
        url = url_of(bound)

        def on_ready() -> None:
            log.info("Ready: '%s', with %d tokens of context, at %s", name, engine.length, url)
            print(url, flush=True)

        with Worker(engine, options.max_queue) as worker:
            served = Served(loaded, worker, name, bool(options.name), options.max_new_tokens)
            stopped_by = listen(make_app(served, guards), bound, options.shutdown_timeout, on_ready)
    return SIGNALLED + stopped_by if stopped_by == signal.SIGINT else 0
