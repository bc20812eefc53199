"""Muon against AdamW, 8-bit products against float32, and the best rate by width under muP.

It trains `lm_char` on a text's first 80%. Rates are chosen on the next tenth, and the figures that
compare optimizers and products are from the last.
"""

import argparse
import contextlib
import io
import json
import statistics
import tempfile
from pathlib import Path

from mtf_lib.cli.main import run
from mtf_lib.system.allocator import keep_freed_memory

STEPS = 600
MUON = ["Update.optimizer=@Muon()", "Muon.weight_decay=0.2", "Muon.other=@AdamW()"]


def mtf(*arguments: object) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if run(list(map(str, arguments))):
            raise SystemExit(f"mtf {arguments[0]} has failed.")
    return output.getvalue()


class Run:
    """One training run, with its validation loss and the seconds that its steps took."""

    def __init__(self, folder: Path, steps: int, rate: float, *bindings: str) -> None:
        self.folder, self.rate, self.bindings = folder, rate, bindings
        self.where = f"--model_dir={tempfile.mkdtemp(dir=folder)}"
        settings = ["batch_size=32", f"warmup_steps={steps // 10}", f"learning_rate={rate}"]
        mtf(
            *("train", self.where, f"--steps={steps}", "--log_every=10", "--eval_every=0"),
            *(f"--data={folder}/train.txt", f"--eval_data={folder}/validation.txt"),
            "--gin_file=models/lm_char.gin",
            *(f"--gin_param={x}" for x in (*settings, *bindings)),
        )
        log = Path(self.where.partition("=")[2], "metrics.jsonl").read_text()
        *lines, last = map(json.loads, log.splitlines())
        self.loss = last["eval_loss"]
        self.seconds = (
            statistics.median(x["tokens"] / x["tokens_per_second"] for x in lines) * steps
        )
        print(f"  {steps} steps at {rate} {bindings}: {self.loss:.4f}", flush=True)

    def report(self, name: str) -> None:
        loss = json.loads(mtf("eval", self.where, f"--data={self.folder}/test.txt"))["loss"]
        print(
            f"{name}: rate {self.rate}, held-out loss {loss:.4f}, {self.seconds:.0f} s", flush=True
        )


def tuned(folder: Path, steps: int, first_rate: float, *bindings: str) -> Run:
    """Doubles and halves the rate, until both neighbours of the best are worse."""
    runs = {first_rate: Run(folder, steps, first_rate, *bindings)}
    while True:
        best = min(runs.values(), key=lambda x: x.loss)
        untried = [rate for rate in (best.rate * 2, best.rate / 2) if rate not in runs]
        if not untried:
            return best
        runs[untried[0]] = Run(folder, steps, untried[0], *bindings)


def optimizers(folder: Path) -> None:
    adamw = tuned(folder, STEPS, 0.004)
    adamw.report("AdamW")
    steps = STEPS * 3 // 4
    tuned(folder, steps, 0.008, *MUON).report(f"Muon, {steps} steps")
    Run(folder, STEPS, adamw.rate, "Update.products='int8'").report("AdamW in int8")


def widths(folder: Path) -> None:
    for width, is_mup in (32, True), (128, True), (128, False):
        shape = [f"d_model={width}", f"d_ff={3 * width}", f"num_heads={width // 16}", "d_kv=16"]
        shape += [
            "num_layers=2",
            "batch_size=16",
            f"LanguageModel.base_width={32 if is_mup else None}",
        ]
        best = tuned(folder, STEPS, 0.016 if is_mup else 0.004, *shape)
        print(f"Width {width}, muP {is_mup}: the best rate is {best.rate}, with {best.loss:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", required=True, type=Path, help="such as Tiny Shakespeare")
    parser.add_argument("part", choices=["optimizers", "widths"])
    options = parser.parse_args()
    keep_freed_memory()
    text = options.text.read_text()
    tenth = len(text) // 10
    parts = {"train": text[: 8 * tenth], "validation": text[8 * tenth : 9 * tenth]}
    with tempfile.TemporaryDirectory() as folder:
        for name, part in (parts | {"test": text[9 * tenth :]}).items():
            Path(folder, f"{name}.txt").write_text(part)
        {"optimizers": optimizers, "widths": widths}[options.part](Path(folder))


if __name__ == "__main__":
    main()
