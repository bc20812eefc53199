"""Times `launch/quickstart.sh` after installing, in turn with that of an earlier commit.

Both use this environment's packages, and start with an empty cache.
"""

import argparse
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
PARTS = "mtf_lib", "gin", "launch"


def write_script(path: Path, command: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{command}\n")
    path.chmod(0o755)


def install(folder: Path, commit: str | None) -> None:
    """Copies a commit, or else the working tree, as if its installer had run."""
    folder.mkdir()
    if commit:
        archive = subprocess.check_output(["git", "archive", commit, *PARTS], cwd=ROOT)
        subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
    else:
        for part in PARTS:
            shutil.copytree(ROOT / part, folder / part)
    write_script(folder / "launch/install.sh", "")
    write_script(folder / ".venv/bin/mtf", f'exec {shlex.quote(sys.executable)} -m mtf_lib "$@"')
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder / "mtf_lib"], check=True)


def quick_start(folder: Path) -> tuple[float, float]:
    """Its seconds, and its held-out loss."""
    with tempfile.TemporaryDirectory() as cache:
        start = time.monotonic()
        result = subprocess.run(
            [folder / "launch/quickstart.sh"],
            cwd=folder,
            env=os.environ | {"MTF_CACHE_DIR": cache},
            capture_output=True,
            text=True,
            check=True,
        )
        return time.monotonic() - start, json.loads(result.stdout.splitlines()[0])["loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default="ef285ca")
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    ratios = []
    with tempfile.TemporaryDirectory() as temporary:
        folders = Path(temporary, "earlier"), Path(temporary, "now")
        for folder, commit in zip(folders, (options.commit, None), strict=True):
            install(folder, commit)
        for _ in range(options.turns):
            (before, old_loss), (now, loss) = map(quick_start, folders)
            print(f"{before:.1f} s, loss {old_loss:.4f}; now {now:.1f} s, {loss:.4f}", flush=True)
            ratios.append(now / before)
    print(f"Now over {options.commit}: {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    main()
