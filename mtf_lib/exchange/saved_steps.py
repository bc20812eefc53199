"""What all SavedModels share: steps of plain TensorFlow operations for one device, and a record."""

from collections.abc import Mapping
from typing import Any

from mtf_lib.checkpoint.reading import Checkpoint
from mtf_lib.compat.tensorflow import tf
from mtf_lib.core.layout import Placement
from mtf_lib.core.step import Step
from mtf_lib.core.variable import Variable
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.jobs.restoring import fitting_source, only_these
from mtf_lib.runners.estimator.mesh_impls import HostMeshImpl
from mtf_lib.system import files, stored
from mtf_lib.system.errors import JobError

FORMAT_VERSION = 1
EXTRAS = "assets.extra"


def held_weights(
    checkpoint: Checkpoint, variables: Mapping[str, Variable], vocabulary: Vocabulary
) -> dict[str, tf.Variable]:
    """TensorFlow's own variables, with a checkpoint's values of ours."""
    source = fitting_source(checkpoint, variables, vocabulary, only_these)
    return {
        name: tf.Variable(
            source.read(name, (slice(None),) * x.shape.ndims), trainable=False, name=name
        )
        for name, x in variables.items()
    }


def outputs_of(
    step: Step, inputs: Mapping[str, tf.Tensor], weights: Mapping[str, tf.Variable]
) -> dict[str, tf.Tensor]:
    """Adds a step's operations to TensorFlow's graph, and gives its outputs."""
    values = {name: weights[name].read_value() for name in step.variables}
    mesh_impl = HostMeshImpl(Placement(), [""])
    laid_out = (
        {k: mesh_impl.LaidOutTensor([x]) for k, x in named.items()} for named in (inputs, values)
    )
    return {k: x.tensor_list[0] for k, x in mesh_impl.lower(step, *laid_out)[0].items()}


def save(module: tf.Module, signatures: Any, folder: str, record: dict[str, Any]) -> None:
    """Writes a SavedModel, with `record` as its `export.json`."""
    files.make_folder(f"{folder}/{EXTRAS}")
    stored.write_record(f"{folder}/{EXTRAS}/export.json", FORMAT_VERSION, record)
    try:
        tf.saved_model.save(module, folder, signatures)
    except files.STORAGE_ERRORS as error:
        raise JobError(f"Cannot write {folder}: {files.reason(error)}.") from error
