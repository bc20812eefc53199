"""The command line. Imports nothing slow, so that `--help` answers at once."""

import argparse
from collections.abc import Callable
from typing import Any

from mtf_lib import __version__
from mtf_lib.core.layout import DEFAULT_LAYOUT

Add = Callable[..., Any]

_DATA = {"nargs": "+", "action": "extend", "metavar": "PATH"}
_COUNT = {"type": int, "metavar": "N"}


def _model_arguments(add: Add) -> None:
    add("--model_dir", required=True, metavar="DIR", help="the run's folder, local or gs://")
    repeated = {"action": "append", "default": []}
    add("--gin_file", **repeated, metavar="FILE", help="your own, or such as models/lm_base.gin")
    add("--gin_param", **repeated, metavar="BINDING", help="such as d_model=256")
    add("--module_import", **repeated, metavar="MODULE", help="a module with gin configurables")
    add("--mesh", help="such as batch:2,model:4 (default: the devices at hand, along batch)")
    add("--layout", help=f"(default: the run's, or {DEFAULT_LAYOUT})")
    add("--seed", **_COUNT, help="(default: the run's, or 0)")
    add("--runner", choices=["xla", "estimator"], help="(default: xla, where it can run)")


def _checkpoint_argument(add: Add) -> None:
    add("--checkpoint", default="latest", metavar="WHICH", help="latest (default), best, or a step")


def _vocab_argument(add: Add) -> None:
    add("--vocab", help="bytes (default), a SentencePiece model, or the size of one to train")


def _train(add: Add) -> None:
    add("--data", **_DATA, help="files, globs, folders or tfds:NAME (default: built-in text)")
    add("--eval_data", **_DATA, help="the same, to evaluate on")
    add("--holdout", type=float, metavar="SHARE", help="or evaluate on this last share of --data")
    _vocab_argument(add)
    add("--steps", **_COUNT, help="the total, counting earlier launches (default: 1000)")
    add("--log_every", **_COUNT, help="steps between lines of metrics.jsonl (default: 10)")
    add("--eval_every", **_COUNT, help="(default: 500; 0 is only at the end)")
    add("--save_every", **_COUNT, help="(default: 500; 0 is only at the end)")
    add("--patience", **_COUNT, help="stop after N evaluations without a new best")
    add("--init_from", metavar="DIR", help="start from this run's weights, with a new optimizer")


def _eval(add: Add) -> None:
    add("--data", **_DATA, help="(default: what the run evaluated on)")
    _vocab_argument(add)
    _checkpoint_argument(add)


def _sample(add: Add) -> None:
    add("--prompt", action="append", metavar="TEXT", help="may be repeated (default: none)")
    add("--input", metavar="FILE", help="prompts, one a line")
    add("--output", metavar="FILE", help="(default: standard output)")
    add("--json", action="store_true", help='print a line of {"input", "output"} for each')
    add("--max_new_tokens", **_COUNT, default=128, help="(default: 128)")
    add("--temperature", type=float, default=1.0, metavar="T", help="0 is greedy (default: 1)")
    add("--top_k", **_COUNT, default=0, help="choose among the N likeliest tokens")
    add("--top_p", type=float, default=1.0, metavar="P", help="or the fewest that add up to P")
    add(
        "--truncate",
        choices=["start", "end", "error"],
        default="start",
        help="which end to cut from a prompt that is too long (default: start)",
    )
    _vocab_argument(add)
    _checkpoint_argument(add)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mtf",
        description="Train, evaluate and sample models on any mesh of devices.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"mtf_lib {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    for name, summary, own_arguments in (
        ("train", "Train a model, or resume its training.", _train),
        ("eval", "Print the loss on some data, as JSON.", _eval),
        ("sample", "Continue prompts.", _sample),
    ):
        sub = command(name, summary)
        own_arguments(sub.add_argument)
        _model_arguments(sub.add_argument_group("model and placement").add_argument)
    return parser
