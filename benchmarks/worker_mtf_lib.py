"""Runs a workload with a shipped model, through what `mtf train` and `mtf sample` use."""

import itertools
from collections.abc import Mapping

import as_the_command  # noqa: F401
import numpy as np
from workload import Workload, request, serve

import mtf_lib
from mtf_lib.checkpoint.reading import candidates
from mtf_lib.config.configuration import Configuration
from mtf_lib.core.layout import Placement
from mtf_lib.core.step import Step
from mtf_lib.core.variable import Variable
from mtf_lib.data.vocabulary.kinds import IdVocabulary
from mtf_lib.decoding.choice import Sampling
from mtf_lib.jobs.sampling.requests import Generation
from mtf_lib.jobs.sampling.text import Sampler
from mtf_lib.jobs.training.step import training_step
from mtf_lib.runners.xla import devices
from mtf_lib.runners.xla.lowering import lower
from mtf_lib.runners.xla.runner import XlaRunner


def configuration(w: Workload) -> Configuration:
    return Configuration(*w.gin())


def build(w: Workload, placement: Placement) -> Step:
    config = configuration(w)
    model = config.model(IdVocabulary(w.vocab))
    return training_step(model, config.update, placement, w.rows, w.length)


def started() -> XlaRunner:
    devices.start(None)
    return XlaRunner(Placement())


def load(runner: XlaRunner, w: Workload, variables: Mapping[str, Variable]) -> int:
    """Returns the number of parameters."""
    runner.initialize(list(variables.values()), seed=0)
    runner.restore(
        [variables[name] for name in w.shapes],
        lambda name, index: w.weight(name).reshape(variables[name].shape.to_integer_list)[index],
    )
    return sum(x.shape.size for x in variables.values() if x.trainable)


def train(**sizes: object) -> None:
    w, runner = Workload(**sizes), started()
    step = build(w, runner.placement)
    parameters, batch = load(runner, w, step.variables), w.batch()
    with runner.running(step, (batch | {"step": n} for n in itertools.count())) as advance:

        def one_step() -> float:
            (output,) = advance(1)
            return float(output["nats"] / output["tokens"])

        serve(parameters, one_step)


def decode(**sizes: object) -> None:
    w, runner = Workload(**sizes), started()
    vocabulary, half = IdVocabulary(w.vocab), w.length // 2
    model = configuration(w).model(vocabulary)
    sampler = Sampler(runner, model, vocabulary, Generation(half, Sampling(0)), w.rows)
    prompts = list(map(vocabulary.decode, w.prompts()))
    parameters = load(runner, w, sampler.variables)
    serve(parameters, lambda: [vocabulary.encode(x) for x in sampler(prompts, 0)])


def build_for(mesh: str, layout: str, **sizes: object) -> None:
    w, placement = Workload(**sizes), Placement.parse(mesh, layout)
    parameters = sum(x.shape.size for x in build(w, placement).variables.values() if x.trainable)
    serve(parameters, lambda: len(lower(build(w, placement)).hlo))


def translate(model_dir: str, prompts: list[str], **options: object) -> None:
    shapes = candidates(model_dir)[0].shapes
    parameters = sum(np.prod(x) for name, x in shapes.items() if name != "global_step")
    with mtf_lib.Predictor(model_dir, input_length=32, length_penalty=0, **options) as predict:
        serve(parameters, lambda: predict(prompts))


if __name__ == "__main__":
    asked = request()
    globals()[asked.pop("task")](**asked)
