"""Fetching from the hub, with a local folder in its place."""

import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest

from tests.commands import mtf
from tests.exchange.tokenizer_folders import model_folder, update_json


@pytest.fixture
def repository(tmp_path, monkeypatch, transformers):
    """The hub's one model. What is fetched of it appears in `tmp_path / "cache"`."""
    folder, cache = (
        model_folder(tmp_path / "hub", "byte_level", "tokenizer_json"),
        tmp_path / "cache",
    )

    def model_info(name, revision):
        names = [x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file()]
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=x) for x in names])

    def hf_hub_download(name, wanted, revision):
        (cache / wanted).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(folder / wanted, cache / wanted)

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hf_hub_download)
    return folder


def import_from_hub(tmp_path):
    """The command's result, and the names of the files that it fetched."""
    result = mtf("import", "--from=someone/model", f"--model_dir={tmp_path}/run")
    return result, {x.name for x in (tmp_path / "cache").rglob("*") if x.is_file()}


def test_only_what_an_import_reads_is_fetched(tmp_path, repository):
    needed = {x.name for x in repository.iterdir()} | {"tools.jinja"}
    unread = "pytorch_model.bin", "trainer_state.json", "onnx/vocab.json", "model.fp32.safetensors"
    for name in *unread, "additional_chat_templates/tools.jinja":
        (repository / name).parent.mkdir(exist_ok=True)
        (repository / name).write_text("text")
    result, fetched = import_from_hub(tmp_path)
    assert (result.status, fetched) == (0, needed), result.err


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model_type", "mamba"),
        ("activation_function", "mish"),
        ("quantization_config", {"bits": 4}),
    ],
)
def test_a_config_is_refused_before_the_weights_are_fetched(tmp_path, repository, name, value):
    update_json(repository / "config.json", **{name: value})
    result, fetched = import_from_hub(tmp_path)
    assert (result.status, name in result.err, fetched) == (2, True, {"config.json"}), result.err


def test_a_model_with_no_safetensors_is_told_of_pull_requests(tmp_path, repository):
    (repository / "model.safetensors").rename(repository / "pytorch_model.bin")
    result, fetched = import_from_hub(tmp_path)
    assert (result.status, "--revision refs/pr/N" in result.err) == (2, True), result.err
    assert "pytorch_model.bin" not in fetched


def test_without_a_network_the_cache_serves(tmp_path, repository, monkeypatch):
    def unreachable(name, revision):
        raise ConnectionError("no route")

    def cached(name, revision, local_files_only):
        assert local_files_only
        return str(repository)

    monkeypatch.setattr(huggingface_hub, "model_info", unreachable)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", cached)
    result, _ = import_from_hub(tmp_path)
    assert result.status == 0, result.err


def test_a_run_remembers_its_revision(tmp_path, repository):
    mtf("import", "--from=someone/model", "--revision=refs/pr/2", f"--model_dir={tmp_path}/run")
    assert "Run.imported_revision = 'refs/pr/2'" in (tmp_path / "run/config.gin").read_text()
