"""`mtf attack`."""

import posixpath
from argparse import Namespace
from dataclasses import replace

from mtf_lib.cli.common import configure, loaded_run, trained_run
from mtf_lib.config.frozen import open_frozen_run
from mtf_lib.data.images.pictures import as_png, contact_sheet
from mtf_lib.jobs.metrics_log import as_json
from mtf_lib.jobs.sampling.gallery import check_replaceable
from mtf_lib.layers.attacks import Attack
from mtf_lib.system import files
from mtf_lib.system.checks import check_number
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log
from mtf_lib.tools.attacking import Attacker, check_surrogate

_EPSILONS = (0, 1, 2, 4, 8, 16)


def run(options: Namespace) -> None:
    """Prints a line of a classifier's metrics for each size of attack."""
    epsilons = options.epsilon or _EPSILONS
    for epsilon in epsilons:
        check_number("--epsilon", epsilon)
    if options.steps is not None and options.attack == "fgsm":
        raise UserError("--attack fgsm takes one step, and so no --steps.")
    attack = Attack(options.attack, steps=Attack.steps if options.steps is None else options.steps)
    picture = options.output and files.absolute(options.output)
    if picture:
        check_replaceable(picture)
    config = configure(options, {}, trained_run(options))
    model = config.any_model(config.vocabulary())
    if not model.classifies_images:
        raise UserError(f"mtf attack is for a classifier of images, unlike {type(model).__name__}.")
    surrogate = open_frozen_run("surrogate", options.surrogate) if options.surrogate else None
    if surrogate:
        check_surrogate(surrogate, model)
    with loaded_run(options, config) as loaded:
        data = replace(config.data, evaluation=options.data) if options.data else config.data
        rows = data.evaluation_rows(loaded.vocabulary, model.example_format)
        attacker = Attacker(loaded, attack, surrogate)
        is_leader = loaded.runner.hosts.is_leader
        shown = []
        for epsilon in epsilons:
            figures, images = attacker(rows, epsilon)
            shown += list(images)
            if is_leader:
                print(as_json({"attack": attack.kind, "epsilon": epsilon, **figures}), flush=True)
        if picture and is_leader:
            files.make_folder(posixpath.dirname(picture))
            files.write_atomically(picture, as_png(contact_sheet(shown, columns=len(images))))
            log.info("%s has a row of examples for each epsilon", picture)
