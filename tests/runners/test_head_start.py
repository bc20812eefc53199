import subprocess
import sys
import threading

import pytest

from mtf_lib.runners.xla import runner
from mtf_lib.system import head_start
from mtf_lib.system.head_start import HeadStart
from tests.commands import ROOT, losses, train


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


FAILS_MEANWHILE = """
import threading
from mtf_lib.cli import main
from mtf_lib.system.head_start import HeadStart

def run():
    has_begun = threading.Event()
    HeadStart(lambda: has_begun.set() or threading.Event().wait())
    has_begun.wait()
    return 2

main.run = run
main.main()
"""


def test_a_command_that_fails_does_not_wait_for_the_compiler():
    ended = subprocess.run([sys.executable, "-c", FAILS_MEANWHILE], cwd=ROOT, timeout=120)
    assert ended.returncode == 2
