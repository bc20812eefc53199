"""Times building and lowering workload W's training step, for 1 device and for 64."""

import statistics
import time

from worker_mtf_lib import build

from mtf_lib.core.layout import Placement
from mtf_lib.runners.xla.lowering import lower

MESHES = ("batch:1", "batch:8,model:4,width:2")
LAYOUTS = ("batch:batch", "batch:batch,heads:model,d_ff:model+width,vocab:model+width")
ROUNDS = 5


def main() -> None:
    seconds = {mesh: [] for mesh in MESHES}
    for _ in range(1 + ROUNDS):
        for mesh, layout in zip(MESHES, LAYOUTS, strict=True):
            start = time.perf_counter()
            lower(build(Placement.parse(mesh, layout)))
            seconds[mesh].append(time.perf_counter() - start)
    one, many = (statistics.median(times[1:]) for times in seconds.values())
    print(f"1 device: {one:.2f} s. 64 devices: {many:.2f} s, which is {many / one:.2f}x.")


if __name__ == "__main__":
    main()
