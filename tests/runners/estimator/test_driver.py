import pytest

from mtf_lib.core.compat import tf
from mtf_lib.runners.estimator.wiring import Wiring
from tests.commands import mtf, saved_steps, train_arguments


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
