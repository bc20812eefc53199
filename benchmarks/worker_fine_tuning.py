"""Fine-tunes an imported model by the `mtf train` command itself, a step for each turn."""

import tempfile
from unittest import mock

import as_the_command  # noqa: F401
from smol_lm import ROWS
from workload import request, serve_steps

from mtf_lib.cli.main import run
from mtf_lib.jobs.training.run_folder import RunFolder


def main(base: str, text: str, lora: int) -> None:
    model_dir = tempfile.mkdtemp(dir=f"{base}/..")
    command = ["train", f"--model_dir={model_dir}", f"--init_from={base}", f"--data={text}", *ROWS]
    command += ["--steps=500", "--log_every=1", *[f"--lora={lora}"] * bool(lora)]

    def train(after_step):
        # Steps this long are started one at a time, so nothing runs while the peer has its turn.
        with mock.patch.object(RunFolder, "log", lambda _, line: after_step(line["loss"])):
            run(command)

    serve_steps(0, train)


if __name__ == "__main__":
    main(**request())
