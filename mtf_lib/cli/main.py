"""The `mtf` command: runs a subcommand, and turns its errors into a message and a status."""

import importlib
import signal
import sys
from collections.abc import Sequence

from mtf_lib.cli.arguments import build_parser
from mtf_lib.cli.console import show_log
from mtf_lib.core.errors import Interrupted, JobError, UserError
from mtf_lib.core.progress import log

_SIGNALLED = 128


def run(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    options = build_parser().parse_args(arguments)
    show_log()
    try:
        if "tensorflow" not in sys.modules:
            log.info("Loading TensorFlow")
        importlib.import_module(f"mtf_lib.cli.{options.command}").run(options)
    except (UserError, JobError) as error:
        log.error("Error: %s", error)
        return 2 if isinstance(error, UserError) else 1
    except Interrupted as stop:
        log.info("%s", stop)
        return _SIGNALLED + stop.signal_number
    except KeyboardInterrupt:
        return _SIGNALLED + signal.SIGINT
    except BrokenPipeError:
        return _SIGNALLED + signal.SIGPIPE
    return 0


def main() -> None:
    sys.exit(run())
