"""`mtf prune`."""

from argparse import Namespace

from mtf_lib.checkpoint.reading import candidates
from mtf_lib.cli.common import (
    check_alone,
    configure,
    evaluation_rows,
    loaded_run,
    pair_flags,
    trained_run,
)
from mtf_lib.core.layout import Placement
from mtf_lib.core.variable import as_weights
from mtf_lib.jobs.metrics_log import as_json
from mtf_lib.jobs.restoring import agreed_candidates, fitting_source, view_for
from mtf_lib.jobs.steps import model_variables
from mtf_lib.jobs.training.ownership import check_unused
from mtf_lib.system import files
from mtf_lib.system.checks import check_number
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log, summarize_names
from mtf_lib.tools.derived_runs import write_derived
from mtf_lib.tools.pruning import Pruned, chosen_weights

_SWEEP = [tenths / 10 for tenths in range(10)]


def run(options: Namespace) -> None:
    """Evaluates a run at each sparsity, and with `--output` saves one pruned copy of it."""
    sparsities = options.sparsity or _SWEEP
    output = options.output and files.absolute(options.output)
    for sparsity in sparsities:
        check_number("--sparsity", sparsity, below=1)
    if output:
        if len(sparsities) > 1:
            raise UserError("--output saves one result, so give it one --sparsity.")
        check_unused(output, "--output")
    model_dir = trained_run(options)
    config = configure(options, pair_flags(options), model_dir)
    vocabulary = config.vocabulary()
    model = config.any_model(vocabulary)
    if config.run.lora:
        raise UserError(
            "An adapter would fill the zeros in again. Merge it first: mtf train --steps 0 "
            f"--init_from {options.model_dir} --gin_param Run.lora=None, into a new --model_dir."
        )
    objective = config.loaded_objective(model_dir)
    variables = as_weights(model_variables(model, Placement(), objective))
    weights = chosen_weights(variables, options.variables, options.keep)
    log.info("Pruning %s", summarize_names(x.name for x in weights))

    if output and not options.data:
        check_alone(options, "`mtf prune --output` without --data")
        checkpoint = candidates(model_dir, options.checkpoint)[0]
        fitting_source(checkpoint, variables, vocabulary, view_for(model))
        pruned = Pruned(checkpoint, weights, sparsities[0], options.by)
        write_derived(checkpoint, output, pruned.slices())
        print(as_json({"sparsity": sparsities[0], **pruned.counts}))
        return
    rows = evaluation_rows(options, config.data, vocabulary, objective.examples(model))
    with loaded_run(options, config) as loaded:
        runner = loaded.runner
        evaluator = loaded.evaluator(rows)
        checkpoint = agreed_candidates(runner, model_dir, options.checkpoint)[0]
        fitting_source(checkpoint, variables, vocabulary, view_for(model))
        for sparsity in sparsities:
            pruned = Pruned(checkpoint, weights, sparsity, options.by)
            loaded.restore(evaluator.variables, [checkpoint], pruned.view)
            result = {"sparsity": sparsity, **pruned.counts, **evaluator()}
            if runner.hosts.is_leader:
                print(as_json(result), flush=True)
        if output and runner.hosts.is_leader:
            write_derived(checkpoint, output, pruned.slices())
