"""Times mtf_lib beside its peers, in turn, and checks that they compute the same. For Linux."""

import argparse
import math
import operator
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, replace
from functools import partial

import launches
from peers import Peers, Timing, in_turn
from workload import Workload

OURS, T5 = "mtf_lib", "google-t5/t5-small"
TRAINERS = {
    OURS: (OURS, {}),
    "upstream": ("upstream", {}),
    "PyTorch": ("torch", {"compiled": False}),
    "torch.compile": ("torch", {"compiled": True}),
    "plain JAX": ("jax", {}),
}
FOR_A_GPU = Workload(vocab=50304, length=1024, dtype="bfloat16", optimizer="AdamW")
BILLION = replace(FOR_A_GPU, layers=18, d_model=2048, heads=16, d_kv=128, d_ff=8192)
SPARSE = replace(FOR_A_GPU, d_model=1024, heads=8, d_kv=128, d_ff=2048, experts=16, dropless=True)
TRAINED_ON_A_GPU = {
    "gpu_gpt2": replace(FOR_A_GPU, layers=12, d_model=768, heads=12, d_ff=3072, rows=16),
    "gpu_billion": replace(BILLION, rows=4),
    "gpu_experts": replace(SPARSE, rows=16),
}
DECODED_ON_A_GPU = {f"gpu_decode_{n}": replace(BILLION, rows=n, length=512) for n in (1, 32)}
SENTENCES = [
    "The museum opens at nine, and the first guided tour leaves half an hour later.",
    "We could not find the keys.",
    "After three weeks of rain the river rose above its banks and flooded the lower town.",
    "She teaches mathematics at a small school in the mountains.",
    "Prices have risen faster than wages, so many families are spending less on holidays.",
    "Please close the window before you leave.",
    "The committee will publish its report in March, once all the witnesses have been heard.",
    "My neighbour repairs old bicycles and gives them to children.",
]
PROMPTS = [f"translate English to {x}: {text}" for x in ("German", "French") for text in SENTENCES]


def check_alike(timings: Mapping[str, Timing], alike: Callable[[object, object], bool]) -> None:
    for name, timing in timings.items():
        if not alike(timing.results[0], timings[OURS].results[0]):
            sys.exit(f"{name} gave {timing.results[0]}, and {OURS} {timings[OURS].results[0]}.")


def ratios(timings: Mapping[str, Timing], more: Callable[[Timing], str] | None = None) -> list[str]:
    return [
        f"{name:14} {timing!s:28} {timing.median / timings[OURS].median:6.2f}x"
        + (more(timing) if more else "")
        for name, timing in timings.items()
    ]


def training(
    peers: Peers, steps: int, w: Workload, *names: str, trainers: Mapping = TRAINERS
) -> Iterator[str]:
    workers = {
        name: peers.start(trainers[name][0], task="train", **trainers[name][1], **asdict(w))
        for name in (OURS, *names)
    }
    if "plain JAX" in names:
        workers["limit"] = peers.start("jax", task="multiply", dtype=w.dtype)
    timings = in_turn(workers, steps, warm_up=3)
    limit = timings.pop("limit", None)
    # Upstream's loss includes the experts' balance, and a router's jitter is each one's own.
    tolerance = 1e-4 if w.dtype == "float32" and not w.experts else 1e-2
    check_alike(timings, lambda a, b: math.isclose(a, b, rel_tol=tolerance))
    yield f"{workers[OURS].parameters:,} parameters, {w.flops / 1e9:.0f} GFLOP a step"
    yield from ratios(
        timings,
        lambda x: (
            f"  {w.flops / x.median / 1e9:8,.0f} GFLOP/s  peak {x.peak / 1e6:6,.0f} MB"
            f" ({x.mapped / 1e6:,.0f} mapped from files)"
            f"  loss {x.results[0]:.4f} to {x.results[-1]:.4f}"
        ),
    )
    if limit:
        rate = limit.results[0] / limit.median
        share = w.flops / timings[OURS].median / rate
        yield f"A large product runs at {rate / 1e9:.0f} GFLOP/s, and {OURS} at {share:.0%} of it."


def training_on_a_gpu(name: str, peers: Peers, steps: int) -> Iterator[str]:
    kept = {OURS: ("program", {"path": f"{peers.programs}/timed/{name}.json"})}
    trainers = TRAINERS | (kept if peers.programs else {})
    return training(peers, steps, TRAINED_ON_A_GPU[name], "torch.compile", trainers=trainers)


