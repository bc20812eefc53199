"""The flags of the commands that train."""

from mtf_lib.cli.flags.shared import (
    COUNT,
    NAMES,
    PATHS,
    SOURCES,
    AddArgument,
    lora_flag,
    objective_flags,
    pair_flags,
    reading_flags,
    vocab_flag,
)


def train_flags(add: AddArgument) -> None:
    """Adds those of `mtf train`."""
    add("--data", **PATHS, help=f"{SOURCES} (default: built-in text)")
    add("--eval_data", **PATHS, help="the same, to evaluate on")
    add("--environment", metavar="NAME", help="or for a policy, one of Gymnasium's")
    add("--holdout", type=float, metavar="SHARE", help="or evaluate on this last share of --data")
    vocab_flag(add)
    add("--steps", **COUNT, help="the total, counting earlier launches (default: 1000)")
    add("--log_every", **COUNT, help="steps between lines of metrics.jsonl (default: 10)")
    add(
        "--eval_every",
        **COUNT,
        help="steps between evaluations (default: 500; 0 is only at the end)",
    )
    add(
        "--save_every",
        **COUNT,
        help="steps between checkpoints (default: 500; 0 is only at the end)",
    )
    add("--patience", **COUNT, help="stop after N evaluations without a new best")
    add("--profile", metavar="FIRST:LAST", help="trace these steps, for TensorBoard")
    add("--init_from", metavar="DIR", help="start from this run's weights, with a new optimizer")
    add("--teacher", metavar="DIR", help="also learn from this run's predictions")
    add("--freeze", **PATHS | {"metavar": "NAME"}, help="variables to keep, such as 'encoder/*'")
    lora_flag(add)
    objective_flags(add)
    add("--reward", **NAMES, help="for grpo: MODULE.FUNCTION, or a reward model's folder")
    add("--max_new_tokens", **COUNT, help="for grpo (default: half of sequence_length)")
    add("--track", **NAMES, choices=["wandb", "mlflow"], help="send metrics to wandb or mlflow")
    add("--eval_decode", action="store_true", default=None, help="evaluate pairs by decoding too")
    pair_flags(add)


def sweep_flags(add: AddArgument) -> None:
    """Adds those of `mtf sweep`."""
    forms = "a gin name and its values: NAME=A|B|C, NAME=LOW..HIGH or NAME=log:LOW..HIGH; or cells"
    add("--vary", **PATHS | {"metavar": "SETTING"}, required=True, help=forms)
    add("--trials", **COUNT, default=20, help="the total, counting earlier launches (default: 20)")
    add("--metric", default="loss", metavar="NAME", help="of evaluation (default: loss)")
    add("--maximize", action="store_true", help="seek its highest value, and not its lowest")
    train_flags(add)


def prepare_flags(add: AddArgument) -> None:
    """Adds those of `mtf prepare`."""
    add("--data", **PATHS, required=True, help=SOURCES)
    add("--output", required=True, metavar="DIR", help="later given to train as its --data")
    reading_flags(add)
    vocab_flag(add)
    add("--workers", **COUNT, default=0, help="threads that tokenize (default: one a core)")
