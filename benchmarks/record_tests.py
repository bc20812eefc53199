"""A plugin for pytest that records the small programs which the tests run on one device.

    PYTHONPATH=benchmarks pytest -p record_tests --record=DIR

Each test becomes a case for `replay.py`. A program is kept once, with its first few calls.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pytest

_MOST_CALLS = 3
_MOST_BYTES = 2**19


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--record", type=Path, required=True, help="the folder of the recording")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Iterator[None]:
    from calls import recording  # The tests set JAX up before it is imported.

    from mtf_lib.runners.xla.program import Program

    folder, calls = item.config.getoption("record").absolute(), Counter()

    def is_wanted(program: Program) -> bool:
        arrays = program.inputs + program.variables + program.outputs
        size = sum(x.slice_bytes(program.mesh) for x in arrays)
        if program.mesh.size > 1 or not program.outputs or size > _MOST_BYTES:
            return False
        mark = folder / "seen" / hashlib.sha256(program.hlo).hexdigest()
        if program not in calls and mark.exists():
            return False
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
        calls[program] += 1
        return calls[program] <= _MOST_CALLS

    name = re.sub(r"\W+", "-", item.nodeid)[:200]
    with recording(folder / "checked" / name, is_wanted):
        return (yield)