def decoding_on_a_gpu(name: str, peers: Peers, steps: int) -> Iterator[str]:
    if not peers.programs:
        sys.exit(f"The row {name} needs --programs.")
    w = DECODED_ON_A_GPU[name]
    asked = {"task": "decode", **asdict(w)}
    workers = {
        OURS: peers.start("program", path=f"{peers.programs}/timed/{name}.json", **asked),
        "torch.compile": peers.start("torch", compiled=True, **asked),
    }
    timings = in_turn(workers, -(-steps // 4), warm_up=2)
    ours, theirs = (x.results[0] for x in timings.values())
    # In bfloat16 rounding may settle a near tie, after which two texts go their own ways.
    alike = sum(a[:4] == b[:4] for a, b in zip(ours, theirs, strict=True))
    if alike < w.rows / 2:
        sys.exit(f"Only {alike} of {w.rows} texts begin alike.")
    equal = sum(map(operator.eq, ours, theirs))
    yield f"{alike} of {w.rows} texts begin alike, and {equal} are equal"
    yield from ratios(
        timings, lambda x: f"  {sum(map(len, x.results[0])) / x.median:,.0f} tokens/s"
    )


def decoding(peers: Peers, rounds: int) -> Iterator[str]:
    w = Workload(length=512)
    workers = {name: peers.start(name, task="decode", **asdict(w)) for name in (OURS, "upstream")}
    timings = in_turn(workers, rounds, warm_up=1)
    check_alike(timings, list.__eq__)
    yield from ratios(timings)


def translating(peers: Peers, rounds: int) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        importing = ["import", f"--from={T5}", f"--model_dir={folder}"]
        subprocess.run([sys.executable, "-m", OURS, *importing], check=True)
        for beams, rows in (1, 1), (1, 16), (4, 1), (4, 16):
            asked = {"task": "translate", "prompts": PROMPTS, "max_new_tokens": 64}
            asked |= {"batch_size": rows, "beam_size": beams}
            workers = {
                OURS: peers.start(OURS, model_dir=folder, **asked),
                "transformers": peers.start("transformers", name=T5, **asked),
            }
            timings = in_turn(workers, rounds, warm_up=1)
            check_alike(timings, list.__eq__)
            yield f"A beam of {beams}, in batches of {rows}:"
            yield from ratios(timings)


def building(peers: Peers) -> Iterator[str]:
    asked = {"mesh": "batch:16,model:4", "layout": "batch:batch,heads:model,d_ff:model,vocab:model"}
    workers = {x: peers.start(x, task="build_for", rows=16, **asked) for x in (OURS, "upstream")}
    yield from ratios(in_turn(workers, 1, warm_up=0))


ROWS: dict[str, Callable[[Peers, int], Iterator[str]]] = {
    "float32": lambda peers, n: training(peers, n, Workload(), *list(TRAINERS)[1:]),
    "bfloat16": lambda peers, n: training(
        peers, n, Workload(dtype="bfloat16"), "upstream", "plain JAX"
    ),
    "experts": lambda peers, n: training(peers, n, Workload(experts=32), "upstream"),
    "decode": lambda peers, n: decoding(peers, -(-n // 4)),
    "t5": lambda peers, n: translating(peers, -(-n // 8)),
    "build": lambda peers, n: building(peers),
    "launch": lambda peers, n: launches.first_step(-(-n // 8)),
    "depth": lambda peers, n: launches.depth(-(-n // 8)),
    "input": lambda peers, n: launches.input_wait(n),
    "scaling": lambda peers, n: launches.scaling(-(-n // 8)),
}
GPU_ROWS = {name: partial(training_on_a_gpu, name) for name in TRAINED_ON_A_GPU}
GPU_ROWS |= {name: partial(decoding_on_a_gpu, name) for name in DECODED_ON_A_GPU}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    known = ROWS | GPU_ROWS
    about = f"of {', '.join(known)}, or gpu for all that begin so (default: the others)"
    add("rows", nargs="*", metavar="ROW", help=about)
    add("--steps", type=int, default=20, help="to time; longer jobs take a share of this many")
    add("--python", action="append", default=[], metavar="PEER=PATH", help="use one that exists")
    add("--base", default=sys.executable, help="the Python, up to 3.11, that environments copy")
    add("--plain_allocator", action="store_true", help="deny the peers our settings for glibc")
    add("--programs", metavar="DIR", help="gpu: run those of record.py, and need no TensorFlow")
    options = parser.parse_args()
    rows = [y for x in options.rows or ROWS for y in (GPU_ROWS if x == "gpu" else [x])]
    if unknown := set(rows) - known.keys():
        parser.error(f"there is no row {min(unknown)}")
    pythons = dict(x.split("=", 1) for x in options.python)
    peers = Peers(pythons, options.base, not options.plain_allocator, options.programs)
    print("Times are medians, with quartiles. A ratio is that time over mtf_lib's.")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workers share a GPU.
    for row in rows:
        print(f"\n{row}", flush=True)
        for line in known[row](peers, options.steps):
            print(f"  {line}", flush=True)


if __name__ == "__main__":
    main()
