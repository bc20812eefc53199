"""How many of 200 greedy texts change with the mesh, when a run computes in bfloat16."""

import argparse
import tempfile
from pathlib import Path

from smol_lm import mtf

PROMPTS = 200
NEW_TOKENS = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_dir", required=True, help="an imported SmolLM2-135M")
    parser.add_argument("--text", required=True, type=Path, help="such as Tiny Shakespeare")
    options = parser.parse_args()
    lines = dict.fromkeys(x for x in options.text.read_text().splitlines() if len(x.split()) > 7)
    prompts = [" ".join(line.split()[:5]) for line in lines][:PROMPTS]
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as file:
        print(*prompts, sep="\n", file=file, flush=True)

        def texts(mesh: str) -> list[str]:
            bindings = ["activation_dtype='bfloat16'", f"batch_size={PROMPTS}"]
            return mtf(
                *("sample", f"--model_dir={options.model_dir}", f"--input={file.name}"),
                *("--temperature=0", f"--max_new_tokens={NEW_TOKENS}", f"--mesh={mesh}"),
                *(f"--gin_param={x}" for x in bindings),
            ).output.splitlines()

        whole, split = texts("batch:1"), texts("model:3")
    assert len(whole) == len(split) == PROMPTS
    print(f"{sum(a != b for a, b in zip(whole, split, strict=True))} of {PROMPTS} texts change")


if __name__ == "__main__":
    main()
