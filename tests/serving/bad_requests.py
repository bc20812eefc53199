"""Requests that must be refused, each as (path, body, status, the field at fault)."""

from tests.post_training.templates import says

COMPLETE = "/v1/completions"
CHAT = "/v1/chat/completions"
_TOOL = {"type": "function", "function": {"name": "add"}}
_DEEP = "[" * 980 + "]" * 980


def _completion(param, **fields):
    return COMPLETE, {"prompt": "a"} | fields, 400, param


def _chat(param, **fields):
    return CHAT, {"messages": says("a")} | fields, 400, param


def _calling(call):
    return [*says("a"), {"role": "assistant", "tool_calls": call}]


MALFORMED = [
    *((COMPLETE, x, 400, None) for x in (b"", b"{", b"[]", b"null", b"\xff\xfe{}", b"[" * 10**5)),
    (COMPLETE, b'{"prompt": "\\ud800"}', 400, None),
    (COMPLETE, b'{"prompt": "a", "temperature": NaN}', 400, "temperature"),
    (COMPLETE, b'{"prompt": "a", "top_p": 1e999}', 400, "top_p"),
    (COMPLETE, b'{"prompt": "%s"}' % (b"a" * 2**22), 413, None),
    (COMPLETE, {}, 400, "prompt"),
    (COMPLETE, None, 405, None),
    ("/v1/embeddings", {}, 404, None),
    *(
        _completion("prompt", prompt=x)
        for x in (3, [], [[]], [1, "a"], [-1], [10**30], [399], [1.5], [True], {}, "a b " * 600)
    ),
    _completion("prompt", prompt="a b " * 10**6),
    _completion("n", n=0),
    _completion("n", n=13),
    _completion("n", prompt=["a"] * 7, n=2),
    *(_completion("max_tokens", max_tokens=x) for x in (-1, "2", 513, 10**30)),
    _completion("temperature", temperature=-1),
    _completion("top_p", top_p=1.5),
    _completion("seed", seed=2**64),
    _completion("stop", stop=[1]),
    _completion("stop", stop="a" * 257),
    _completion("logprobs", logprobs=21),
    _completion("stream", stream="yes"),
    _completion("suffix", suffix="end"),
    _completion("best_of", best_of=2),
    _completion("logit_bias", logit_bias={"3": 1}),
    _completion("frequency_penalty", frequency_penalty=1),
    _completion("temperture", temperture=0),
    _completion("messages", messages=[]),
    *(_chat("messages", messages=x) for x in ([], "a", [3], [{"role": "king", "content": "a"}])),
    *(_chat("messages", messages=_calling(x)) for x in (3, [3], [{}], [{"function": {}}])),
    *(_chat("messages", messages=says("a b " * n)) for n in (600, 10**6)),
    _chat("messages", messages=_calling([{"function": {"name": "a", "arguments": _DEEP}}])),
    _chat(None, messages=[{"role": "user"}]),
    _chat(None, messages=[{"role": "user", "content": [{"type": "image_url"}]}]),
    _chat("response_format", response_format={"type": "json_object"}),
    _chat("tool_choice", tools=[_TOOL], tool_choice="required"),
    _chat("tools", tools=[{"type": "function"}]),
    _chat("tools", tools=[{"type": "function", "function": {"name": "add", "strict": True}}]),
    _chat("top_logprobs", top_logprobs=2),
    ("/inside", {"view": "all", "prompt_token_ids": [3]}, 400, "view"),
    ("/inside", {"view": "beam", "prompt_token_ids": [10**6]}, 400, "prompt_token_ids"),
]
