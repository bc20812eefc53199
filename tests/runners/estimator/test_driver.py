import pytest
from tensorflow_estimator.python.estimator.tpu import tpu_estimator

from mtf_lib.compat.tensorflow import tf
from mtf_lib.core.layout import Placement
from mtf_lib.jobs.steps import evaluation_step
from mtf_lib.runners.estimator.estimators import Tpu
from mtf_lib.runners.estimator.runner import EstimatorRunner
from mtf_lib.runners.estimator.wiring import Wiring
from mtf_lib.system.errors import UserError
from tests.commands import mtf, saved_steps, train_arguments
from tests.meshes import tiny_model


@pytest.mark.parametrize("error", [tf.errors.UnavailableError, tf.errors.InternalError])
def test_a_lost_session_ends_the_job_instead_of_going_on_from_old_weights(
    tmp_path, text_file, monkeypatch, error
):
    feed = Wiring.feed

    def feed_until_lost(self, session, batches):
        if batches[0]["step"] == 5:
            raise error(None, None, "Socket closed")
        feed(self, session, batches)

    monkeypatch.setattr(Wiring, "feed", feed_until_lost)
    result = mtf(*train_arguments(tmp_path, text_file, "--save_every=4"))
    assert result.status == 1
    assert any(cause in result.err for cause in ("preempted", "Socket closed"))
    assert saved_steps(tmp_path) == [4]


def test_prediction_reaches_the_stop_signal_that_a_tpu_waits_for(trained_run, monkeypatch):
    """The Estimator's own wrapper for TPUs, around our input, on a CPU."""
    input_fn = Wiring.input_fn
    read = []

    def with_signals(self, params):
        wrapped = tpu_estimator._InputsWithStoppingSignals(input_fn(self, params), 1, True).dataset

        def noted(stopping):
            read.append(stopping.any())
            return ~stopping.any()

        def is_no_stop(element):
            return tf.reshape(
                tf.numpy_function(noted, [element["signals"]["stopping"]], tf.bool), []
            )

        return wrapped.filter(is_no_stop).map(lambda element: element["features"])

    monkeypatch.setattr(Wiring, "input_fn", with_signals)
    assert mtf("sample", f"--model_dir={trained_run}", "--max_new_tokens=2").status == 0
    assert read == [False, True]


def test_a_variable_too_large_to_send_is_refused_by_name():
    step = evaluation_step(tiny_model(vocab_size=2**25), Placement(), 1, 4)
    with pytest.raises(UserError, match="'embedding' takes 2 GiB"):
        EstimatorRunner(Placement(), tpu=Tpu(("127.0.0.1:1",))).run(step, {})
