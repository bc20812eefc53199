"""The `mtf` command: runs a subcommand, and turns its errors into a message and a status."""

import gc
import importlib
import keyword
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence

from mtf_lib.cli.arguments import build_parser
from mtf_lib.cli.console import show_log
from mtf_lib.system import head_start
from mtf_lib.system.allocator import collect_garbage_seldom, keep_freed_memory
from mtf_lib.system.errors import BAD_INPUT, FAILED, SIGNALLED, Interrupted, JobError, UserError
from mtf_lib.system.progress import log


def _leave_gpus_to_the_runner(options: Namespace) -> None:
    """Hides the GPUs from TensorFlow, unless it is to run the command's steps itself."""
    from mtf_lib.compat.tensorflow import hide_gpus_from_tensorflow
    from mtf_lib.runners.choice import default_runner

    if (getattr(options, "runner", None) or default_runner()) != "estimator":
        hide_gpus_from_tensorflow()


def run(arguments: Sequence[str] | None = None) -> int:
    """Runs the command in `arguments`, or in `sys.argv`, and returns its exit status."""
    options = build_parser().parse_args(arguments)
    show_log()
    try:
        # `launch` loads no TensorFlow, and of many hosts only the first speaks.
        is_quiet = options.command == "launch" or getattr(options, "host_id", None)
        if "tensorflow" not in sys.modules and not is_quiet:
            log.info("Loading TensorFlow")
        module = f"{options.command}_" if keyword.iskeyword(options.command) else options.command
        command = importlib.import_module(f"mtf_lib.cli.{module}")
        if "tensorflow" in sys.modules:
            _leave_gpus_to_the_runner(options)
        return command.run(options) or 0
    except (UserError, JobError) as error:
        log.error("Error: %s", error)
        return BAD_INPUT if isinstance(error, UserError) else FAILED
    except MemoryError:
        log.error("Error: This does not fit in memory. Lower batch_size or sequence_length.")
        return BAD_INPUT
    except Interrupted as stop:
        log.info("%s", stop)
        return SIGNALLED + stop.signal_number
    except KeyboardInterrupt:
        return SIGNALLED + signal.SIGINT
    except BrokenPipeError:
        return SIGNALLED + signal.SIGPIPE


def main() -> None:
    """The entry point of the `mtf` program."""
    keep_freed_memory()
    collect_garbage_seldom()
    status = run()
    if status == SIGNALLED + signal.SIGPIPE:  # Python would try again to write what is left.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if status and head_start.is_any_running():  # The compiler may need minutes more.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    gc.freeze()  # On its way out, Python would otherwise take a second to collect it all.
    sys.exit(status)
