"""Small data for each objective, and the command that trains on it."""

import json

from tests.post_training.templates import says

_WORDS = ["Paris", "Rome", "fox", "lazy dogs", "colour", "Hi", "brown", "the quick"]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


CONVERSATIONS = [
    {"messages": says(f"{x}?", f"It is {x}.", *["Hi", "Hello"] * (n % 3 == 0))}
    for n, x in enumerate(_WORDS)
]
PREFERENCES = [
    {"prompt": says(f"{x}?"), "chosen": says("", f"It is {x}.")[1:], "rejected": says("", y)[1:]}
    for x, y in zip(_WORDS, _WORDS[::-1], strict=True)
]
PROMPTS = [{"prompt": says(f"{x}?"), "wanted": 40 * n} for n, x in enumerate(_WORDS)]
GRPO = ["--reward=tests.post_training.rewards.near_wanted", "--max_new_tokens=6"]
GRPO += ["--gin_param=GRPO.group_size=4"]


def tuning_command(first_run):
    """A function that gives the arguments to tune `first_run`. Its `files` are the data."""
    records = {"sft": CONVERSATIONS, "dpo": PREFERENCES, "reward": PREFERENCES, "grpo": PROMPTS}
    files = {k: write_lines(first_run.with_name(f"{k}.jsonl"), x) for k, x in records.items()}

    def arguments(objective, model_dir, *more):
        run = [f"--model_dir={model_dir}", f"--init_from={first_run}", f"--objective={objective}"]
        sizes = ["--gin_param=batch_size=8", "--gin_param=sequence_length=96", "--steps=3"]
        given = any(str(x).startswith("--data=") for x in more)
        data = [] if given else [f"--data={files[objective]}"]
        usual = [*data, "--holdout=0", "--log_every=1", "--mesh=batch:1"]
        return ["train", *run, *sizes, *usual, *GRPO * (objective == "grpo"), *more]

    arguments.files = files
    return arguments
