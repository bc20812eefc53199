"""A job that cannot fit this machine is refused before it runs."""

from types import SimpleNamespace

import psutil
import pytest

from mtf_lib.cluster import hardware
from mtf_lib.core.layout import DeviceMesh
from mtf_lib.runners.xla.host_memory import check_weights_fit
from mtf_lib.runners.xla.program import ArraySpec
from mtf_lib.system.errors import UserError
from tests.commands import mtf, saved_steps, train_arguments

LARGE_BATCH = "--gin_param=batch_size=64", "--gin_param=sequence_length=64", "--mesh=batch:1"


@pytest.fixture
def with_memory(monkeypatch):
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=0))
    return lambda size: monkeypatch.setattr(hardware, "machine_memory", lambda: size)


@pytest.mark.slow
def test_the_setting_that_it_names_makes_the_step_fit(tmp_path, text_file, with_memory):
    with_memory(8 * 2**20)
    arguments = train_arguments(tmp_path, text_file, "--steps=1", *LARGE_BATCH)
    refused = mtf(*arguments)
    assert refused.status == 2
    assert "The training step would need" in refused.err
    assert "this machine has 8 MiB" in refused.err
    assert not saved_steps(tmp_path)
    flags = refused.err.strip().rpartition("with: ")[2].split()
    assert mtf(*arguments, *flags).status == 0


def test_weights_that_cannot_fit_are_not_read(trained_run, with_memory):
    with_memory(1024)
    refused = mtf("sample", f"--model_dir={trained_run}", "--prompt=a")
    assert refused.status == 2
    assert "The weights would need" in refused.err


def test_devices_share_a_weight_that_they_only_read(with_memory):
    weight = ArraySpec("w", (10, 100), "float32", ((), ("model",)))
    mesh = DeviceMesh.parse("batch:4,model:2")
    with_memory(4000)
    check_weights_fit([weight], mesh, devices=8)
    with_memory(3999)
    with pytest.raises(UserError, match=r"would need 3\.906 KiB"):
        check_weights_fit([weight], mesh, devices=8)
