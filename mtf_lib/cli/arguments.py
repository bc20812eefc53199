"""The command line. Imports nothing slow, so that `--help` answers at once."""

import argparse
from collections.abc import Callable
from typing import Any

from mtf_lib import __version__
from mtf_lib.core.layout import DEFAULT_LAYOUT

# The `add_argument` of a parser or a group. Each `_..._arguments` function declares flags with it.
AddArgument = Callable[..., Any]

# Keywords of `add_argument` that many flags share.
_PATHS = {"nargs": "+", "action": "extend", "metavar": "PATH"}
_NAMES = {**_PATHS, "metavar": "NAME", "default": []}
_COUNT: dict[str, Any] = {"type": int, "metavar": "N"}
_SECONDS = {"type": int, "metavar": "SECONDS"}

_SOURCES = "files, globs, folders, aligned:SOURCE,TARGET, tfds:NAME or hf:NAME"
# The names that `--objective` takes, and the class of each.
OBJECTIVES = {"sft": "SFT", "dpo": "DPO", "reward": "RewardModel", "grpo": "GRPO"}
OBJECTIVES |= {"block_parallel": "BlockParallel", "adversarial": "AdversarialTraining"}
OBJECTIVES |= {"ppo": "PPO", "dqn": "DQN", "simple": "SimPLe"}


def _gin_arguments(add: AddArgument) -> None:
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


def _weights_argument(add: AddArgument, default: str = "the run's, or float32") -> None:
    """Adds `--weights`, whose help names its `default`."""
    formats = ["float32", "bfloat16", "int8", "int4"]
    add("--weights", choices=formats, help=f"for those that are not trained (default: {default})")


def _lora_argument(add: AddArgument) -> None:
    add("--lora", type=int, metavar="RANK", help="train adapters of this rank, and nothing else")


def _model_arguments(add: AddArgument, needs_run: bool = True) -> None:
    """Adds the flags that choose a run, its settings and its devices.

    `add` is a parser's `add_argument`. `needs_run` makes `--model_dir` required.
    """
    add("--model_dir", required=needs_run, metavar="DIR", help="the run's folder, local or gs://")
    _gin_arguments(add)
    add("--mesh", help="such as batch:2,model:4 (default: the devices at hand, along batch)")
    add("--layout", help=f"or for train and plan, auto (default: the run's, or {DEFAULT_LAYOUT})")
    add("--seed", **_COUNT, help="(default: the run's, or 0)")
    add("--runner", choices=["xla", "estimator"], help="(default: xla, where it can run)")
    _weights_argument(add)


def _tpu_arguments(add: AddArgument, required: bool = False) -> None:
    """Adds the flags that name a Cloud TPU. `required` applies to `--tpu` alone."""
    add("--tpu", required=required, metavar="NAME", help="a Cloud TPU, grpc://HOST:PORT, or local")
    add("--tpu_zone", "--zone", metavar="ZONE")
    add("--gcp_project", "--project", metavar="PROJECT")


def _cluster_arguments(add: AddArgument) -> None:
    """The flags for a job on many hosts."""
    add("--coordinator", metavar="HOST:PORT", help="of host 0; or auto, on a TPU pod or Slurm")
    add("--num_hosts", **_COUNT)
    add("--host_id", **_COUNT, help="this one's, from 0")
    add("--host_timeout", **_SECONDS, help="that a host may be silent (default: 60)")
    add("--stall_timeout", **_SECONDS, help="that a step or a save may take (default: 1800)")


def _estimator_arguments(add: AddArgument) -> None:
    """Adds the flags for running on a TPU through `TPUEstimator`."""
    _tpu_arguments(add)
    add("--iterations_per_loop", **_COUNT, help="steps that a TPU runs at once (default: 100)")


def _checkpoint_argument(add: AddArgument) -> None:
    add("--checkpoint", default="latest", metavar="WHICH", help="latest (default), best, or a step")


def _vocab_argument(add: AddArgument) -> None:
    add(
        "--vocab",
        help="bytes (default); a SentencePiece, .subwords or .tokens file; or one to train: SIZE, "
        "subwords:SIZE or tokens:SIZE",
    )


