"""The flags of the commands that look into a run, or make one from another."""

from mtf_lib.cli.flags.shared import (
    COUNT,
    NAMES,
    PATHS,
    AddArgument,
    checkpoint_flag,
    gin_flags,
    objective_flags,
    pair_flags,
    search_flags,
    vocab_flag,
    weights_flag,
)


def inspect_flags(add: AddArgument) -> None:
    """Adds those of `mtf inspect`."""
    add("--variables", **NAMES, help="such as 'optimizer/*' (default: the weights)")
    add("--json", action="store_true", help="print JSON")
    add("--prompt", metavar="TEXT", help="give the attention maps for this input")
    add("--target", metavar="TEXT", help="and this output (default: for pairs, the greedy one)")
    add("--html", metavar="FILE", help="write those maps as a page")
    add("--data", **PATHS | {"nargs": "*"}, help="show examples of this, or of the run's own")
    add("--examples", **COUNT, help="how many of those (default: 5)")
    objective_flags(add)
    pair_flags(add)
    vocab_flag(add)
    checkpoint_flag(add)


def prune_flags(add: AddArgument) -> None:
    """Adds those of `mtf prune`."""
    shares = {**PATHS, "type": float, "metavar": "SHARE"}
    add("--sparsity", **shares, help="each is evaluated (default: 0, 0.1, ..., 0.9)")
    add(
        "--by",
        choices=["weight", "unit"],
        default="weight",
        help="what becomes zero (default: weight)",
    )
    add("--variables", **NAMES, help="such as 'decoder/*' (default: the layers' matrices)")
    add("--keep", **NAMES, help="variables to leave as they are")
    add(
        "--data",
        **PATHS,
        help="to evaluate on (default: what the run evaluated on, or with --output nothing)",
    )
    add("--output", metavar="DIR", help="save the result of one --sparsity as a new run")
    pair_flags(add)
    checkpoint_flag(add)


def average_flags(add: AddArgument) -> None:
    """Adds those of `mtf average`."""
    add("--model_dir", required=True, metavar="DIR", help="the run's folder, local or gs://")
    add("--output", required=True, metavar="DIR", help="the new run's folder")
    add("--last", **COUNT, help="the last N checkpoints (default: 8, or all that there are)")
    add("--checkpoints", **COUNT, nargs="+", help="or those of these steps")


def presets_flags(add: AddArgument) -> None:
    """Adds those of `mtf presets`."""
    add("names", nargs="*", metavar="NAME", help="only those whose names hold one of these")
    add("--vocab", **COUNT, default=32768, help="the ids to count with (default: 32768)")
    add("--json", action="store_true", help="print a line of JSON for each")


def import_flags(add: AddArgument) -> None:
    """Adds those of `mtf import`."""
    add(
        "--from",
        dest="origin",
        required=True,
        metavar="MODEL",
        help="a hub name or a folder of Hugging Face's, or a folder or checkpoint of Mesh "
        "TensorFlow's or Tensor2Tensor's",
    )
    add("--model_dir", required=True, metavar="DIR", help="the new run's folder")
    add("--vocab", help="bytes or a vocabulary's file, if the model comes without one")
    add("--target_space_id", **COUNT, help="of Tensor2Tensor's problem (default: 0)")
    add("--extra_ids", **COUNT, help="sentinels after --vocab's ids (default: 100, if they fit)")
    add("--revision", help="on the hub (default: main)")
    add("--adapter", metavar="FOLDER", help="a PEFT LoRA adapter for that model, or its hub name")
    weights_flag(add, default="float32")
    gin_flags(add)


def export_flags(add: AddArgument) -> None:
    """Adds those of `mtf export`."""
    add("--model_dir", required=True, metavar="DIR", help="the run's folder, local or gs://")
    add("--output", required=True, metavar="DIR", help="a new or empty folder")
    add(
        "--format",
        choices=["huggingface", "peft", "saved_model"],
        help="what to write (default: huggingface, with any adapters merged; or saved_model, for "
        "a model of images or arrays that it lacks)",
    )
    weights_flag(add, default="float32, or for saved_model the run's")
    checkpoint_flag(add)
    gin_flags(add)
    add("--input_length", **COUNT, help="saved_model: the most ids (default: sequence_length)")
    add("--batch_size", **COUNT, default=1, help="saved_model: rows decoded at once (default: 1)")
    search_flags(add)
