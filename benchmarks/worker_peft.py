"""Fine-tunes SmolLM2-135M with `transformers`, and for LoRA with PEFT, a step for each turn."""

from pathlib import Path

from plain_transformers import losses
from workload import request, serve


def main(text: str, lora: int) -> None:
    steps = losses(Path(text), lora, steps=500)
    serve(0, lambda: next(steps))


if __name__ == "__main__":
    main(**request())
