"""Measures each host's memory while 4 processes restore a model of over 1 GB, split 4 ways."""

import subprocess
import sys
import tempfile

import as_the_command  # noqa: F401
import psutil

from mtf_lib.cluster.launchers import local_commands
from mtf_lib.cluster.processes import Command, run_together

HOSTS = 4
SIZE = {"d_model": 2048, "d_ff": 8192, "num_heads": 16, "d_kv": 128, "num_layers": 6}
MESH = f"--mesh=model:{HOSTS}"


def peak_bytes() -> int:
    with open("/proc/self/status") as status:
        return 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))


def restore(arguments: list[str]) -> None:
    from mtf_lib.checkpoint.reading import candidates
    from mtf_lib.cli.arguments import build_parser
    from mtf_lib.cli.common import configure, started_runner
    from mtf_lib.jobs.restoring import restore_first
    from mtf_lib.jobs.steps import evaluation_step

    options = build_parser().parse_args(arguments)
    config = configure(options, {}, options.model_dir)
    with started_runner(options, config) as runner:
        vocabulary = config.vocabulary()
        variables = evaluation_step(config.model(vocabulary), runner.placement, 1, 1).variables
        before = psutil.Process().memory_info().rss
        restore_first(runner, candidates(options.model_dir), variables, vocabulary)
        whole = sum(4 * variable.shape.size for variable in variables.values())
        print(
            f"host {runner.hosts.index}: peak {(peak_bytes() - before) / 1e6:.0f} MB above its "
            f"{before / 1e6:.0f} MB at rest. Its share is {whole / HOSTS / 1e6:.0f} of "
            f"{whole / 1e6:.0f} MB.",
            flush=True,
        )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        bindings = [f"--gin_param={name}={value}" for name, value in SIZE.items()]
        # It is saved from one device, so that every host has to cut its slices out.
        train = ["train", f"--model_dir={folder}", "--gin_file=models/lm_base.gin", *bindings]
        subprocess.run([sys.executable, "-m", "mtf_lib", *train, "--steps=0"], check=True)
        hosts = local_commands(["eval", f"--model_dir={folder}", MESH], HOSTS)
        commands = [Command([sys.executable, __file__, *x.arguments[3:]], x.label) for x in hosts]
        sys.exit(run_together(commands))


if __name__ == "__main__":
    restore(sys.argv[1:]) if sys.argv[1:] else main()
