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


SCRATCH = """
from mtf_lib.system.allocator import GrowthWatch, keep_freed_memory
keep_freed_memory()
import psutil

watch, size, lasting = GrowthWatch(), 200 * 10**6, []
at_rest = psutil.Process().memory_info().rss
for _ in range(3):
    watch.before_steps(size, devices=1)
    scratch = b"x" * size
    lasting.append(bytes(10**7))  # It keeps the scratch space from joining the heap's free end.
    print((psutil.Process().memory_info().rss - at_rest) / 10**6)
    del scratch
    lasting.append(bytes(10**7))  # And this takes a part of that space.
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_scratch_space_that_cannot_be_reused_is_not_held_twice():
    def peak(program):
        on_cpu = os.environ | {"JAX_PLATFORMS": "cpu"}
        printed = subprocess.check_output([sys.executable, "-c", program], env=on_cpu)
        return max(map(float, printed.split()))

    assert peak(SCRATCH) < 300 < peak(SCRATCH.replace("watch.before_steps", "(lambda *_, **__: 0)"))