def _encoding_argument(add: AddArgument) -> None:
    add("--encoding", metavar="NAME", help="of text files, such as cp1252 (default: UTF-8)")


def _reading_arguments(add: AddArgument) -> None:
    """The flags that say how to read data files."""
    add("--fields", metavar="A[,B]", help="the field or column of a document, or those of a pair")
    _encoding_argument(add)
    add("--sheet", metavar="NAME", help="of an .xlsx (default: the first with a known header)")
    add("--quotes", choices=["csv", "text"], help="whether those in a table enclose its cells")


def _truncate_argument(add: AddArgument, what: str) -> None:
    """`--truncate`, whose help names `what` would be cut."""
    add("--truncate", choices=["start", "end", "error"], help=f"which end to cut from {what}")


def _pair_arguments(add: AddArgument) -> None:
    """Adds the flags for reading texts or (input, target) pairs, and for cutting long inputs."""
    _reading_arguments(add)
    _truncate_argument(add, "an input that is too long (default: the run's, or end)")


def _template_argument(add: AddArgument) -> None:
    add("--chat_template", metavar="FILE", help="in Jinja, or plain (default: the model's own)")


def _objective_arguments(add: AddArgument) -> None:
    """The flags that say what is learned, and from which parts of a conversation."""
    add("--objective", choices=list(OBJECTIVES), help="(default: the model's own)")
    _template_argument(add)
    turns = ["assistant", "last", "all"]
    add("--chat_loss", choices=turns, help="the turns that count (default: assistant)")


def _search_arguments(add: AddArgument) -> None:
    """The flags of decoding that do not concern random sampling."""
    add("--max_new_tokens", **_COUNT, help="(default: 128, or for pairs by the input's length)")
    add("--beam_size", **_COUNT, default=1, help="above 1, decode by beam search")
    add("--length_penalty", type=float, default=0.6, metavar="ALPHA", help="(default: 0.6)")


def _train_arguments(add: AddArgument) -> None:
    add("--data", **_PATHS, help=f"{_SOURCES} (default: built-in text)")
    add("--eval_data", **_PATHS, help="the same, to evaluate on")
    add("--environment", metavar="NAME", help="or for a policy, one of Gymnasium's")
    add("--holdout", type=float, metavar="SHARE", help="or evaluate on this last share of --data")
    _vocab_argument(add)
    add("--steps", **_COUNT, help="the total, counting earlier launches (default: 1000)")
    add("--log_every", **_COUNT, help="steps between lines of metrics.jsonl (default: 10)")
    add("--eval_every", **_COUNT, help="(default: 500; 0 is only at the end)")
    add("--save_every", **_COUNT, help="(default: 500; 0 is only at the end)")
    add("--patience", **_COUNT, help="stop after N evaluations without a new best")
    add("--profile", metavar="FIRST:LAST", help="trace these steps, for TensorBoard")
    add("--init_from", metavar="DIR", help="start from this run's weights, with a new optimizer")
    add("--teacher", metavar="DIR", help="also learn from this run's predictions")
    add("--freeze", **_PATHS | {"metavar": "NAME"}, help="variables to keep, such as 'encoder/*'")
    _lora_argument(add)
    _objective_arguments(add)
    add("--reward", **_NAMES, help="for grpo: MODULE.FUNCTION, or a reward model's folder")
    add("--max_new_tokens", **_COUNT, help="for grpo (default: half of sequence_length)")
    add("--track", **_NAMES, choices=["wandb", "mlflow"], help="send metrics to wandb or mlflow")
    add("--eval_decode", action="store_true", default=None, help="evaluate pairs by decoding too")
    _pair_arguments(add)


def _sweep_arguments(add: AddArgument) -> None:
    forms = "a gin name and its values: NAME=A|B|C, NAME=LOW..HIGH or NAME=log:LOW..HIGH; or cells"
    add("--vary", **_PATHS | {"metavar": "SETTING"}, required=True, help=forms)
    add("--trials", **_COUNT, default=20, help="the total, counting earlier launches (default: 20)")
    add("--metric", default="loss", metavar="NAME", help="of evaluation (default: loss)")
    add("--maximize", action="store_true", help="seek its highest value, and not its lowest")
    _train_arguments(add)


