"""Runs a workload in PyTorch, with its fused attention, on a GPU if there is one."""

from collections.abc import Callable

import torch
from torch.nn import functional
from workload import Workload, request, serve

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# (layer, query, key, value) -> the result. Each is [rows, heads, length, d_kv].
Attend = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def causal(_: int, *parts: torch.Tensor) -> torch.Tensor:
    return functional.scaled_dot_product_attention(*parts, is_causal=True, scale=1.0)


def dropless(w: Workload, p: dict, name: str, x: torch.Tensor) -> torch.Tensor:
    """Two experts for each token, by PyTorch's grouped product."""
    tokens = x.flatten(0, 1)
    with torch.autocast(DEVICE, enabled=False):
        gate, expert = (tokens.float() @ p[f"{name}/router/scores"]).sigmoid().topk(2)
    expert, order = expert.flatten().sort(stable=True)
    ends = (expert[:, None] <= torch.arange(w.experts, device=DEVICE)).sum(0, dtype=torch.int32)
    first, second = (p[f"{name}/experts/{part}"].bfloat16() for part in ("input", "output"))
    hidden = functional.grouped_mm(tokens.bfloat16()[order // 2], first, offs=ends).relu()
    y = functional.grouped_mm(hidden, second, offs=ends)[order.argsort()].unflatten(0, (-1, 2))
    return (y * (gate / gate.sum(-1, keepdim=True))[..., None]).sum(1).view_as(x)


def hidden_of(
    w: Workload, p: dict, ids: torch.Tensor, positions: torch.Tensor | slice, attend: Attend
) -> torch.Tensor:
    """What the output's product reads."""

    def norm(x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.rms_norm(x, [w.d_model], p[f"{name}/scale"], 1e-6)

    x = functional.embedding(ids, p["embedding"]) + p["decoder/positions"][positions]
    for layer in range(w.layers):
        name = f"decoder/block_{layer}/attention"
        y = norm(x, name)
        q, k, v = (
            (y @ p[f"{name}/{part}"]).unflatten(-1, (w.heads, w.d_kv)).transpose(1, 2)
            for part in ("query", "key", "value")
        )
        x = x + attend(layer, q, k, v).transpose(1, 2).flatten(2) @ p[f"{name}/output"]
        name = f"decoder/block_{layer}/feed_forward"
        if w.dropless:
            x = x + dropless(w, p, name, norm(x, name))
        else:
            x = x + (norm(x, name) @ p[f"{name}/input"]).relu() @ p[f"{name}/output"]
    return norm(x, "decoder") * w.d_model**-0.5


def loss_of(w: Workload, p: dict, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    logits = functional.linear(hidden_of(w, p, inputs, slice(None), causal), p["embedding"])
    return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def weights_of(w: Workload) -> dict[str, torch.Tensor]:
    values = {name: torch.from_numpy(w.weight(name)) for name in w.shapes}
    values |= {f"{name}/scale": torch.ones(w.d_model) for name in w.norms}
    return {name: x.to(DEVICE) for name, x in values.items()}


def train(compiled: bool, **sizes: object) -> None:
    w = Workload(**sizes)
    p = {name: x.requires_grad_() for name, x in weights_of(w).items()}
    optimizer = (
        torch.optim.Adafactor(p.values(), lr=0.01)
        if w.optimizer == "Adafactor"
        else torch.optim.AdamW(p.values(), lr=1e-4, weight_decay=0, fused=True)
    )
    batch = [torch.from_numpy(x).long().to(DEVICE) for x in (w.inputs(), w.targets())]
    forward = torch.compile(loss_of) if compiled else loss_of

    def one_step() -> float:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=w.dtype == "bfloat16"):
            loss = forward(w, p, *batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    serve(sum(x.numel() for x in p.values()), one_step)


@torch.no_grad()
def decode(compiled: bool, **sizes: object) -> None:
    """Greedily, with a cache of a fixed size. Compiled, a GPU runs each token as one graph."""
    w = Workload(**sizes)
    dtype = getattr(torch, w.dtype)
    p = {name: x.to(dtype) for name, x in weights_of(w).items()}
    shape = w.rows, w.heads, w.length, w.d_kv
    caches = [
        [torch.zeros(shape, dtype=dtype, device=DEVICE) for _ in "kv"] for _ in range(w.layers)
    ]
    places = torch.arange(w.length, device=DEVICE)
    for x in (places, *p.values(), *(x for pair in caches for x in pair)):
        torch._dynamo.mark_static_address(x)

    def next_token(ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        def attend(layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
            keys, values = caches[layer]
            keys[:, :, positions], values[:, :, positions] = k, v
            if len(positions) > 1:
                return causal(layer, q, k, v)
            seen = (places <= positions)[None]
            return functional.scaled_dot_product_attention(q, keys, values, seen, scale=1.0)

        last = hidden_of(w, p, ids, positions, attend)[:, -1:]
        return functional.linear(last, p["embedding"]).argmax(-1)

    step = torch.compile(next_token, mode="reduce-overhead") if compiled else next_token
    prompts = torch.from_numpy(w.prompts()).long().to(DEVICE)
    half = prompts.shape[1]

    def turn() -> list[list[int]]:
        tokens = [next_token(prompts, places[:half])]
        for place in range(half, 2 * half - 1):
            tokens.append(step(tokens[-1], places[place : place + 1].clone()).clone())
        return torch.cat(tokens, 1).tolist()

    serve(sum(x.numel() for x in p.values()), turn)


if __name__ == "__main__":
    asked = request()
    globals()[asked.pop("task")](**asked)
