"""A `model_fn` for people who have their own Estimator code."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mtf_lib.compat.gin import PrivateBindings
from mtf_lib.compat.tensorflow import mtf, tf, tf1
from mtf_lib.config.configuration import Configuration
from mtf_lib.core.layout import DeviceMesh
from mtf_lib.core.step import Step
from mtf_lib.decoding.choice import Sampling
from mtf_lib.decoding.rules import GenerationShape
from mtf_lib.decoding.steps import decoding_step
from mtf_lib.jobs.loaded_objective import LoadedObjective
from mtf_lib.jobs.sampling.requests import room_for_output, token_rules
from mtf_lib.jobs.steps import evaluation_step
from mtf_lib.jobs.training.step import training_step
from mtf_lib.runners.choice import check_installed
from mtf_lib.runners.estimator.emitting import Emitted, emit, first_value
from mtf_lib.runners.estimator.estimators import use_loops_of_version_1
from mtf_lib.runners.estimator.wiring import EVAL, PREDICT, TRAIN
from mtf_lib.system.errors import UserError


class _FillSlices(tf1.train.SessionRunHook):
    """Copies the variables to the devices, since the Estimator restores only the master copies."""

    def __init__(self, emitted: Emitted) -> None:
        """Keeps the operations that copy each whole variable to its slices on the devices."""
        self._copies = emitted.copy_to_devices.values()

    def after_create_session(self, session: tf1.Session, coord: Any) -> None:
        """Copies the variables to the devices, once the Estimator has restored their masters."""
        for copy in self._copies:
            session.run(copy)


class _FillMasters(tf1.train.CheckpointSaverListener):
    """Copies the variables back from the devices, since the Estimator saves only the masters."""

    def __init__(self, emitted: Emitted) -> None:
        """Keeps the step's operations that gather each variable's slices into its whole copy."""
        self._copies = emitted.copy_to_masters.values()

    def before_save(self, session: tf1.Session, global_step_value: int) -> None:
        """Copies the variables from the devices to their masters, which the Estimator saves."""
        for copy in self._copies:
            session.run(copy)


def _saving_hook(masters: _FillMasters, config: Any) -> list[Any]:
    """The hook that saves as the `RunConfig` asks, in a list. Empty if that asks for none.

    `masters` gathers the variables from the devices into their whole copies before each save.
    """
    if not (config.save_checkpoints_secs or config.save_checkpoints_steps):
        return []
    with mtf.utils.outside_all_rewrites():
        saver = tf1.train.Saver(sharded=True, max_to_keep=config.keep_checkpoint_max)
    tf1.add_to_collection(tf1.GraphKeys.SAVERS, saver)
    secs = config.save_checkpoints_secs
    steps = config.save_checkpoints_steps
    return [
        tf1.train.CheckpointSaverHook(config.model_dir, secs, steps, saver, listeners=[masters])
    ]


def _check_tpu_config(config: Any) -> None:
    """Refuses a `TPUConfig` unless each core is a replica, and is sent the whole batch."""
    broadcast = tf1.estimator.tpu.InputPipelineConfig.BROADCAST
    if (config.num_cores_per_replica, config.per_host_input_for_training) != (1, broadcast):
        raise UserError(
            "This model_fn needs a TPUConfig with num_cores_per_replica=1 and "
            "per_host_input_for_training=InputPipelineConfig.BROADCAST."
        )


def _loss_metric(nats: tf.Tensor, tokens: tf.Tensor) -> dict[str, Any]:
    """The Estimator's metric of loss per token, from a batch's summed loss and its token count."""
    return {"loss_per_token": tf1.metrics.mean(nats / tf.maximum(tokens, 1.0), tokens)}


def estimator_model_fn(
    gin_files: Sequence[str] = (),
    gin_params: Sequence[str] = (),
    *,
    max_new_tokens: int = 64,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
) -> Callable[..., Any]:
    """A `model_fn` for `TPUEstimator`. Bind `Run.mesh`, `Data.vocab` and `Training.steps` in gin.

    Features are int32, with static shapes. To train or evaluate: `inputs`, `targets`, `segment`
    and `position`, each [rows, length], and for an encoder-decoder `source`, `source_segment` and
    `source_position`. To predict: `prompts`, [rows, length] and padded on the
    left; and `padding` and `example` (a number that keys the sampling), each [rows].
    """
    check_installed("estimator")
    use_loops_of_version_1()
    bindings = PrivateBindings()
    sampling = Sampling(temperature, top_k, top_p)
    with bindings.active():
        settings = Configuration(gin_files, gin_params)
        placement = settings.placement(settings.mesh or DeviceMesh())
        vocabulary = settings.vocabulary()
        model = settings.model(vocabulary)
    seed = settings.run.seed
    chosen = settings.run.objective
    if chosen and (chosen.frozen_models or chosen.on_policy):
        raise UserError(
            f"The objective {type(chosen).__name__} has frozen models or draws its own batches, "
            "which takes `mtf train` or a Trainer."
        )
    objective = LoadedObjective(chosen)

    def build(mode: str, features: Mapping[str, tf.Tensor]) -> tuple[Step, dict[str, tf.Tensor]]:
        """The step for an Estimator's `mode`, and the tensors to feed it by name."""
        inputs = {**features, "seed": tf.constant(seed)}
        if mode == PREDICT:
            rows, length = features["prompts"].shape
            inputs["generated"] = tf.zeros([rows], tf.int32)
            room = room_for_output(model, length - features["padding"])
            inputs["budget"] = tf.minimum(room, tf.fill([rows], max_new_tokens))
            shape = GenerationShape(rows, length, max_new_tokens)
            return decoding_step(model, placement, shape, sampling, token_rules(vocabulary)), inputs
        rows, target_length = features["targets"].shape
        sizes = rows, features.get("source", features["targets"]).shape[1], target_length
        if mode == EVAL:
            return evaluation_step(model, placement, *sizes, objective), inputs
        inputs["step"] = tf.cast(tf1.train.get_or_create_global_step(), tf.int32)
        inputs["total_steps"] = tf.constant(settings.plan.steps)
        return training_step(model, settings.update, placement, *sizes, objective), inputs

    def model_fn(
        features: Mapping[str, tf.Tensor], mode: str, params: Mapping[str, Any], config: Any
    ) -> Any:
        """Emits the step for `mode` into the Estimator's graph, as a `TPUEstimatorSpec`."""
        if params.get("use_tpu"):
            _check_tpu_config(config.tpu_config)
        with bindings.active():
            step, inputs = build(mode, features)
        emitted = emit(step, inputs, params, lambda variable: first_value(variable, seed))
        fill = _FillSlices(emitted)
        spec = tf1.estimator.tpu.TPUEstimatorSpec
        if mode == PREDICT:
            return spec(mode, predictions=emitted.outputs, prediction_hooks=[fill])
        total, count = ("nats", "tokens") if mode == TRAIN else ("loss/total", "loss/count")
        nats = emitted.outputs[total]
        tokens = tf.cast(emitted.outputs[count], tf.float32)
        loss = nats / tf.maximum(tokens, 1.0)
        if mode != TRAIN:
            metric = (_loss_metric, [nats[None], tokens[None]])
            return spec(mode, loss=loss, eval_metrics=metric, evaluation_hooks=[fill])
        with tf.control_dependencies([emitted.update]):
            counted = tf1.assign_add(tf1.train.get_global_step(), 1)
        hooks = [fill, *_saving_hook(_FillMasters(emitted), config)]
        return spec(mode, loss=loss, train_op=counted, training_hooks=hooks)

    return model_fn
