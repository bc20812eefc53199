import configparser
import shutil
import subprocess
import sys

import pytest

from tests.commands import ROOT, TINY

# The kernels for a GPU are imported only where JAX has their backend.
IMPORT_ALL = """
import importlib, pkgutil, mtf_lib
for _, name, _ in pkgutil.walk_packages(mtf_lib.__path__, "mtf_lib."):
    if not name.endswith(("__main__", "_triton")):
        print(importlib.import_module(name).__name__)
"""


def test_every_package_is_listed():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    found = {
        ".".join(x.parent.relative_to(ROOT).parts) for x in ROOT.glob("mtf_lib/**/__init__.py")
    }
    assert set(config["options"]["packages"].split()) == found | {"mtf_lib.gin"}


def test_every_requirement_is_bounded():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    lists = config["options"]["install_requires"], *config["options.extras_require"].values()
    assert not [x for x in "\n".join(lists).split() if "<" not in x and "==" not in x]


@pytest.mark.slow
def test_the_wheel_works_from_an_unrelated_folder(tmp_path):
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs"))
    install = ["pip", "install", "--quiet", "--no-deps", f"--target={tmp_path}/site", source]
    subprocess.run([sys.executable, "-m", *install], check=True)
    shutil.rmtree(source)

    def run(*arguments):
        environment = {"PYTHONPATH": f"{tmp_path}/site", "MTF_CACHE_DIR": f"{tmp_path}/cache"}
        return subprocess.check_output(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, text=True
        )

    assert str(tmp_path) in run("-c", "from mtf_lib.config.parsing import SHIPPED; print(SHIPPED)")
    assert "mtf_lib.runners.estimator.runner" in run("-c", IMPORT_ALL).split()
    run("site/bin/mtf", "train", "--model_dir=run", *TINY, "--steps=2")
    assert '"step": 2' in run("site/bin/mtf", "eval", "--model_dir=run")
    assert run("site/bin/mtf", "sample", "--model_dir=run", "--prompt=The").startswith("The")