def _eval_arguments(add: AddArgument) -> None:
    add("--data", **_PATHS, help="(default: what the run evaluated on)")
    add("--watch", action="store_true", help="evaluate each checkpoint until the run ends")
    add("--watch_timeout", **_SECONDS, default=14_400, help="to wait for one (default: 4 hours)")
    add("--no_decode", action="store_true", help="leave out the metrics of decoded pairs")
    add("--stride", **_COUNT, help="score documents in a window that slides by N tokens")
    add("--tasks", **_NAMES, help="run these of lm-evaluation-harness instead, or their YAML files")
    add("--include_path", metavar="DIR", help="a folder of your own tasks")
    add("--num_fewshot", **_COUNT, help="solved examples before each (default: the task's)")
    add("--limit", **_COUNT, help="examples of each task (default: all)")
    add("--chat", action="store_true", help="put the tasks' prompts in the chat template")
    _template_argument(add)
    _search_arguments(add)
    _pair_arguments(add)
    _vocab_argument(add)
    _checkpoint_argument(add)


def _sample_arguments(add: AddArgument) -> None:
    add("--prompt", action="append", metavar="TEXT", help="may be repeated (default: none)")
    add(
        "--input",
        metavar="FILE",
        help="prompts, one a line or record; an .npz; images, sounds or clips",
    )
    add(
        "--output", metavar="FILE", help="(default: standard output); for images or clips, a folder"
    )
    add("--num_images", **_COUNT, help="to draw (default: 16, or one for each source of --input)")
    add("--interpolate", **_COUNT, help="give N frames from each image of --input to the next")
    add("--label", **_NAMES, help="the classes of those images, in turn (default: all)")
    add("--json", action="store_true", help='print a line of {"input", "output"} for each')
    add("--interactive", action="store_true", help="answer each line that is typed")
    add("--chat", action="store_true", help="reply to each prompt, through the chat template")
    add("--system", metavar="TEXT", help="with --chat, the system message")
    _template_argument(add)
    add("--stop", action="append", metavar="TEXT", help="end before this; may be repeated")
    add("--temperature", type=float, metavar="T", help="0 is greedy (default: 1, or for pairs 0)")
    add("--top_k", **_COUNT, default=0, help="choose among the N likeliest tokens")
    add("--top_p", type=float, default=1.0, metavar="P", help="or the fewest that add up to P")
    _search_arguments(add)
    _reading_arguments(add)
    add("--n_best", **_COUNT, default=1, help="print the N best of the beam")
    _truncate_argument(add, "a prompt that is too long (default: start, or for pairs the run's)")
    _vocab_argument(add)
    _checkpoint_argument(add)


def _serve_arguments(add: AddArgument) -> None:
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", **_COUNT, default=8000, help="0 takes a free one (default: 8000)")
    add("--api_key", metavar="KEY", help="that clients must give (default: $MTF_API_KEY)")
    add("--no_api_key", action="store_true", help="serve another --host to anyone, without a key")
    add("--name", help="the model's, which requests must then use (default: the folder's)")
    add("--batch_size", **_COUNT, default=16, help="texts decoded at once (default: 16)")
    add("--max_queue", **_COUNT, default=256, help="texts that may wait (default: 256)")
    add("--context_length", **_COUNT, help="tokens of a text (default: the model's, up to 8192)")
    add("--max_new_tokens", **_COUNT, help="the most that a request may ask for (default: any)")
    add("--max_body_bytes", **_COUNT, default=2**22, help="of a request (default: 4 MiB)")
    add("--cache_tokens", **_COUNT, help="for all texts together (default: 1024 for each)")
    add("--chunk_size", **_COUNT, help="tokens read in a step (default: 128 on a CPU, else 512)")
    add("--draft", metavar="DIR", help="a small run of the same vocabulary, to guess tokens")
    add("--guesses", **_COUNT, help="at a time (default: 3, or the run's guessing heads)")
    add("--shutdown_timeout", **_SECONDS, default=300, help="after SIGTERM (default: 300)")
    _template_argument(add)
    _checkpoint_argument(add)


def _score_arguments(add: AddArgument) -> None:
    add("--input", required=True, metavar="FILE", help="pairs, as --data of train takes them")
    add("--output", metavar="FILE", help="(default: standard output)")
    _pair_arguments(add)
    _vocab_argument(add)
    _checkpoint_argument(add)


