"""Times steps of SFT and DPO, and rounds of GRPO, in turn with TRL. It needs the extra [peers]."""

import argparse
import sys
import tempfile

from peers import Peers, in_turn
from post_training_jobs import BATCH_SIZES, MODEL
from smol_lm import mtf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objectives", nargs="*", default=list(BATCH_SIZES))
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    pythons = dict.fromkeys(["tuning", "trl"], sys.executable)
    peers = Peers(pythons, sys.executable, same_allocator=True)
    with tempfile.TemporaryDirectory() as folder:
        mtf("import", f"--from={MODEL}", f"--model_dir={folder}/base")
        for objective in options.objectives:
            job = {"objective": objective, "folder": folder}
            workers = {"TRL": peers.start("trl", **job)}
            workers["mtf_lib"] = peers.start("tuning", **job, base=f"{folder}/base")
            timings = in_turn(workers, options.turns, warm_up=2)
            for name, timing in timings.items():
                losses = " ".join(f"{loss:.4f}" for loss in timing.results[:3])
                print(f"{objective}, {name}: {timing}, peak {timing.peak / 1e9:.1f} GB, {losses}")
            ratio = timings["TRL"].median / timings["mtf_lib"].median
            print(f"{objective}: {ratio:.2f} times TRL's speed", flush=True)


if __name__ == "__main__":
    main()
