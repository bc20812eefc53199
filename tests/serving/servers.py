"""Servers on loopback: in a thread of this process, or as `mtf serve`."""

import http.client
import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import urlsplit

import openai
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from mtf_lib.cli.arguments import build_parser
from mtf_lib.cli.common import chat_flags, configure, loaded_run
from mtf_lib.config.frozen import open_frozen_run
from mtf_lib.engine.choice import EngineSettings
from mtf_lib.jobs.serving_engine import ready_engine
from mtf_lib.serving.app import make_app
from mtf_lib.serving.guards import Guards
from mtf_lib.serving.listening import bound_socket, url_of
from mtf_lib.serving.served import Served
from mtf_lib.serving.worker import Worker
from tests.commands import Result, finish, wait_for


@dataclass
class Server:
    url: str
    served: Served | None = None
    key: str | None = None

    @property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0)

    def connect(self, path, body=None, headers=()):
        """Sends a request, and leaves its response unread. Any body but bytes becomes JSON."""
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=120)
        content = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        key = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        connection.request("GET" if body is None else "POST", path, content, key | dict(headers))
        return connection

    def ask(self, path, body=None, headers=()):
        """The status and the text."""
        connection = self.connect(path, body, headers)
        try:
            response = connection.getresponse()
            return Result(response.status, response.read().decode(), "")
        finally:
            connection.close()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ask("/metrics").out)
        samples = [x for family in families for x in family.samples if x.name == name]
        return sum(x.value for x in samples if labels.items() <= x.labels.items())


@contextmanager
def in_a_thread(run, *flags, guards=Guards(), slots=4, max_queue=8, length=128, draft=None, **more):
    """With few sizes of step, so that it starts quickly."""
    options = build_parser().parse_args(["serve", f"--model_dir={run}", "--mesh=batch:1", *flags])
    config = configure(options, chat_flags(options), str(run))
    with loaded_run(options, config) as loaded, bound_socket("127.0.0.1", 0) as bound:
        draft = draft and open_frozen_run("draft", str(draft))
        engine = ready_engine(loaded, EngineSettings(slots, length, chunk_size=24, **more), draft)
        with Worker(engine, max_queue) as worker:
            served = Served(loaded, worker, "tiny")
            server = uvicorn.Server(uvicorn.Config(make_app(served, guards), log_level="warning"))
            thread = threading.Thread(target=server.run, args=([bound],))
            thread.start()
            try:
                wait_for(lambda: server.started)
                yield Server(url_of(bound), served, guards.api_key)
            finally:
                server.should_exit = True
                thread.join()


def address_of(process):
    """That of a process of `mtf serve`, once it is ready."""
    url = process.stdout.readline().strip()
    assert url, finish(process).err
    return url
