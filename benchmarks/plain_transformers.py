"""Fine-tunes or samples SmolLM2-135M with `transformers`, in as little as a user could write."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from smol_lm import BATCH_SIZE, LENGTH, MODEL


def loaded() -> tuple:
    """The model in float32, and its tokenizer. Both are in the hub's cache."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, local_files_only=True
    )
    return model, transformers.AutoTokenizer.from_pretrained(MODEL, local_files_only=True)


def losses(text: Path, lora: int, steps: int, folder: Path | None = None) -> Iterator[float]:
    """Trains with the optimizers that `mtf train` takes by default, and then saves in `folder`."""
    model, tokenizer = loaded()
    if lora:
        import peft

        adapters = peft.LoraConfig(r=lora, lora_alpha=2 * lora, target_modules="all-linear")
        model = peft.get_peft_model(model, adapters)
    trained = [x for x in model.parameters() if x.requires_grad]
    if lora:
        optimizer = torch.optim.AdamW(trained, 1e-3, weight_decay=0, fused=True)
    else:
        optimizer = torch.optim.Adafactor(trained, 1e-3)
    ids = tokenizer(text.read_text(), return_tensors="pt").input_ids[0]
    model.train()
    for batch in ids.split(BATCH_SIZE * LENGTH)[:steps]:
        rows = batch.view(BATCH_SIZE, LENGTH)
        loss = model(rows, labels=rows, use_cache=False).loss
        loss.backward()
        if lora:
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()
    if folder:
        model.save_pretrained(folder)


def sample(prompt: str, new_tokens: int) -> str:
    """The prompt with its greedy continuation."""
    model, tokenizer = loaded()
    inputs = tokenizer(prompt, return_tensors="pt")
    (ids,) = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False)
    return tokenizer.decode(ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--model_dir", type=Path)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--lora", type=int, default=0)
    parser.add_argument("--prompt")
    parser.add_argument("--max_new_tokens", type=int)
    options = parser.parse_args()
    if options.prompt:
        print(sample(options.prompt, options.max_new_tokens))
        return
    trained = losses(options.data, options.lora, options.steps, options.model_dir)
    for step, loss in enumerate(trained, 1):
        print(f"Step {step}: loss {loss:.4f}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
