import math

import numpy as np
import pytest
import scipy.special

from tests.commands import mtf
from tests.exchange.random_models import byte_ids
from tests.exchange.runs import run_logits

TEXT = "12 and one make 13, é and 中 take more bytes."


def test_each_token_is_scored_once_with_the_most_context(trained_run, tmp_path):
    ids = [0, *byte_ids(TEXT), 1]
    count = len(ids) - 1
    stops = [*range(16, count, 5), count]
    logits = run_logits(trained_run, [ids[stop - 16 : stop] for stop in stops])
    nats = 0
    for first, stop, window in zip([0, *stops], stops, logits, strict=False):
        scores = scipy.special.log_softmax(window, axis=-1)[first - stop :]
        nats -= scores[np.arange(stop - first), ids[first + 1 : stop + 1]].sum()

    (tmp_path / "a.txt").write_text(TEXT)
    command = "eval", f"--model_dir={trained_run}", f"--data={tmp_path}/a.txt", "--mesh=batch:1"
    (result,) = mtf(*command, "--stride=5").records
    assert (result["tokens"], result["loss"]) == pytest.approx((count, nats / count), rel=1e-5)
    assert result["bits_per_byte"] == pytest.approx(nats / math.log(2) / len(TEXT.encode()), 1e-5)
    assert "--stride" in mtf(*command, "--stride=17").err