def _classify_arguments(add: AddArgument) -> None:
    add("--input", **_PATHS, help="images, folders, globs, .npz or tfds:NAME; or files of texts")
    add("--prompt", action="append", metavar="TEXT", help="or a text; may be repeated")
    add("--output", metavar="FILE", help="(default: standard output)")
    add("--top_k", **_COUNT, default=1, help="the likeliest classes to print (default: 1)")
    add("--json", action="store_true", help='print a line of {"input", "output", "classes"}')
    add("--logits", action="store_true", help='the same, with all the "logits"')
    _pair_arguments(add)
    _checkpoint_argument(add)


def _attack_arguments(add: AddArgument) -> None:
    add("--data", **_PATHS, help="labelled images (default: what the run evaluated on)")
    add("--attack", choices=["fgsm", "pgd", "random"], default="pgd", help="(default: pgd)")
    sizes = {**_PATHS, "type": float, "metavar": "LEVELS"}
    add("--epsilon", **sizes, help="the most change to a value of 0 to 255 (default: 0 1 2 4 8 16)")
    add("--steps", **_COUNT, help="of pgd, or the draws of random (default: 10)")
    add("--surrogate", metavar="DIR", help="attack this run, and try the results on --model_dir")
    add("--output", metavar="FILE", help="also write some changed images, as one PNG")
    _checkpoint_argument(add)


def _play_arguments(add: AddArgument) -> None:
    add("--episodes", **_COUNT, default=100, help="(default: 100)")
    add("--environment", metavar="NAME", help="(default: the run's)")
    add("--temperature", type=float, default=0.0, metavar="T", help="(default: 0, the best action)")
    add("--output", metavar="DIR", help="record the episodes in this new or empty folder")
    add("--films", **_COUNT, default=4, help="of those, the ones to draw as GIFs (default: 4)")
    add("--interactive", action="store_true", help="type the actions yourself, with no --model_dir")
    _checkpoint_argument(add)


def _bleu_arguments(add: AddArgument) -> None:
    add("--reference", required=True, metavar="FILE", help="the right translations, one a line")
    add("--translation", metavar="FILE", help="those to score")
    add("--input", metavar="FILE", help="or the texts for each checkpoint of a run to translate")
    add("--checkpoint", metavar="WHICH", help="only one: latest, best, or a step")
    tokenizers = ["intl", "13a", "zh", "char", "none"]
    add("--tokenize", choices=tokenizers, default="intl", help="sacreBLEU's (default: intl)")
    _encoding_argument(add)
    _search_arguments(add)


def _prune_arguments(add: AddArgument) -> None:
    shares = {**_PATHS, "type": float, "metavar": "SHARE"}
    add("--sparsity", **shares, help="each is evaluated (default: 0, 0.1, ..., 0.9)")
    add("--by", choices=["weight", "unit"], default="weight", help="(default: weight)")
    add("--variables", **_NAMES, help="such as 'decoder/*' (default: the layers' matrices)")
    add("--keep", **_NAMES, help="variables to leave as they are")
    add("--data", **_PATHS, help="(default: what the run evaluated on, or with --output nothing)")
    add("--output", metavar="DIR", help="save the result of one --sparsity as a new run")
    _pair_arguments(add)
    _checkpoint_argument(add)


def _inspect_arguments(add: AddArgument) -> None:
    add("--variables", **_NAMES, help="such as 'optimizer/*' (default: the weights)")
    add("--json", action="store_true", help="print JSON")
    add("--prompt", metavar="TEXT", help="give the attention maps for this input")
    add("--target", metavar="TEXT", help="and this output (default: for pairs, the greedy one)")
    add("--html", metavar="FILE", help="write those maps as a page")
    add("--data", **_PATHS | {"nargs": "*"}, help="show examples of this, or of the run's own")
    add("--examples", **_COUNT, help="how many of those (default: 5)")
    _objective_arguments(add)
    _pair_arguments(add)
    _vocab_argument(add)
    _checkpoint_argument(add)


