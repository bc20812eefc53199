"""Keeps lowered programs, so that a later launch does not lower its steps again."""

import functools
import gzip
import hashlib
import os
import zlib
from contextlib import suppress
from pathlib import Path

from mtf_lib.compat.tensorflow import tf
from mtf_lib.core.step import Step
from mtf_lib.runners.xla.lowering import lower
from mtf_lib.runners.xla.program import Program
from mtf_lib.system import files
from mtf_lib.system.cache import cache_folder
from mtf_lib.system.errors import JobError, UserError

_MOST_KEPT = 200


@functools.cache
def _source_digest() -> bytes:
    """A hash of TensorFlow's version and of all our source: either can change a program."""
    digest = hashlib.sha256(tf.__version__.encode())
    package_folder = Path(__file__).parents[2]
    for path in sorted(package_folder.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()


def _cache_path(step: Step) -> Path:
    """The file for a step's program, named by a hash of all that the program depends on."""
    placement = step.graph.placement
    description = ascii((step.name, step.recipe, str(placement.mesh), str(placement.layout)))
    key = hashlib.sha256(_source_digest() + description.encode()).hexdigest()
    return cache_folder("programs") / f"{key}.gz"


def _evict_oldest(folder: Path) -> None:
    """Deletes all but the programs that were used most recently."""
    any_key = "[0-9a-f]" * 64
    oldest_first = sorted(folder.glob(f"{any_key}.*"), key=os.path.getmtime)
    for path in oldest_first[:-_MOST_KEPT]:
        path.unlink()


def lower_with_cache(step: Step) -> Program:
    """Lowers a step, or reads its program from the cache. A cache that fails is passed over.

    Only a step with a `recipe`, which says all that it was made from, can be cached.
    """
    if step.recipe is None:
        return lower(step)
    path = _cache_path(step)
    # It is gzipped for the checksum.
    with suppress(OSError, ValueError, EOFError, zlib.error):
        os.utime(path)  # Marks it as used.
        return Program.from_json(gzip.decompress(path.read_bytes()).decode())
    program = lower(step)
    with suppress(OSError, JobError, UserError):
        path.parent.mkdir(parents=True, exist_ok=True)
        compressed = gzip.compress(program.to_json().encode(), compresslevel=1)
        files.write_atomically(str(path), compressed)
        _evict_oldest(path.parent)
    return program
