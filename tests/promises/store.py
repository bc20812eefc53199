"""`python -m tests.promises.store NAME` keeps tiny runs in today's formats, in `stored/NAME`.

Each has made 2 steps. `losses.json` has the losses with which it went on to 4.
"""

import json
import os
import shutil
import sys
from pathlib import Path

from tests.commands import MACROS, TINY_T5, losses
from tests.exchange.runs import succeed
from tests.images import TINY_RESNET, write_npz
from tests.post_training.inputs import write_lines
from tests.tools.test_sweep import swept

STORED = Path(__file__).parent / "stored"
# A run records where its data was.
SCRATCH = Path("/tmp/mtf_lib")
SIZES = MACROS | {"d_model": 8, "d_ff": 8, "num_heads": 2}
SMALL = [f"--gin_param={k}={x}" for k, x in SIZES.items()]
DATA = {"experts": "shards", "t5": "pairs.tsv", "imported": "text.txt", "resnet": "images.npz"}
DATA |= {"adapted": "preferences.jsonl", "policy": None}


def trained(folder, name, steps, *more):
    data = [f"--data={folder / DATA[name]}"] if DATA[name] else []
    usual = *data, f"--steps={steps}", "--log_every=1", "--mesh=batch:1"
    succeed("train", f"--model_dir={folder / name}", *usual, *more)
    return losses(folder / name) if steps else []


def make_adapted_run(folder):
    """DPO on conversations, by LoRA over int4. It starts from the run `imported`."""
    replies = ([{"role": "assistant", "content": str(n)}] for n in range(40))
    records = ({"prompt": "?", "chosen": x, "rejected": next(replies)} for x in replies)
    write_lines(folder / DATA["adapted"], records)
    start = f"--init_from={folder}/imported", "--gin_param=sequence_length=32"
    settings = "--objective=dpo", "--chat_template=plain", "--lora=2", "--weights=int4"
    trained(folder, "adapted", 2, *start, *settings)


def make_policy_and_sweep(folder):
    """DQN in the middle of its episodes, with a replay; and three trials of made-up training."""
    own = "Policy.units=[4] Environment.eval_episodes=0 DQN.warmup_frames=32 DQN.replay_size=64"
    game = "--environment=mtf/Catch-v0", "--objective=dqn"
    model = "--gin_file=models/feed_forward_categorical_policy.gin"
    trained(folder, "policy", 2, model, *game, *(f"--gin_param={x}" for x in own.split()))
    swept(folder / "sweep", trials=3)


def make_runs(folder):
    (folder / "text.txt").write_text("".join(f"{n} and one make {n + 1}.\n" for n in range(40)))
    (folder / "pairs.tsv").write_text("".join(f"after {n**3}\t{n**3 + 1}\n" for n in range(30)))
    write_npz(folder / "images.npz")
    succeed("prepare", f"--data={folder}/text.txt", f"--output={folder}/shards")

    own = ["num_experts=2", "expert_hidden_size=8", "Update.optimizer=@AdamW()"]
    own = [f"--gin_param={x}" for x in (*own, "Update.skip=@SkipSteps()")]
    split = "--mesh=batch:2,model:2"
    trained(folder, "experts", 2, "--gin_file=models/lm_dropless.gin", *SMALL, *own, split)
    trained(folder, "t5", 2, *TINY_T5, *SMALL, "--vocab=40", "--holdout=0.1")
    trained(folder, "resnet", 2, *TINY_RESNET)

    trained(folder, "imported", 0, "--gin_file=models/llama.gin", *SMALL)
    succeed("export", f"--model_dir={folder}/imported", f"--output={folder}/export")
    shutil.rmtree(folder / "imported")
    succeed("import", f"--from={folder}/export", f"--model_dir={folder}/imported")
    trained(folder, "imported", 2)
    make_adapted_run(folder)
    make_policy_and_sweep(folder)


if __name__ == "__main__":
    os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    SCRATCH.mkdir()
    try:
        make_runs(SCRATCH)
        kept = shutil.copytree(
            SCRATCH, STORED / sys.argv[1], ignore=shutil.ignore_patterns("events.*")
        )
        found = {name: trained(SCRATCH, name, 4) for name in DATA}
        (kept / "losses.json").write_text(json.dumps(found, indent=1) + "\n")
    finally:
        shutil.rmtree(SCRATCH)
