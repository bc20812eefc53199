"""`mtf bleu`."""

import math
from argparse import Namespace
from contextlib import closing

from mtf_lib.checkpoint.reading import Checkpoint
from mtf_lib.cli.common import check_alone, configure, loaded_run, results_key, trained_run
from mtf_lib.data.readers.formats import holds_records
from mtf_lib.decoding.choice import Sampling
from mtf_lib.decoding.steps import choose_strategy
from mtf_lib.jobs.metrics_log import MetricsLog, as_json
from mtf_lib.jobs.restoring import agreed_candidates
from mtf_lib.jobs.sampling.requests import Generation
from mtf_lib.system import files, text_files
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log
from mtf_lib.system.stored import DamagedError
from mtf_lib.tools.bleu import aligned_lines, bleu


def _score_checkpoints(options: Namespace) -> None:
    """Translates `--input` with each checkpoint of a run, or the chosen one, and prints BLEU.

    The translations are kept in the run's folder, so that a later call only scores them.
    """
    sources, references = aligned_lines(options.input, options.reference, encoding=options.encoding)
    strategy = choose_strategy(beam_size=options.beam_size, length_penalty=options.length_penalty)
    is_one_checkpoint = bool(options.checkpoint)
    options.checkpoint = options.checkpoint or "latest"
    model_dir = trained_run(options)
    config = configure(options, {}, model_dir)
    config.model(config.vocabulary())  # It must be one of text.
    generation = Generation(options.max_new_tokens, strategy or Sampling(0), config.data.truncate)
    # Other texts or settings get another folder.
    key = results_key(options, sources, references, generation, options.tokenize)
    folder = f"{model_dir}/bleu-{key}"
    files.make_folder(folder)

    with (
        loaded_run(options, config) as loaded,
        closing(MetricsLog(folder, math.inf)) as results,
    ):
        runner = loaded.runner
        sampler = loaded.unloaded_sampler(generation)

        def translate(checkpoint: Checkpoint, path: str) -> None:
            """Writes a checkpoint's translations of the sources to `path`, one a line."""
            loaded.restore(sampler.variables, [checkpoint])
            outputs = sampler(sources, config.run.seed)
            lines = [" ".join(output.splitlines()) + "\n" for output in outputs]
            if runner.hosts.is_leader:
                files.write_atomically(path, "".join(lines))

        newest_first = agreed_candidates(runner, model_dir, options.checkpoint)
        for checkpoint in newest_first[:1] if is_one_checkpoint else reversed(newest_first):
            path = f"{folder}/step-{checkpoint.step:08d}.txt"
            # All hosts must translate together, so they all go by what the leader sees.
            exists_for_leader, *_ = runner.hosts.exchange("bleu", files.exists(path))
            is_new = not exists_for_leader
            try:
                if is_new:
                    translate(checkpoint, path)
            except DamagedError as error:
                if is_one_checkpoint:
                    raise
                log.warning("Passed over step %d. %s", checkpoint.step, error)
                continue
            if runner.hosts.is_leader:
                translations = [line.strip() for _, line in text_files.read_lines(path)]
                scores = bleu(translations, references, options.tokenize)
                record = {"step": checkpoint.step} | scores
                print(as_json(record), flush=True)
                if is_new:
                    results.add(record)
                    results.flush()
    log.info("The translations are in %s", folder)


def run(options: Namespace) -> None:
    """Prints the BLEU of `--translation`, or of a run's translations of `--input`."""
    for path in filter(None, (options.input, options.translation, options.reference)):
        if holds_records(path):
            raise UserError(
                f"{path} is named as a table or as JSON, but mtf bleu reads plain text, one "
                "sentence a line. For the BLEU of pairs, see mtf eval."
            )
    if options.translation and not (options.model_dir or options.input):
        if options.checkpoint or options.beam_size > 1 or options.max_new_tokens is not None:
            raise UserError("--translation is only scored, so it takes no setting of decoding.")
        check_alone(options, "`mtf bleu --translation`")
        translations, references = aligned_lines(
            options.translation, options.reference, encoding=options.encoding
        )
        print(as_json(bleu(translations, references, options.tokenize)))
    elif options.model_dir and options.input and not options.translation:
        _score_checkpoints(options)
    else:
        raise UserError(
            "Give --translation FILE, or else --model_dir and the --input to translate."
        )
