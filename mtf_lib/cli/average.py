"""`mtf average`."""

from argparse import Namespace

from mtf_lib.checkpoint.reading import candidates
from mtf_lib.jobs.training.ownership import check_unused
from mtf_lib.system import files
from mtf_lib.system.checks import check_count
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log
from mtf_lib.tools.averaging import averaged
from mtf_lib.tools.derived_runs import write_derived

_USUAL_COUNT = 8


def run(options: Namespace) -> None:
    """Writes a new run whose weights are the mean of several checkpoints'."""
    model_dir = files.absolute(options.model_dir)
    output = files.absolute(options.output)
    if options.checkpoints and options.last is not None:
        raise UserError("Give --last or --checkpoints, not both.")
    if options.checkpoints:
        chosen = [candidates(model_dir, str(step))[0] for step in sorted(set(options.checkpoints))]
    else:
        count = _USUAL_COUNT if options.last is None else options.last
        check_count("--last", count)
        chosen = candidates(model_dir)[:count][::-1]
        if options.last and len(chosen) < count:
            raise UserError(
                f"{model_dir} has {len(chosen)} checkpoint(s), not {count}. Retention.keep_last "
                "says how many a run keeps."
            )
    check_unused(output, "--output")
    write_derived(chosen[-1], output, averaged(chosen))
    steps = ", ".join(str(checkpoint.step) for checkpoint in chosen)
    log.info("Averaged the steps %s. The run is in %s", steps, output)
