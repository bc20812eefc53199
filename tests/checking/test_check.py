"""`mtf check`, on sound devices and with faults planted in them."""

import json
import subprocess
import sys

import jax.numpy as jnp
import pytest
from jax import lax

from mtf_lib.checking import cases
from mtf_lib.checkpoint import writing
from mtf_lib.core.layout import DeviceMesh
from mtf_lib.runners.xla import inlining, kernels, offline
from tests.cluster.test_many_hosts import on_two_hosts
from tests.commands import ROOT, TINY, mtf

ALL_COMPARISONS = cases.comparisons


def only(monkeypatch, name):
    """Leaves out the comparisons but the first whose name has `name`, or all of them for None."""

    def fewer(mesh, on_cpu=False):
        return [next(x for x in ALL_COMPARISONS(mesh, True) if name in x.name)] if name else []

    monkeypatch.setattr(cases, "comparisons", fewer)


def failures(result):
    assert result.status == 1, result.err
    return [line for line in result.out.splitlines() if line.startswith("FAILED")]


def test_a_link_that_loses_data_is_named(monkeypatch):
    only(monkeypatch, None)
    all_gather = kernels.all_gather

    def lossy(x, axes, join):
        return all_gather(x, axes, join).at[-1].multiply(axes != ["model"])

    monkeypatch.setitem(kernels.KERNELS, "all_gather", lossy)
    (line,) = failures(mtf("check", "--mesh=batch:2,model:2"))
    assert "collectives over model: all-gather is wrong on device 0" in line


def test_rounded_products_are_named(monkeypatch):
    only(monkeypatch, "precision")
    product = inlining.product

    def as_on_a_tpu(left, right, *axes):
        return product(lax.reduce_precision(left, 8, 7), right, *axes)

    monkeypatch.setattr(inlining, "product", as_on_a_tpu)
    (line,) = failures(mtf("check", "--mesh=batch:1"))
    assert "precision: 'product' is off by" in line and "should stay float32" in line


@pytest.mark.slow
def test_a_kernel_that_ignores_segments_is_named(monkeypatch):
    only(monkeypatch, "attention in float32")

    def leaky(query, key, value, segment, **rule):
        return kernels.attention(query, key, value, jnp.ones_like(segment), **rule)

    monkeypatch.setitem(kernels.PLATFORM_KERNELS, "attention", leaky)
    (line,) = failures(mtf("check", "--mesh=batch:1"))
    assert "kernel for attention in float32" in line and "disagrees with its plain form" in line


def test_a_store_that_damages_a_file_is_named_and_left_clean(tmp_path, monkeypatch):
    only(monkeypatch, None)
    (tmp_path / "mine.txt").write_text("kept")

    def damaging(prefix):
        for path in tmp_path.rglob("model.data-*"):
            path.write_bytes(path.read_bytes()[::-1])

    monkeypatch.setattr(writing, "_sync", damaging)
    (line,) = failures(mtf("check", "--mesh=batch:2", f"--model_dir={tmp_path}"))
    assert "save and restore: host 0 cannot read it back" in line
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


@pytest.mark.slow
def test_it_passes_on_two_hosts_and_a_plan_uses_its_rates(tmp_path):
    report = tmp_path / "report.json"
    result = on_two_hosts(
        "check", "--mesh=batch:2", f"--model_dir={tmp_path}/a", f"--output={report}"
    )
    assert "on 2 host(s)" in result.out and "All 12 checks passed" in result.out
    assert mtf("plan", *TINY, "--mesh=batch:2", f"--measured={report}").status == 0
    assert "exists already" in mtf("check", f"--output={report}").err


@pytest.mark.slow
def test_a_recording_runs_without_tensorflow(tmp_path, monkeypatch):
    only(monkeypatch, "8-bit")
    assert mtf("check", "--mesh=batch:2", f"--record={tmp_path}/checks.json").status == 0
    script = (
        "import sys; sys.modules['tensorflow'] = sys.modules['gin'] = None\n"
        "from mtf_lib.checking.running import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", script, f"{tmp_path}/checks.json", "--json"]
    report = json.loads(subprocess.check_output(command, cwd=ROOT))
    assert (
        report["passed"] and len(report["findings"]) == 2 and report["rates"]["all_reduce"]["batch"]
    )


@pytest.mark.slow
@pytest.mark.skipif(not offline.has_compiler("cuda"), reason="needs the extra [cuda]")
def test_every_comparison_compiles_for_an_h100():
    for comparison in cases.comparisons(DeviceMesh.parse("batch:2")):
        assert offline.inspect(comparison.tested, ("batch",), "cuda", "h100", ()).total
