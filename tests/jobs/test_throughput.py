import time
from dataclasses import replace

import pytest

from mtf_lib.cluster.hardware import peak_flops
from mtf_lib.core.layout import DEFAULT_LAYOUT, Placement
from mtf_lib.core.work import work_of
from mtf_lib.data.rows import Rows
from mtf_lib.jobs.training.step import Update, training_step
from mtf_lib.runners.prefetch import InputWait, prefetched
from tests.commands import metrics, mtf, train, train_arguments
from tests.meshes import tiny_model


@pytest.mark.parametrize(
    ("mesh", "layout", "stack", "microbatches"),
    [
        ("", "", {}, 1),
        ("batch:2,model:2", DEFAULT_LAYOUT, {"recompute": True}, 2),
        ("batch:2,model:2", "batch:batch,heads:model,stored.d_model:batch", {"loop": True}, 1),
    ],
)
def test_model_flops_are_the_formulas_however_they_are_computed(mesh, layout, stack, microbatches):
    model, update = tiny_model(), Update(microbatches=microbatches)
    model = replace(model, decoder=replace(model.decoder, **stack))
    step = training_step(model, update, Placement.parse(mesh, layout), 4, 8)
    layer = 4 * 16 * 16 + 2 * 16 * 32 + 2 * 8 * 16
    assert work_of(step).model_flops == pytest.approx(6 * 32 * (2 * layer + 128 * 16), rel=0.01)


def test_only_a_known_device_has_a_peak():
    assert peak_flops("TPU v5 lite", 4, 1) == 4 * 197e12
    assert peak_flops("NVIDIA H100 80GB HBM3", 1, 1) == 989e12
    assert peak_flops("Tesla V100-SXM2-16GB", 1, 1) is peak_flops("TPU core", 8, 1) is None


def test_waiting_counts_only_while_the_devices_are_idle():
    def slowly():
        time.sleep(0.3)
        yield 1

    idle, busy = InputWait(), InputWait(is_idle=lambda: False)
    assert list(prefetched(slowly(), idle)) == list(prefetched(slowly(), busy)) == [1]
    assert idle.seconds > 0.15 > busy.seconds


def test_slow_input_shows_in_the_log_and_a_profile_is_written(tmp_path, text_file, monkeypatch):
    quick = Rows._batch
    monkeypatch.setattr(Rows, "_batch", lambda *x: time.sleep(0.3) or quick(*x))
    train(tmp_path, text_file, "--mesh=batch:1", "--profile=3:4")
    last = metrics(tmp_path)[-1]
    assert 0.5 < last["input_wait"] <= 1 and 0 <= last["flop_utilization"] < 1
    (trace,) = tmp_path.glob("plugins/profile/step-00000003/*.xplane.pb")
    assert b"dot" in trace.read_bytes().lower() or b"einsum" in trace.read_bytes().lower()


def test_a_wrong_range_is_named(tmp_path):
    result = mtf(*train_arguments(tmp_path, None, "--profile=5:2"))
    assert result.status == 2 and "as in 10:12, not '5:2'" in result.err
