"""The flags that several commands have."""

from collections.abc import Callable
from typing import Any

from mtf_lib.core.layout import DEFAULT_LAYOUT

# The `add_argument` of a parser or a group. Each `..._flags` function declares flags with it.
AddArgument = Callable[..., Any]

# Keywords of `add_argument` that many flags share.
PATHS = {"nargs": "+", "action": "extend", "metavar": "PATH"}
NAMES = {**PATHS, "metavar": "NAME", "default": []}
COUNT: dict[str, Any] = {"type": int, "metavar": "N"}
SECONDS = {"type": int, "metavar": "SECONDS"}

SOURCES = "files, globs, folders, aligned:SOURCE,TARGET, tfds:NAME or hf:NAME"
# The names that `--objective` takes, and the class of each.
OBJECTIVES = {"sft": "SFT", "dpo": "DPO", "reward": "RewardModel", "grpo": "GRPO"}
OBJECTIVES |= {"block_parallel": "BlockParallel", "adversarial": "AdversarialTraining"}
OBJECTIVES |= {"ppo": "PPO", "dqn": "DQN", "simple": "SimPLe"}


def gin_flags(add: AddArgument) -> None:
    """Adds the flags that give gin its files, bindings and modules."""
    repeated = {"action": "append", "default": []}
    add(
        "--gin_file",
        **repeated,
        metavar="FILE",
        help="your own, or such as models/lm_base.gin; may be repeated",
    )
    add("--gin_param", **repeated, metavar="BINDING", help="such as d_model=256; may be repeated")
    add("--module_import", **repeated, metavar="MODULE", help="a module with gin configurables")


def weights_flag(add: AddArgument, default: str = "the run's, or float32") -> None:
    """Adds `--weights`, whose help names its `default`."""
    formats = ["float32", "bfloat16", "int8", "int4"]
    add("--weights", choices=formats, help=f"for those that are not trained (default: {default})")


def lora_flag(add: AddArgument) -> None:
    add("--lora", type=int, metavar="RANK", help="train adapters of this rank, and nothing else")


def model_flags(add: AddArgument, needs_run: bool = True) -> None:
    """Adds the flags that choose a run, its settings and its devices.

    `add` is a parser's `add_argument`. `needs_run` makes `--model_dir` required.
    """
    add("--model_dir", required=needs_run, metavar="DIR", help="the run's folder, local or gs://")
    gin_flags(add)
    add("--mesh", help="such as batch:2,model:4 (default: the devices at hand, along batch)")
    add("--layout", help=f"or for train and plan, auto (default: the run's, or {DEFAULT_LAYOUT})")
    add("--seed", **COUNT, help="of every random number (default: the run's, or 0)")
    add(
        "--runner",
        choices=["xla", "estimator"],
        help="what runs the steps (default: xla, where it can run)",
    )
    weights_flag(add)


def tpu_flags(add: AddArgument, required: bool = False) -> None:
    """Adds the flags that name a Cloud TPU. `required` applies to `--tpu` alone."""
    add("--tpu", required=required, metavar="NAME", help="a Cloud TPU, grpc://HOST:PORT, or local")
    add("--tpu_zone", "--zone", metavar="ZONE", help="that TPU's, such as us-central2-b")
    add(
        "--gcp_project", "--project", metavar="PROJECT", help="the Google Cloud project that has it"
    )


def cluster_flags(add: AddArgument) -> None:
    """The flags for a job on many hosts."""
    add("--coordinator", metavar="HOST:PORT", help="of host 0; or auto, on a TPU pod or Slurm")
    add("--num_hosts", **COUNT, help="in the whole job")
    add("--host_id", **COUNT, help="this one's, from 0")
    add("--host_timeout", **SECONDS, help="that a host may be silent (default: 60)")
    add("--stall_timeout", **SECONDS, help="that a step or a save may take (default: 1800)")


def estimator_flags(add: AddArgument) -> None:
    """Adds the flags for running on a TPU through `TPUEstimator`."""
    tpu_flags(add)
    add("--iterations_per_loop", **COUNT, help="steps that a TPU runs at once (default: 100)")


def checkpoint_flag(add: AddArgument) -> None:
    add("--checkpoint", default="latest", metavar="WHICH", help="latest (default), best, or a step")


def vocab_flag(add: AddArgument) -> None:
    add(
        "--vocab",
        help="bytes (default); a SentencePiece, .subwords or .tokens file; or one to train: SIZE, "
        "subwords:SIZE or tokens:SIZE",
    )


def encoding_flag(add: AddArgument) -> None:
    add("--encoding", metavar="NAME", help="of text files, such as cp1252 (default: UTF-8)")


def reading_flags(add: AddArgument) -> None:
    """The flags that say how to read data files."""
    add("--fields", metavar="A[,B]", help="the field or column of a document, or those of a pair")
    encoding_flag(add)
    add("--sheet", metavar="NAME", help="of an .xlsx (default: the first with a known header)")
    add("--quotes", choices=["csv", "text"], help="whether those in a table enclose its cells")


def truncate_flag(add: AddArgument, what: str) -> None:
    """`--truncate`, whose help names `what` would be cut."""
    add("--truncate", choices=["start", "end", "error"], help=f"which end to cut from {what}")


def pair_flags(add: AddArgument) -> None:
    """Adds the flags for reading texts or (input, target) pairs, and for cutting long inputs."""
    reading_flags(add)
    truncate_flag(add, "an input that is too long (default: the run's, or end)")


def template_flag(add: AddArgument) -> None:
    add("--chat_template", metavar="FILE", help="in Jinja, or plain (default: the model's own)")


def objective_flag(add: AddArgument) -> None:
    add("--objective", choices=list(OBJECTIVES), help="what to learn (default: the model's own)")


def objective_flags(add: AddArgument) -> None:
    """The flags that say what is learned, and from which parts of a conversation."""
    objective_flag(add)
    template_flag(add)
    turns = ["assistant", "last", "all"]
    add("--chat_loss", choices=turns, help="the turns that count (default: assistant)")


def search_flags(add: AddArgument) -> None:
    """The flags of decoding that do not concern random sampling."""
    add(
        "--max_new_tokens",
        **COUNT,
        help="the longest output (default: 128, or for pairs by the input's length)",
    )
    add("--beam_size", **COUNT, default=1, help="above 1, decode by beam search")
    add(
        "--length_penalty",
        type=float,
        default=0.6,
        metavar="ALPHA",
        help="how much beam search favours long texts (default: 0.6)",
    )
