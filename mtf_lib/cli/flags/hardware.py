"""The flags of the commands that plan for hardware, test it and launch on it."""

import argparse

from mtf_lib.cli.flags.shared import (
    COUNT,
    SECONDS,
    AddArgument,
    cluster_flags,
    lora_flag,
    model_flags,
    objective_flag,
    tpu_flags,
    vocab_flag,
)


def plan_flags(add: AddArgument) -> None:
    """Adds those of `mtf plan`."""
    add("--topology", help="such as v5e-256, v5p-1024 or h100-16 (default: the devices at hand)")
    add("--slices", **COUNT, help="of that TPU topology, in one job (default: 1)")
    add("--measured", metavar="FILE", help="use the rates that mtf check --output has written")
    add("--steps", **COUNT, help="to give the days for (default: the run's)")
    add("--memory", type=float, metavar="GIB", help="that a device has (default: its own)")
    add("--json", action="store_true", help="print one JSON object")
    add("--html", metavar="FILE", help="also write a page with pictures")
    compiles = {"dest": "compile", "default": None}
    add(
        "--compile",
        **compiles,
        action="store_true",
        help="get exact memory from the compiler (default: for a topology, if it can)",
    )
    add("--no_compile", **compiles, action="store_false", help="give the quick estimate alone")
    add(
        "--from", dest="origin", metavar="MODEL", help="a hub name or folder: reads its config.json"
    )
    add("--revision", help="on the hub (default: main)")
    lora_flag(add)
    objective_flag(add)
    vocab_flag(add)
    model_flags(add, needs_run=False)


def check_flags(add: AddArgument) -> None:
    """Adds those of `mtf check`."""
    add("--mesh", help="such as batch:2,model:4 (default: the devices at hand, along batch)")
    add("--model_dir", metavar="DIR", help="try a save and a restore there, and leave nothing")
    add("--output", metavar="FILE", help="also write the report as JSON, for plan --measured")
    add("--record", metavar="FILE", help="run nothing, and write the checks for JAX alone to run")
    add("--runner", choices=["xla"], help="the only one that it checks")
    cluster_flags(add)


def launch_flags(parser: argparse.ArgumentParser) -> None:
    """The targets of `mtf launch`, `local` and `tpu`, each with its flags."""
    targets = parser.add_subparsers(dest="target", required=True, metavar="TARGET")

    def add_target(name: str, summary: str) -> argparse.ArgumentParser:
        return targets.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    local = add_target("local", "Run a command as several hosts on this machine.")
    local.add_argument("--hosts", type=int, required=True, metavar="N", help="processes to start")
    local.add_argument(
        "--gpus_per_host", type=int, default=0, metavar="N", help="to share GPUs out"
    )

    tpu = add_target("tpu", "Run a command on every worker of a Cloud TPU.")
    add: AddArgument = tpu.add_argument
    tpu_flags(add, required=True)
    add(
        "--runner",
        choices=["xla", "estimator"],
        help="what runs the steps (default: the command's, or xla)",
    )
    add("--wait", **SECONDS, default=1800, help="for the TPU to be ready (default: 1800)")
    add("--on_preemption", metavar="COMMAND", help="run here, to bring a lost TPU back")
    add("--setup", metavar="SCRIPT", help="xla: shell code to run on every worker first")
    add("--python", default="python3", metavar="PATH", help="xla: the workers' (default: python3)")
    add("--workdir", metavar="DIR", help="xla: on the workers (default: their home)")

    for target in local, tpu:
        add = target.add_argument
        add("--max_restarts", **COUNT, default=0, help="after a failure that is not bad input")
        add("--dry_run", action="store_true", help="print the commands, and run nothing")
        add("job", nargs="+", metavar="-- COMMAND", help="such as: train --model_dir ...")
