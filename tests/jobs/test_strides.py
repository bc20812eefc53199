"""Keeping the devices busy while the host reads outputs."""

import os
import signal
from types import SimpleNamespace

import numpy as np

from mtf_lib.cluster.hosts import Hosts
from mtf_lib.jobs.strides import Strides
from mtf_lib.jobs.training.loop import TrainingLoop
from mtf_lib.runners.xla.runner import XlaRunner
from tests.commands import losses, mtf, saved_bytes, saved_steps, train, train_arguments


def test_the_next_steps_are_always_started_and_none_past_the_goal():
    started = fetched = 0
    waiting = []

    def advance(count, ahead=0):
        nonlocal started, fetched
        started = max(started, fetched + count + ahead)
        fetched += count
        waiting.append(started - fetched)
        return [{}] * count

    strides = Strides(SimpleNamespace(hosts=Hosts(), runs_ahead=True), "testing")
    while fetched < 5000:
        strides.advance(advance, 5000 - fetched)
        assert strides.in_flight == waiting[-1]
    assert started == 5000 and len(waiting) > 2 and all(waiting[:-1])


def test_a_signal_saves_the_step_that_the_devices_have_reached(
    tmp_path, text_file, trained_run, monkeypatch
):
    make = XlaRunner.__init__
    record = TrainingLoop._record

    def running_ahead(self, *arguments):
        make(self, *arguments)
        self.runs_ahead = True

    def interrupted(self, *arguments):
        if self.progress.step == 0:
            os.kill(os.getpid(), signal.SIGTERM)
        return record(self, *arguments)

    monkeypatch.setattr("mtf_lib.jobs.strides._LONGEST_STRIDE", 2)
    monkeypatch.setattr(XlaRunner, "__init__", running_ahead)
    monkeypatch.setattr(TrainingLoop, "_record", interrupted)
    assert mtf(*train_arguments(tmp_path, text_file, "--mesh=batch:1")).status == 143
    assert 2 < saved_steps(tmp_path)[-1] < 10
    train(tmp_path, text_file, "--mesh=batch:1")
    np.testing.assert_array_equal(losses(tmp_path), losses(trained_run))
    assert saved_bytes(tmp_path) == saved_bytes(trained_run)
