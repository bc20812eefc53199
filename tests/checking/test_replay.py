"""The recordings with which `benchmarks/` checks an accelerator from a machine that has none."""

import subprocess
import sys

import numpy as np
import pytest

from tests.commands import ROOT, train

WITHOUT_TENSORFLOW = """
import sys
sys.modules["tensorflow"] = sys.modules["gin"] = None
sys.path.insert(0, "benchmarks")
import replay, worker_program
sys.exit(replay.main())
"""


@pytest.mark.slow
def test_a_replay_needs_no_tensorflow_and_sees_a_wrong_loss(tmp_path, text_file, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from calls import recording

    case = tmp_path / "checked/looped"
    with recording(case):
        train(tmp_path / "run", text_file, "--mesh=batch:1", "--gin_param=Stack.loop=True")

    def replay():
        command = [sys.executable, "-c", WITHOUT_TENSORFLOW, tmp_path]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)

    result = replay()
    assert result.returncode == 0 and "beyond 0.0001: none" in result.stdout, result

    last = max(x for x in case.glob("*.npz") if "outputs/gradient_norm" in np.load(x))
    arrays = dict(np.load(last))
    arrays["outputs/nats"] = (arrays["outputs/nats"].view("float32") * 1.01).view("uint8")
    np.savez(last, **arrays)
    result = replay()
    assert result.returncode == 1 and "'training/nats'" in result.stdout, result
