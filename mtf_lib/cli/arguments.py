"""The commands of `mtf`, by what they are for, and their parser."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass

from mtf_lib import __version__
from mtf_lib.cli.flags import hardware, runs, shared, training, using


@dataclass(frozen=True)
class Command:
    """A command's summary, and the function that adds its own flags.

    Attributes:
        places_a_model: It has the flags that choose a run, a mesh and a layout.
        spans_hosts: It has those for a job on many hosts, or on a TPU.
        needs_run: `--model_dir` is required.
    """

    summary: str
    add_flags: Callable[[shared.AddArgument], None] | None
    places_a_model: bool = False
    spans_hosts: bool = False
    needs_run: bool = True


def _job(
    summary: str, add_flags: Callable[[shared.AddArgument], None], needs_run: bool = True
) -> Command:
    """A command that runs a model on any devices."""
    return Command(summary, add_flags, places_a_model=True, spans_hosts=True, needs_run=needs_run)


COMMANDS = {
    "Train a model": {
        "train": _job("Train a model, or resume its training.", training.train_flags),
        "sweep": _job("Search for the best settings, by training with many.", training.sweep_flags),
        "prepare": Command("Tokenize a corpus once, into shards.", training.prepare_flags),
        "presets": Command("List Tensor2Tensor's presets, with their sizes.", runs.presets_flags),
    },
    "Measure it": {
        "eval": _job("Print the loss and other metrics on some data, as JSON.", using.eval_flags),
        "score": _job(
            "Print the log-probability of each pair's target, as JSON.", using.score_flags
        ),
        "bleu": _job(
            "Print the BLEU of a file, or of each checkpoint of a run.",
            using.bleu_flags,
            needs_run=False,
        ),
        "attack": _job("Print how well a classifier stands changed images.", using.attack_flags),
        "inspect": _job(
            "Show a run's settings and variables, its attention, or its data.",
            runs.inspect_flags,
            needs_run=False,
        ),
    },
    "Use it": {
        "sample": _job(
            "Continue prompts or clips, transcribe sound, or draw images.", using.sample_flags
        ),
        "classify": _job("Print the likeliest classes of images or texts.", using.classify_flags),
        "play": _job(
            "Print a policy's score in its environment, and record episodes.",
            using.play_flags,
            needs_run=False,
        ),
        "serve": Command(
            "Answer OpenAI's API over HTTP, with a page to look inside.",
            using.serve_flags,
            places_a_model=True,
        ),
    },
    "Bring weights in, change them, or take them out": {
        "import": Command("Make a run of a pretrained model.", runs.import_flags),
        "average": Command("Make a run of the mean of some checkpoints.", runs.average_flags),
        "prune": _job(
            "Set the smallest weights to zero, and evaluate or save that.", runs.prune_flags
        ),
        "export": Command(
            "Write a run as a Hugging Face model or a SavedModel.", runs.export_flags
        ),
    },
    "Go to more hardware": {
        "plan": Command(
            "Tell what a training job would cost, and whether it fits.", hardware.plan_flags
        ),
        "check": Command(
            "Verify and measure the devices and hosts that it is launched on.", hardware.check_flags
        ),
        "launch": Command("Run a command on many hosts.", None),
    },
}


def _overview() -> str:
    """The commands under their headings, for `mtf --help`."""
    lines = []
    for heading, commands in COMMANDS.items():
        lines.append(f"{heading}:")
        lines += [f"  {name:<10}{command.summary}" for name, command in commands.items()]
        lines.append("")
    return "\n".join([*lines, "`mtf COMMAND --help` gives a command's flags."])


def _add_flags(parser: argparse.ArgumentParser, command: Command) -> None:
    """Gives a command's parser its own flags, and then the groups that it shares with others."""
    if command.add_flags:
        command.add_flags(parser.add_argument)
    if command.places_a_model:
        parser.set_defaults(vocab=None)
        group = parser.add_argument_group("model and placement")
        shared.model_flags(group.add_argument, command.needs_run)
    if command.spans_hosts:
        shared.cluster_flags(parser.add_argument_group("many hosts, under xla").add_argument)
        shared.estimator_flags(parser.add_argument_group("a TPU, under estimator").add_argument)


def build_parser() -> argparse.ArgumentParser:
    """The parser of `mtf` and all its commands."""
    parser = argparse.ArgumentParser(
        prog="mtf",
        usage="mtf [-h] [--version] COMMAND ...",
        description=f"Train, evaluate and serve models on any mesh of devices.\n\n{_overview()}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"mtf_lib {__version__}")
    parsers = parser.add_subparsers(
        prog="mtf", dest="command", required=True, metavar="COMMAND", help=argparse.SUPPRESS
    )
    for commands in COMMANDS.values():
        for name, command in commands.items():
            _add_flags(
                parsers.add_parser(name, description=command.summary, allow_abbrev=False), command
            )
    hardware.launch_flags(parsers.choices["launch"])
    return parser