def _average_arguments(add: AddArgument) -> None:
    add("--model_dir", required=True, metavar="DIR", help="the run's folder, local or gs://")
    add("--output", required=True, metavar="DIR", help="the new run's folder")
    add("--last", **_COUNT, help="the last N checkpoints (default: 8, or all that there are)")
    add("--checkpoints", **_COUNT, nargs="+", help="or those of these steps")


def _presets_arguments(add: AddArgument) -> None:
    add("names", nargs="*", metavar="NAME", help="only those whose names hold one of these")
    add("--vocab", **_COUNT, default=32768, help="the ids to count with (default: 32768)")
    add("--json", action="store_true", help="print a line of JSON for each")


def _plan_arguments(add: AddArgument) -> None:
    add("--topology", help="such as v5e-256, v5p-1024 or h100-16 (default: the devices at hand)")
    add("--slices", **_COUNT, help="of that TPU topology, in one job (default: 1)")
    add("--measured", metavar="FILE", help="use the rates that mtf check --output has written")
    add("--steps", **_COUNT, help="to give the days for (default: the run's)")
    add("--memory", type=float, metavar="GIB", help="that a device has (default: its own)")
    add("--json", action="store_true", help="print one JSON object")
    add("--html", metavar="FILE", help="also write a page with pictures")
    compiles = {"dest": "compile", "default": None}
    add("--compile", **compiles, action="store_true", help="(default: for a topology, if it can)")
    add("--no_compile", **compiles, action="store_false", help="give the quick estimate alone")
    add(
        "--from", dest="origin", metavar="MODEL", help="a hub name or folder: reads its config.json"
    )
    add("--revision", help="on the hub (default: main)")
    _lora_argument(add)
    _vocab_argument(add)
    _model_arguments(add, needs_run=False)


def _check_arguments(add: AddArgument) -> None:
    add("--mesh", help="such as batch:2,model:4 (default: the devices at hand, along batch)")
    add("--model_dir", metavar="DIR", help="try a save and a restore there, and leave nothing")
    add("--output", metavar="FILE", help="also write the report as JSON, for plan --measured")
    add("--record", metavar="FILE", help="run nothing, and write the checks for JAX alone to run")
    add("--runner", choices=["xla"], help="the only one that it checks")
    _cluster_arguments(add)


def _import_arguments(add: AddArgument) -> None:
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
    add("--target_space_id", **_COUNT, help="of Tensor2Tensor's problem (default: 0)")
    add("--extra_ids", **_COUNT, help="sentinels after --vocab's ids (default: 100, if they fit)")
    add("--revision", help="on the hub (default: main)")
    add("--adapter", metavar="FOLDER", help="a PEFT LoRA adapter for that model, or its hub name")
    _weights_argument(add, default="float32")
    _gin_arguments(add)


def _export_arguments(add: AddArgument) -> None:
    add("--model_dir", required=True, metavar="DIR", help="the run's folder, local or gs://")
    add("--output", required=True, metavar="DIR", help="a new or empty folder")
    add(
        "--format",
        choices=["huggingface", "peft", "saved_model"],
        help="(default: huggingface, with any adapters merged; or saved_model, for a model of "
        "images or arrays that it lacks)",
    )
    _weights_argument(add, default="float32, or for saved_model the run's")
    _checkpoint_argument(add)
    _gin_arguments(add)
    add("--input_length", **_COUNT, help="saved_model: the most ids (default: sequence_length)")
    add("--batch_size", **_COUNT, default=1, help="saved_model: rows decoded at once (default: 1)")
    _search_arguments(add)


def _prepare_arguments(add: AddArgument) -> None:
    add("--data", **_PATHS, required=True, help=_SOURCES)
    add("--output", required=True, metavar="DIR", help="later given to train as its --data")
    _reading_arguments(add)
    _vocab_argument(add)
    add("--workers", **_COUNT, default=0, help="threads that tokenize (default: one a core)")


