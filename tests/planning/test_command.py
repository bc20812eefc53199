import json
import re
import shlex
import subprocess
from html.parser import HTMLParser

import pytest

from mtf_lib.cluster.hardware import Hardware
from mtf_lib.config.configuration import Configuration
from mtf_lib.jobs.steps import evaluation_step
from mtf_lib.planning import machines
from mtf_lib.runners.xla import offline
from tests.commands import TINY, losses, mtf, slow, train_arguments


def plan(*arguments):
    """The JSON record that `mtf plan` prints."""
    return mtf("plan", "--json", *arguments).records[0]


@pytest.mark.parametrize(
    ("name", "topology", "parameters"),
    [
        # 6 x (4 x 1024 x 65536 + 2 x 1024 x 262144), two tables of 32768, 256 positions, 13 norms.
        ("mesh_paper_5b", "v5e-256", 4_899_222_528),
        ("t5_11b", "v5e-256", 11_307_321_344),  # As Hugging Face counts it.
        ("dense_70b", "v5p-1024", 68_976_648_192),  # The same, for Llama 2.
        ("switch_1t", "v5p-1024", 1_037_819_686_912),
        slow("llama3_70b", "h100-256", 70_553_706_496),  # These three as Hugging Face counts them.
        slow("mixtral_8x7b", "h100-64", 46_702_792_704),
        slow("deepseek_v3_671b", "h100-1024", 671_026_404_352),
    ],
)
def test_the_large_models_are_estimated_to_fit(name, topology, parameters):
    report = plan(f"--gin_file=large/{name}.gin", f"--topology={topology}", "--no_compile")
    assert (report["parameters"], report["fits"], report["compiled"]) == (parameters, True, None)
    assert report["evaluation"]["fits"]


@pytest.mark.parametrize(
    ("name", "topology", "extra"),
    [
        slow("mesh_paper_5b", "v5e-256", "tpu"),
        slow("t5_11b", "v5e-256", "tpu"),
        slow("dense_70b", "v5p-1024", "tpu"),
        slow("switch_1t", "v5p-1024", "tpu"),
        slow("mesh_paper_5b", "h100-256", "cuda"),
    ],
)
def test_the_large_models_compile_and_fit(name, topology, extra):
    if not offline.has_compiler(extra):
        pytest.skip(f"needs the extra [{extra}]")
    report = plan(f"--gin_file=large/{name}.gin", f"--topology={topology}")
    assert report["fits"] and report["compiled"]
    assert report["estimated"]["bytes_per_device"] == pytest.approx(
        report["bytes_per_device"], 0.25
    )


@pytest.mark.slow
@pytest.mark.skipif(not offline.has_compiler("cuda"), reason="needs the extra [cuda]")
def test_switch_1t_evaluates_within_its_plan():
    report = plan("--gin_file=large/switch_1t.gin", "--topology=h100-512", "--no_compile")
    config = Configuration(["large/switch_1t.gin"])
    sizes = config.data.batch_size, config.data.sequence_length, config.data.target_length
    placement = config.placement(config.mesh)
    step = evaluation_step(config.model(config.sized_vocabulary()), placement, *sizes)
    compiled = machines.compiled(step, Hardware.named("h100-512"), here=False).total
    needed = compiled + report["estimated"]["memory"]["optimizer state"]
    print(f"{needed / 2**30:.2f} GiB")
    assert needed < report["bytes_per_device"]


def test_the_tpu_compiler_is_kept_offline_and_its_refusal_gives_advice(monkeypatch):
    def refusing(command, env, **_):
        assert env["TPU_SKIP_MDS_QUERY"] == "1"
        assert json.loads(command[-1])[1:] == ["tpu", "v5", [2, 2, 1]]
        answer = {"compiler": "XLA for TPU", "total": 2**37, "traffic": {}, "refused": True}
        return subprocess.CompletedProcess(command, 0, json.dumps(answer))

    monkeypatch.setattr(offline, "has_compiler", lambda _: True)
    monkeypatch.setattr(offline.subprocess, "run", refusing)
    out = mtf("plan", *TINY, "--topology=v5p-8").out
    assert "128 GiB of 95 GiB: DOES NOT FIT" in out and "compiled (XLA for TPU)" in out
    assert "--layout" in out.splitlines()[-1]


