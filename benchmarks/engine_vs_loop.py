"""The engine against the loop on the devices, for the batches of `mtf sample` and of GRPO."""

import statistics
import time

import as_the_command  # noqa: F401
import numpy as np
from smol_lm import imported, prepare

TURNS = 3


def main() -> None:
    from mtf_lib.cli.arguments import build_parser
    from mtf_lib.cli.common import configure, loaded_run
    from mtf_lib.decoding.choice import Sampling
    from mtf_lib.engine.choice import EngineSettings
    from mtf_lib.jobs.sampling.engine_sampler import EngineSampler, GrowingEngine
    from mtf_lib.jobs.sampling.requests import Generation
    from mtf_lib.jobs.sampling.text import Sampler

    options, folder = prepare(__doc__)
    text = options.text.read_text()
    random = np.random.default_rng(0)
    passages = [text[n * 999 :][: random.integers(40, 600)] for n in range(16)]
    jobs = {
        "1 prompt, 64 tokens": (passages[:1], Generation(64, Sampling(0))),
        "8 short prompts, 32 tokens": ([x[:30] for x in passages[:8]], Generation(32, Sampling(0))),
        "16 prompts, to a blank line": (passages, Generation(64, Sampling(1), stop=("\n\n",))),
        "a group of 8, 32 tokens": ([text[:400]] * 8, Generation(32, Sampling(1))),
    }
    run = str(imported(folder))
    flags = build_parser().parse_args(["sample", f"--model_dir={run}", "--mesh=batch:1"])
    with loaded_run(flags, configure(flags, {}, run)) as loaded:
        loaded.load(loaded.model_variables)
        engines = GrowingEngine(loaded.engine_maker(EngineSettings(8, 2048)))
        for name, (prompts, generation) in jobs.items():
            loop = Sampler(loaded.runner, loaded.model, loaded.vocabulary, generation, 8)
            samplers = {
                "engine": EngineSampler(engines, loaded.vocabulary, generation),
                "loop": loop,
            }
            seconds = {kind: [] for kind in samplers}
            texts = {}
            for _ in range(1 + TURNS):
                for kind, sampler in samplers.items():
                    start = time.perf_counter()
                    texts[kind] = list(sampler(prompts, seed=0))
                    seconds[kind].append(time.perf_counter() - start)
            for kind, (first, *rest) in seconds.items():
                print(f"{name}, {kind}: {statistics.median(rest):.2f} s, and {first:.1f} at first")
            print(f"Equal texts: {texts['engine'] == texts['loop']}", flush=True)


if __name__ == "__main__":
    main()
