"""Long runs, and lm-evaluation-harness as a client."""

import random
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.commands import wait_for
from tests.post_training.templates import says
from tests.serving.bad_requests import CHAT, COMPLETE, MALFORMED
from tests.serving.servers import Server, address_of

pytestmark = pytest.mark.slow
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    7,
    0.5,
    1e-45,
    1e300,
    2**70,
    "",
    "\x00",
    "é",
    [],
    [""],
    [[3]],
    {},
]
FIELDS = "prompt messages n max_tokens temperature top_p top_k seed stop stream echo logprobs tools"
FIELDS += " tool_choice top_logprobs stream_options chat_template_kwargs model best_of logit_bias"


def one_request(server, seed):
    """The status of a good, spoiled, malformed or abandoned request."""
    draw = random.Random(seed)
    text = "".join(draw.choices("ab é世<>\n", k=draw.choice([0, 5, 40, 150])))
    body = {
        "max_tokens": draw.randint(1, 24),
        "stream": draw.random() < 0.5,
        "n": draw.randint(1, 2),
    }
    body |= {"temperature": draw.choice([0, 1]), "top_p": draw.choice([0.5, 1]), "stop": "ab"}
    path, more = draw.choice(
        [
            (COMPLETE, {"prompt": text, "echo": draw.random() < 0.5, "logprobs": 5}),
            (CHAT, {"messages": says(text), "logprobs": True}),
        ]
    )
    body |= more
    kind = draw.choice(["good", "good", "spoiled", "spoiled", "malformed", "abandoned", "cut off"])
    if kind == "spoiled":
        body[draw.choice(FIELDS.split())] = draw.choice(ODD_VALUES)
    elif kind == "malformed":
        path, body, *_ = draw.choice(MALFORMED)
    elif kind == "cut off":
        server.connect(path, b'{"prom', {"Content-Length": "99"}).close()
        return kind
    elif kind == "abandoned":
        connection = server.connect(path, body | {"max_tokens": 200, "stream": seed % 2 == 0})
        if seed % 2 == 0:
            connection.getresponse().read(1)
        connection.close()
        return kind
    found = server.ask(path, body)
    assert "server_error" not in found.out
    return found.status


def test_two_thousand_requests_leave_memory_flat_and_compile_nothing(
    chat_run, tool_template, background
):
    flags = "--port=0", "--batch_size=4", "--max_queue=8", "--context_length=512", tool_template
    process = background("serve", f"--model_dir={chat_run}", *flags, env={"JAX_LOG_COMPILES": "1"})
    with ThreadPoolExecutor(9) as threads:
        log = threads.submit(process.stderr.read)
        try:
            server = Server(address_of(process))
            statuses, sizes = Counter(), []
            for first in range(0, 2000, 500):
                statuses.update(threads.map(one_request, [server] * 500, range(first, first + 500)))
                sizes.append(server.metric("process_resident_memory_bytes") / 2**20)
            wait_for(
                lambda: server.metric("mtf_running_texts") + server.metric("mtf_waiting_texts") == 0
            )
        finally:
            process.send_signal(signal.SIGTERM)
    print(statuses, sizes)
    assert statuses.keys() <= {200, 400, 404, 405, 413, 429, "abandoned", "cut off"}
    assert statuses[200] > 300 and statuses[400] > 300 and statuses[413]
    assert sizes[-1] - sizes[0] < 24
    before, _, after = log.result().partition("Ready")
    assert "XLA compilation" in before and len(after.splitlines()) == 1, after[:2000]
    assert process.wait() == 0


def test_the_harness_gets_from_the_server_what_it_gets_from_the_run(server, chat_run, chat_folder):
    pytest.importorskip("lm_eval")
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    import mtf_lib

    def asked(kind, *arguments):
        return [Instance(kind, {}, x, n) for n, x in enumerate(arguments)]

    pairs = asked("loglikelihood", ("the cat", " sat"), ("a", " b c d e"), ("one two", " three"))
    prompts = asked("generate_until", *[(x, {"until": ["e"], "max_gen_toks": 9}) for x in "ab"])
    texts = asked("loglikelihood_rolling", ("the cat sat on the mat",))
    client = LocalCompletionsAPI(
        f"{server.url}/v1/completions",
        "huggingface",
        model=str(chat_folder),
        batch_size=2,
        max_length=512,
    )
    with mtf_lib.harness_model(chat_run, mesh="batch:1") as own:
        for found, expected in zip(
            client.loglikelihood(pairs), own.loglikelihood(pairs), strict=True
        ):
            assert found == (pytest.approx(expected[0], abs=1e-4), expected[1])
        assert client.loglikelihood_rolling(texts) == pytest.approx(
            own.loglikelihood_rolling(texts)
        )
        assert client.generate_until(prompts) == own.generate_until(prompts)
