"""`mtf plan`."""

import json
from argparse import Namespace
from pathlib import Path

from mtf_lib.cli.common import configure, with_lora_defaults, with_objective_defaults
from mtf_lib.cli.results import check_page, write_file
from mtf_lib.cluster.chips import GIB
from mtf_lib.cluster.hardware import Hardware
from mtf_lib.config.configuration import Configuration
from mtf_lib.core.layout import DeviceMesh
from mtf_lib.core.narrow_form import FLOAT32
from mtf_lib.data.vocabulary.kinds import IdVocabulary, Vocabulary
from mtf_lib.exchange.hugging_face.folder import CONFIG
from mtf_lib.exchange.hugging_face.hub import download_config, is_hub_name
from mtf_lib.exchange.hugging_face.reading import describe
from mtf_lib.jobs.training.config_file import CONFIG_FILE
from mtf_lib.planning import advice, machines
from mtf_lib.planning.estimate import Estimate
from mtf_lib.planning.job import Job
from mtf_lib.planning.measured import as_measured
from mtf_lib.planning.page import as_page
from mtf_lib.planning.plan import make_plan
from mtf_lib.planning.savings import Savings
from mtf_lib.planning.search import best_layouts
from mtf_lib.planning.tables import as_text
from mtf_lib.system import files
from mtf_lib.system.checks import check_number
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log


def _hardware(options: Namespace, mesh: DeviceMesh | None) -> Hardware:
    """The machine to plan for: that of `--topology`, or else this one. It must suit `mesh`."""
    if options.topology is None:
        machines.prepare(mesh, "xla" if options.compile else options.runner)
        hardware = machines.local_hardware(mesh.size if mesh else None, options.runner)
    else:
        hardware = Hardware.named(options.topology)
    if options.slices is not None:
        hardware = hardware.in_slices(options.slices)
    if options.measured:
        hardware = as_measured(hardware, options.measured)
    if mesh and mesh.size != hardware.devices:
        whose = "Mesh" if options.mesh else "The gin files' mesh"
        cores = ", since its name counts two cores to a chip" if hardware.chip.cores > 1 else ""
        raise UserError(
            f"{whose} '{mesh}' has {mesh.size} devices, but {hardware.name} has "
            f"{hardware.devices}{cores}. Give a --mesh of that size, or only --layout auto."
        )
    if options.memory is None:
        return hardware
    check_number("--memory", options.memory, positive=True)
    return hardware.with_memory(max(int(options.memory * GIB), 1))


def _compiles(options: Namespace, hardware: Hardware) -> bool:
    """Whether to compile the step for exact memory. For a topology, that is done if it can be."""
    if options.compile is not None or options.topology is None:
        return bool(options.compile)
    cause = machines.missing_compiler(hardware)
    if cause:
        log.info("Memory is only estimated: %s", cause)
    return not cause


def _flags(options: Namespace) -> dict[str, int | None]:
    return {"Training.steps": options.steps}


def _imported_settings(options: Namespace) -> tuple[Configuration, Vocabulary]:
    """The settings that the model of `--from` would train with, from its `config.json` alone."""
    if options.model_dir or options.vocab:
        raise UserError(
            "--from names the model and its vocabulary, so leave --model_dir and --vocab out."
        )
    folder = Path(files.absolute(options.origin))
    if not (folder / CONFIG).exists():
        if folder.exists() or not is_hub_name(options.origin):
            raise UserError(f"{options.origin} is no folder with a {CONFIG}.")
        folder = download_config(options.origin, options.revision)
    recipe, vocab_size = describe(folder)
    config = configure(options, _flags(options), None, start=recipe.as_start)
    return config, IdVocabulary(vocab_size)


def _saved_run(options: Namespace) -> str | None:
    """The whole path of `--model_dir`, if that holds a run whose settings are to be planned."""
    base = options.model_dir and files.absolute(options.model_dir)
    if base and files.exists(f"{base}/{CONFIG_FILE}"):
        return base
    if base:
        if not options.gin_file:
            raise UserError(f"{options.model_dir} holds no run. Name a model with --gin_file.")
        log.info("%s holds no run yet, so this is the plan of a new one", options.model_dir)
    return None


def _job(options: Namespace) -> tuple[Configuration, Job]:
    """The settings that the flags describe, and the job to plan."""
    if options.revision and not options.origin:
        raise UserError("--revision is for the model that --from names on the hub.")
    base = None if options.origin else _saved_run(options)
    options = with_objective_defaults(with_lora_defaults(options, base), base)
    vocabulary = None
    if options.origin:
        config, vocabulary = _imported_settings(options)
    else:
        # Another objective is a new job, whose reference is the run that it starts from.
        start = {"Training.init_from": base if options.objective else None}
        config = configure(options, _flags(options) | start, base)
    objective = config.loaded_objective(base)
    trains_some = config.run.lora or config.update.frozen or objective.open_frozen_runs()
    trains = bool(trains_some) or options.weights in (None, FLOAT32)
    if trains:
        config.narrow_only_untrained(is_asked_for=False)
    else:
        log.info(
            "Without --lora, no %s weight can be trained. This is the plan of one pass forward",
            options.weights,
        )
    model = config.any_model(vocabulary or config.sized_vocabulary())
    return config, Job(
        model, config.update, config.data, objective, trains, config.plan.eval_decode
    )


def run(options: Namespace) -> None:
    """Prints what a job would need of memory and time, without running it."""
    check_page(options.html)
    config, job = _job(options)
    from_a_file = options.topology and not options.mesh  # Its mesh may be for another topology.
    mesh = None if config.chooses_layout and from_a_file else config.mesh
    hardware = _hardware(options, mesh)
    runners_up: list[Estimate] = []
    savings = Savings()
    if config.chooses_layout:
        best, *runners_up = best_layouts(job, hardware)
        savings = best.savings
        job = job.saving(savings)
        placement = best.placement
    else:
        placement = config.placement(mesh or DeviceMesh((("batch", hardware.devices),)))
    step = job.step(placement)
    placement.check_names(step.graph.dimension_names)

    compiled = None
    if _compiles(options, hardware):
        compiled = machines.compiled(step, hardware, here=options.topology is None)
    plan = make_plan(job, step, hardware, compiled, runners_up, savings, config.plan.steps)
    print(json.dumps(plan) if options.json else as_text(plan))
    if not compiled and advice.is_narrow(plan["bytes_per_device"], plan["memory_limit"]):
        log.warning("It only just fits. %s", advice.NARROW)
    if plan["fits"] and not plan["evaluation"]["fits"]:
        log.warning(
            "Training fits, but evaluation does not: it drops no token, so its experts may need "
            "more. Raise Update.microbatches, or set MixtureOfExperts.eval_capacity_factor."
        )
    if options.html:
        write_file(options.html, as_page(plan))