def _launch_arguments(parser: argparse.ArgumentParser) -> None:
    """The targets of `mtf launch`, `local` and `tpu`, each with its flags."""
    targets = parser.add_subparsers(dest="target", required=True, metavar="TARGET")
    local = targets.add_parser("local", help="several hosts on this machine", allow_abbrev=False)
    local.add_argument("--hosts", type=int, required=True, metavar="N")
    local.add_argument(
        "--gpus_per_host", type=int, default=0, metavar="N", help="to share GPUs out"
    )

    tpu = targets.add_parser("tpu", help="a Cloud TPU", allow_abbrev=False)
    add: AddArgument = tpu.add_argument
    _tpu_arguments(add, required=True)
    add("--runner", choices=["xla", "estimator"], help="(default: the command's, or xla)")
    add("--wait", **_SECONDS, default=1800, help="for the TPU to be ready (default: 1800)")
    add("--on_preemption", metavar="COMMAND", help="run here, to bring a lost TPU back")
    add("--setup", metavar="SCRIPT", help="xla: shell code to run on every worker first")
    add("--python", default="python3", metavar="PATH", help="xla: the workers' (default: python3)")
    add("--workdir", metavar="DIR", help="xla: on the workers (default: their home)")

    for target in local, tpu:
        add = target.add_argument
        add("--max_restarts", **_COUNT, default=0, help="after a failure that is not bad input")
        add("--dry_run", action="store_true", help="print the commands, and run nothing")
        add("job", nargs="+", metavar="-- COMMAND", help="such as: train --model_dir ...")


def build_parser() -> argparse.ArgumentParser:
    """The parser of `mtf` and all its commands."""
    parser = argparse.ArgumentParser(
        prog="mtf",
        description="Train, evaluate and sample models on any mesh of devices.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"mtf_lib {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    # These commands run a model, and so share the flags for placing it.
    for name, summary, add_command_arguments in (
        ("train", "Train a model, or resume its training.", _train_arguments),
        ("sweep", "Search for the best settings, by training with many.", _sweep_arguments),
        ("eval", "Print the loss and other metrics on some data, as JSON.", _eval_arguments),
        (
            "sample",
            "Continue prompts or clips, transcribe sound, or draw images.",
            _sample_arguments,
        ),
        ("score", "Print the log-probability of each pair's target, as JSON.", _score_arguments),
        ("classify", "Print the likeliest classes of images or texts.", _classify_arguments),
        ("attack", "Print how well a classifier stands changed images.", _attack_arguments),
        (
            "play",
            "Print a policy's score in its environment, and record episodes.",
            _play_arguments,
        ),
        ("bleu", "Print the BLEU of a file, or of each checkpoint of a run.", _bleu_arguments),
        ("prune", "Set the smallest weights to zero, and evaluate or save that.", _prune_arguments),
        (
            "inspect",
            "Show a run's settings and variables, its attention, or its data.",
            _inspect_arguments,
        ),
    ):
        subparser = command(name, summary)
        add_command_arguments(subparser.add_argument)
        subparser.set_defaults(vocab=None)
        needs_run = name not in ("bleu", "inspect", "play")
        _model_arguments(
            subparser.add_argument_group("model and placement").add_argument, needs_run
        )
        _cluster_arguments(subparser.add_argument_group("many hosts, under xla").add_argument)
        _estimator_arguments(subparser.add_argument_group("a TPU, under estimator").add_argument)

    serve = command("serve", "Answer OpenAI's API over HTTP, with a page to look inside the model.")
    _serve_arguments(serve.add_argument)
    _model_arguments(serve.add_argument_group("model and placement").add_argument)
    serve.set_defaults(vocab=None)
    plan = command("plan", "Tell what a training job would cost, and whether it fits.")
    _plan_arguments(plan.add_argument)
    check = command("check", "Verify and measure the devices and hosts that it is launched on.")
    _check_arguments(check.add_argument)
    presets = command("presets", "List Tensor2Tensor's presets, with their sizes.")
    _presets_arguments(presets.add_argument)
    average = command("average", "Make a run of the mean of some checkpoints.")
    _average_arguments(average.add_argument)
    prepare = command("prepare", "Tokenize a corpus once, into shards.")
    _prepare_arguments(prepare.add_argument)
    import_ = command("import", "Make a run of a pretrained model.")
    _import_arguments(import_.add_argument)
    export = command("export", "Write a run as a Hugging Face model or a SavedModel.")
    _export_arguments(export.add_argument)
    _launch_arguments(command("launch", "Run a command on many hosts."))
    return parser
