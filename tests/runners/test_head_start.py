import threading

import pytest

from mtf_lib.runners.xla import head_start, runner
from mtf_lib.runners.xla.head_start import HeadStart
from tests.commands import losses, train


def test_work_that_is_wanted_or_dropped_at_once_takes_no_thread(monkeypatch):
    monkeypatch.setattr(head_start, "_DELAY_SECONDS", 60)
    assert HeadStart(threading.current_thread).result() is threading.current_thread()
    assert HeadStart(pytest.fail).cancel()


def test_an_error_in_the_background_reaches_the_caller(monkeypatch):
    monkeypatch.setattr(head_start, "_DELAY_SECONDS", 0)
    has_begun = threading.Event()
    work = HeadStart(lambda: has_begun.set() or 1 / 0)
    assert has_begun.wait(60)
    with pytest.raises(ZeroDivisionError):
        work.result()


def test_a_step_compiled_in_the_background_trains_alike(tmp_path, text_file, monkeypatch):
    threads = {}

    def lower(step, lower=runner.lower_with_cache):
        threads[step.name] = threading.current_thread()
        return lower(step)

    def run(delay):
        monkeypatch.setattr(head_start, "_DELAY_SECONDS", delay)
        found = losses(train(tmp_path / str(delay), text_file, "--mesh=batch:1", "--steps=3"))
        return found, threads["training"] is threading.current_thread()

    monkeypatch.setattr(runner, "lower_with_cache", lower)
    in_background, was_here = run(0)
    assert not was_here
    assert run(600) == (in_background, True)
