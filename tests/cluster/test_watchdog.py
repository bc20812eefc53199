import subprocess
import sys

from tests.commands import ROOT

STUCK = """
import time
from mtf_lib.cluster.hosts import WatchedHost
host = WatchedHost(stall_timeout=1)
with host.deadline("something quick"):
    pass
with host.deadline("training"):
    time.sleep(100)
"""


def test_a_step_that_hangs_ends_the_process():
    result = subprocess.run([sys.executable, "-c", STUCK], capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 1
    assert "No progress in training for 1 s" in result.stderr
