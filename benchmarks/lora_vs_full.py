"""Fine-tunes SmolLM2-135M on a text: whole, with `--lora 8`, and with that over int4."""

from smol_lm import ROWS, checkpoint_bytes, held_out_loss, imported, mtf, prepare

WAYS = {
    "whole": ("float32", []),
    "lora": ("float32", ["--lora=8"]),
    "lora_int4": ("int4", ["--lora=8"]),
}


def main() -> None:
    options, folder = prepare(__doc__)
    print(f"before: held-out loss {held_out_loss(imported(folder)):.4f}", flush=True)
    for name, (weights, flags) in WAYS.items():
        run = folder / name
        start = f"--model_dir={run}", f"--init_from={imported(folder, weights)}"
        data = f"--data={folder}/train.txt", f"--steps={options.steps}"
        trained = mtf("train", *start, *data, *ROWS, *flags)
        print(
            f"{name}: held-out loss {held_out_loss(run):.4f}, peak {trained.peak_bytes / 1e9:.2f} "
            f"GB, checkpoint {checkpoint_bytes(run) / 1e6:.1f} MB",
            flush=True,
        )


if __name__ == "__main__":
    main()
