"""Starting servers on loopback, and clients that stream completions from them."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NamedTuple

from peers import KEEPING_MEMORY

MTF_SERVE = [sys.executable, "-m", "mtf_lib", "serve", "--mesh=batch:1"]


class Job(NamedTuple):
    prompt: list[int]
    new_tokens: int


class Reply(NamedTuple):
    text: str
    tokens: int
    first_token_seconds: float


@contextmanager
def started(command: Sequence[object]) -> Iterator[str]:
    """Runs a server that takes `--port`, and gives its address once it is healthy."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    arguments = [*map(str, command), "--port", str(port)]
    with subprocess.Popen(arguments, env=os.environ | KEEPING_MEMORY, **quiet) as process:
        try:
            while process.poll() is None:
                with suppress(urllib.error.URLError):
                    urllib.request.urlopen(f"{url}/health").close()
                    break
                time.sleep(0.2)
            else:
                sys.exit(f"This has failed: {' '.join(arguments)}")
            yield url
        finally:
            process.terminate()


def complete(url: str, job: Job, ignore_eos: bool = True) -> Reply:
    """Streams a greedy completion."""
    body = {"prompt": job.prompt, "max_tokens": job.new_tokens, "temperature": 0, "stream": True}
    body |= {"ignore_eos": ignore_eos, "stream_options": {"include_usage": True}}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    start = time.perf_counter()
    events, times = [], []
    with urllib.request.urlopen(request) as response:
        for line in response:
            if line.startswith(b"data: {"):
                events.append(json.loads(line.removeprefix(b"data: ")))
                times.append(time.perf_counter() - start)
    text = "".join(choice["text"] for event in events for choice in event["choices"])
    return Reply(text, events[-1]["usage"]["completion_tokens"], times[0])


def complete_all(url: str, jobs: Sequence[Job], clients: int) -> list[Reply]:
    """Each client takes the next job as soon as it has its last reply."""
    with ThreadPoolExecutor(clients) as threads:
        return list(threads.map(lambda job: complete(url, job), jobs))