def test_following_the_suggestion_makes_it_fit():
    job = ["--gin_file=models/lm_base.gin", "--mesh=batch:4", "--memory=0.1"]
    report = plan(*job)
    assert not report["fits"]
    flags = shlex.split(report["suggestion"].split("with: ")[1])
    assert len(flags) == 6 and plan(*job, *flags)["fits"]
    assert "times the devices" in plan(*job, "--memory=0.001")["suggestion"]


def test_the_advice_names_a_slice_that_exists_and_doubts_a_narrow_fit():
    job = [*TINY, "--topology=v5e-256", "--no_compile", "--gin_param=batch_size=256"]
    larger = plan(*job, f"--gin_param=d_ff={2**28}")["suggestion"]
    assert Hardware.named(re.search(r"Try --topology (\S+),", larger)[1]).chip.name == "v5p"
    memory = plan(*job)["bytes_per_device"] * 1.1 / 2**30
    assert "only just fits" in mtf("plan", *job, f"--memory={memory}").err


def test_the_suggestion_says_where_microbatches_change_results():
    job = ["--gin_file=models/resnet_small.gin", "--mesh=batch:1", "--no_compile"]
    job += ["--gin_param=ResNet.stage_blocks=[1]", "--gin_param=ResNet.stage_filters=[8]"]
    memory = plan(*job)["bytes_per_device"] * 0.7 / 2**30
    assert "statistics for batch norm" in plan(*job, f"--memory={memory}")["suggestion"]


def test_a_saved_run_is_planned_and_drawn(trained_run, tmp_path):
    where = [f"--model_dir={trained_run}", "--mesh=batch:2,model:2"]
    report = plan(*where, f"--html={tmp_path}/plan.html")
    query = next(x for x in report["tensors"] if x["name"] == "decoder/block_0/attention/query")
    assert [x["axes"] for x in query["dimensions"]] == [[], ["model"], []]
    assert query["bytes_per_device"] == 16 * 2 * 4 * 4

    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(dict(attributes, tag=tag))
    parser.feed((tmp_path / "plan.html").read_text())
    assert sum(x.get("class") == "device" for x in tags) == 4
    assert not any({"src", "href"} & x.keys() or x["tag"] == "script" for x in tags)


@pytest.mark.parametrize("devices", [1, slow(4), slow(8)])
def test_the_automatic_layout_trains_as_one_device_does(devices, tmp_path, text_file, trained_run):
    result = mtf(*train_arguments(tmp_path, text_file, f"--mesh=any:{devices}", "--layout=auto"))
    assert result.status == 0, result.err
    assert ("Runner-up" in result.err) == (devices > 1)
    assert losses(tmp_path) == pytest.approx(losses(trained_run), abs=1e-4)
    assert "auto" not in (tmp_path / "config.gin").read_text()
    assert plan(f"--model_dir={tmp_path}", "--mesh=batch:2")["layout"].startswith("batch:batch")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--topology=v5e-16", "--mesh=batch:8"], "has 8 devices, but v5e-16 has 16"),
        (["--topology=v3-4", "--compile"], "no compiler for v3"),
        (["--memory=0"], "--memory must be a number above 0"),
        (["--mesh=batch:2", "--layout=head:batch"], "Did you mean 'heads'"),
        (["--mesh=batch:1", "--html=/"], "Cannot write /"),
    ],
)
def test_mistakes_are_named(arguments, message):
    result = mtf("plan", *TINY, *arguments)
    assert (result.status, message in result.err) == (2, True), result.err


def test_only_training_chooses_a_layout(trained_run):
    assert (
        "is for train and plan" in mtf("sample", f"--model_dir={trained_run}", "--layout=auto").err
    )
