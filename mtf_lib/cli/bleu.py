"""`mtf bleu`."""

import hashlib
import math
from argparse import Namespace
from contextlib import closing

from mtf_lib.checkpoint.reading import Checkpoint
from mtf_lib.cli.common import check_alone, configure, started_runner, trained_run
from mtf_lib.data.readers.formats import holds_records
from mtf_lib.decoding.choice import Sampling
from mtf_lib.decoding.steps import choose_strategy
from mtf_lib.jobs.metrics_log import MetricsLog, as_json
from mtf_lib.jobs.restoring import agreed_candidates, restore_first
from mtf_lib.jobs.sampling.requests import Generation
from mtf_lib.jobs.sampling.text import Sampler
from mtf_lib.system import files, text_files
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log
from mtf_lib.system.stored import DamagedError
from mtf_lib.tools.bleu import aligned_lines, bleu


def _of_a_run(options: Namespace) -> None:
    sources, references = aligned_lines(options.input, options.reference, encoding=options.encoding)
    strategy = choose_strategy(beam_size=options.beam_size, length_penalty=options.length_penalty)
    which, options.checkpoint = options.checkpoint, options.checkpoint or "latest"
    model_dir = trained_run(options)
    config = configure(options, {}, model_dir)
    vocabulary = config.vocabulary()
    model = config.model(vocabulary)
    generation = Generation(options.max_new_tokens, strategy or Sampling(0), config.data.truncate)
    facts = sources, references, generation, options.tokenize, options.gin_file, options.gin_param
    folder = f"{model_dir}/bleu-{hashlib.sha256(ascii(facts).encode()).hexdigest()[:8]}"
    files.make_folder(folder)

    with (
        started_runner(options, config) as runner,
        closing(MetricsLog(folder, math.inf)) as results,
    ):
        size = (
            config.data.in_microbatches(config.update.microbatches).batch_size,
            config.data.in_microbatches(config.update.microbatches).batch_tokens,
        )
        sampler = Sampler(runner, model, vocabulary, generation, *size)

        def translate(checkpoint: Checkpoint, path: str) -> None:
            restore_first(runner, [checkpoint], sampler.variables, vocabulary)
            lines = [" ".join(x.splitlines()) + "\n" for x in sampler(sources, config.run.seed)]
            if runner.hosts.leads:
                files.write_atomically(path, "".join(lines))

        choices = agreed_candidates(runner, model_dir, options.checkpoint)
        for checkpoint in choices[:1] if which else choices[::-1]:
            path = f"{folder}/step-{checkpoint.step:08d}.txt"
            is_new = not runner.hosts.exchange("bleu", files.exists(path))[0]
            try:
                if is_new:
                    translate(checkpoint, path)
            except DamagedError as error:
                if which:
                    raise
                log.warning("Passed over step %d. %s", checkpoint.step, error)
                continue
            if runner.hosts.leads:
                translations = [line.strip() for _, line in text_files.read_lines(path)]
                record = {"step": checkpoint.step} | bleu(
                    translations, references, options.tokenize
                )
                print(as_json(record), flush=True)
                if is_new:
                    results.add(record)
                    results.flush()
    log.info("The translations are in %s", folder)


def run(options: Namespace) -> None:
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
        _of_a_run(options)
    else:
        raise UserError(
            "Give --translation FILE, or else --model_dir and the --input to translate."
        )
