import os
import platform
import subprocess
import sys

import pytest

# In a process of its own, as the allocator's settings cannot be undone.
STEPS = """
from mtf_lib.system.allocator import GrowthWatch, keep_freed_memory
keep_freed_memory()
import psutil

watch = GrowthWatch()
watch.after_steps()
at_rest = psutil.Process().memory_info().rss
for megabytes in 200, 700:
    buffer = b"x" * (megabytes * 10**6)
    del buffer
    watch.after_steps()
    print((psutil.Process().memory_info().rss - at_rest) / 10**6)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_kept_until_it_piles_up():
    on_cpu = os.environ | {"JAX_PLATFORMS": "cpu"}
    printed = subprocess.check_output([sys.executable, "-c", STEPS], env=on_cpu, text=True)
    assert list(map(float, printed.split())) == pytest.approx([200, 0], abs=20)
