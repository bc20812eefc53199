"""SmolLM2-135M in each format: held-out loss, size, peak memory and decoding speed."""

import statistics
import time
from contextlib import ExitStack

import as_the_command  # noqa: F401
from smol_lm import flags, held_out_loss, imported, mtf, prepared

FORMATS = ("float32", "bfloat16", "int8", "int4")
NEW_TOKENS = 32
TURNS = 5
PROMPT = "Once upon a time, there was"


def decoding_rates(runs: dict, rows: int) -> dict[str, tuple[float, int]]:
    """Each run's tokens a second, timed in turns, and the bytes of its weights on the device."""
    from mtf_lib.cli.arguments import build_parser
    from mtf_lib.cli.common import configure, loaded_run

    # Copies of one prompt would go to the engine, which reads that only once.
    prompts = [f"{number}. {PROMPT}" for number in range(1, rows + 1)]
    with ExitStack() as stack:
        loaded = {}
        for name, run in runs.items():
            options = build_parser().parse_args(["sample", f"--model_dir={run}", "--mesh=batch:1"])
            loaded[name] = stack.enter_context(
                loaded_run(options, configure(options, {}, str(run)))
            )
        rates = {name: [] for name in runs}
        for _ in range(TURNS + 1):  # The first turn compiles.
            for name, run in loaded.items():
                start = time.perf_counter()
                outputs = run.sample(prompts, NEW_TOKENS, temperature=0)
                tokens = sum(len(output.token_ids) for output in outputs)
                rates[name].append(tokens / (time.perf_counter() - start))
        return {
            name: (
                statistics.median(rates[name][1:]),
                sum(x.nbytes for x in run.runner.variables.values()),
            )
            for name, run in loaded.items()
        }


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--speed_only", action="store_true")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8])
    options = parser.parse_args()
    folder = prepared(options)
    runs = {weights: imported(folder, weights) for weights in FORMATS}
    for name, run in () if options.speed_only else runs.items():
        settings = f"--prompt={PROMPT}", f"--max_new_tokens={NEW_TOKENS}", "--mesh=batch:1"
        peak = mtf("sample", f"--model_dir={run}", *settings).peak_bytes
        print(
            f"{name}: loss {held_out_loss(run):.4f}, peak of mtf sample {peak / 1e9:.2f} GB",
            flush=True,
        )
    for rows in options.rows:
        for name, (rate, size) in decoding_rates(runs, rows).items():
            print(
                f"{name}: {size / 1e6:.1f} MB, {rate:.1f} tokens a second in {rows} row(s)",
                flush=True,
            )


if __name__ == "__main__":
    main()
