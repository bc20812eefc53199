"""What a saved run computes, to compare with another program."""

import numpy as np

from mtf_lib.checkpoint.reading import candidates
from mtf_lib.compat.tensorflow import mtf
from mtf_lib.config.configuration import Configuration
from mtf_lib.core.step import building
from mtf_lib.jobs.restoring import restore_first
from tests import commands
from tests.meshes import make_runner


def succeed(*arguments):
    result = commands.mtf(*arguments)
    assert result.status == 0, result.err
    return result


def run_logits(model_dir, inputs, source=None, mesh=""):
    """For each list of ids in `inputs`, and in `source` if the model has an encoder."""
    batch = {}
    for name, prefix, rows in ("inputs", "", inputs), ("source", "source_", source):
        if rows is not None:
            position = np.indices((len(rows), max(map(len, rows))))[1]
            batch[name] = np.array([np.pad(x, (0, position.shape[1] - len(x))) for x in rows])
            batch[f"{prefix}segment"] = np.int32(position < [[len(x)] for x in rows])
            batch[f"{prefix}position"] = position

    config, runner = Configuration(base=str(model_dir)), make_runner(mesh)
    vocabulary = config.vocabulary()
    model = config.model(vocabulary)
    with building(runner.placement, model.weight_settings) as graph:
        tensors = {
            name: graph.input(name, list(map(mtf.Dimension, ("batch", "length"), x.shape)))
            for name, x in batch.items()
        }
        step = graph.finish("logits", {"y": model.target_logits(tensors, None)[0].value})
    restore_first(runner, candidates(str(model_dir)), step.variables, vocabulary)
    found = runner.run(step, batch)["y"]
    return [x[: len(ids), : vocabulary.size] for x, ids in zip(found, inputs, strict=True)]


def decoded(model_dir, prompts, *more):
    arguments = [f"--model_dir={model_dir}", "--json", *(f"--prompt={x}" for x in prompts)]
    return [x["output"] for x in commands.mtf("sample", *arguments, *more).records]
