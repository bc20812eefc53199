import json
import signal
import socket
import threading

import pytest

from mtf_lib.serving import answer
from tests.commands import finish, mtf, wait_for
from tests.post_training.templates import says
from tests.serving.bad_requests import CHAT, COMPLETE, MALFORMED
from tests.serving.servers import Server, address_of

LONG = {"prompt": "a", "max_tokens": 500, "ignore_eos": True}


def test_each_bad_request_gets_its_status_and_names_its_field(server):
    for path, body, status, param in MALFORMED:
        found = server.ask(path, body)
        error = json.loads(found.out)["error"]
        assert (found.status, error["param"]) == (status, param), (str(body)[:80], error)
        assert error["type"] == "invalid_request_error" and len(error["message"]) < 400


def test_an_answer_has_a_limit_of_log_probabilities(server, monkeypatch):
    monkeypatch.setattr(answer, "MAX_SCORES", 59)
    body = {"prompt": [3] * 9, "n": 2, "max_tokens": 1, "logprobs": 2}
    assert [server.ask(COMPLETE, body | {"echo": x}).status for x in (False, True)] == [200, 400]


def test_a_body_as_editors_save_it_gives_the_same_answer(server):
    body = json.dumps({"prompt": "é", "seed": -(2**63)}, indent=1, ensure_ascii=False)
    forms = body.encode(), body.replace("\n", "\r\n").encode("utf-8-sig") + b"\r\n"
    plain, saved = (json.loads(server.ask(COMPLETE, x).out)["choices"] for x in forms)
    assert plain == saved


def test_a_body_of_unstated_length_is_cut_off_at_the_limit(server):
    connection = server.connect("/health")
    connection.getresponse().read()
    connection.request("POST", COMPLETE, iter([b" " * 2**20] * 4 + [b"{}"]))
    assert connection.getresponse().status == 413


@pytest.fixture
def paused(server, monkeypatch):
    """The engine takes no step until this event is set."""
    go_on = threading.Event()
    engine = server.served.worker.engine
    step = engine.step
    monkeypatch.setattr(engine, "step", lambda: go_on.wait() and step())
    yield go_on
    go_on.set()


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_clients_that_leave_free_their_slots(server, paused, stream):
    tokens, left = map(server.metric, ["mtf_read_tokens_total", "mtf_abandoned_requests_total"])
    connections = [server.connect(COMPLETE, LONG | {"n": 4, "stream": stream}) for _ in range(3)]
    wait_for(lambda: server.metric("mtf_waiting_texts") == 12)
    assert server.ask(COMPLETE, {"prompt": "a"}).status == 429
    assert server.ask("/health").status == 200
    for connection in connections:
        connection.close()
    wait_for(lambda: server.metric("mtf_abandoned_requests_total") == left + 3)
    paused.set()
    wait_for(lambda: not server.served.worker.engine.is_busy)
    assert server.metric("mtf_read_tokens_total") == tokens
    assert server.ask(COMPLETE, {"prompt": "a"}).status == 200


def test_a_failed_step_is_an_error_for_its_requests_alone(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(server.served.worker.engine._model, "read", lambda _: 1 / 0)
        assert server.ask(COMPLETE, {"prompt": "a"}).status == 500
        assert "server_error" in server.ask(COMPLETE, {"prompt": "a", "stream": True}).out
    assert server.ask(CHAT, {"messages": says("a"), "max_tokens": 1}).status == 200


def test_other_sites_pages_are_refused(server):
    assert server.ask("/v1/models", headers={"Origin": server.url}).status == 200
    assert server.ask("/v1/models", headers={"Host": "localhost:9"}).status == 200
    for headers in {"Origin": "https://other.example"}, {"Host": "other.example"}, {"Host": "["}:
        assert server.ask(COMPLETE, {"prompt": "a"}, headers).status == 403


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host=0.0.0.0"], "give --api_key"),
        (["--api_key="], "not empty"),
        (["--api_key=a", "--no_api_key"], "also --no_api_key"),
        (["--port=70000"], "--port must be"),
        (["--context_length=17"], "from 1 to 16"),
        (["--batch_size=0"], "batch_size must be"),
        (["--draft=nowhere"], "draft cannot be opened"),
        (["--port=0", "--guesses=2"], "need a --draft"),
    ],
)
def test_bad_flags_are_refused_before_anything_compiles(trained_run, flags, message):
    result = mtf("serve", f"--model_dir={trained_run}", "--mesh=batch:1", *flags)
    assert result.status == 2 and message in result.err and "Compiling" not in result.err


def test_a_port_that_is_taken_is_refused_at_once(trained_run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = mtf("serve", f"--model_dir={trained_run}", f"--port={taken.getsockname()[1]}")
    assert result.status == 2 and "Cannot listen" in result.err and "Mesh" not in result.err


def test_the_command_wants_its_key_and_finishes_its_requests_after_sigterm(chat_run, background):
    flags = "--port=0", "--name=mine", "--batch_size=1", "--chunk_size=2", "--max_new_tokens=900"
    process = background("serve", f"--model_dir={chat_run}", *flags, env={"MTF_API_KEY": "secret"})
    url = address_of(process)
    assert url.startswith("http://127.0.0.1:")
    for key in None, "wrong", "é":
        stranger = Server(url, key=key)
        assert [stranger.ask(x).status for x in ("/v1/models", "/metrics")] == [401, 401]
        assert [stranger.ask(x).status for x in ("/health", "/")] == [200, 200]
    server = Server(url, key="secret")
    assert server.ask(COMPLETE, {"prompt": "a", "model": "other"}).status == 404
    assert server.ask(COMPLETE, LONG | {"max_tokens": 901}).status == 400

    running = server.connect(COMPLETE, LONG | {"model": "mine", "n": 2})
    wait_for(lambda: server.metric("mtf_running_texts"), process)
    process.send_signal(signal.SIGTERM)
    assert json.load(running.getresponse())["usage"]["completion_tokens"] == 1000
    result = finish(process)
    assert result.status == 0 and "Compiling" not in result.err.partition("Ready")[2]
