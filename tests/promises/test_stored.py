"""The losses show that weights, optimizer, settings, vocabulary and data position all hold."""

import json
import shutil

import numpy as np
import pytest

from mtf_lib.checkpoint import objective_state, reading
from mtf_lib.data import corpus
from mtf_lib.data.vocabulary import saved
from mtf_lib.jobs.training import config_file
from tests.exchange.runs import succeed
from tests.promises.store import DATA, STORED, trained
from tests.tools.test_sweep import swept

VERSIONS = sorted(x.name for x in STORED.iterdir())


@pytest.mark.parametrize(
    ("version", "name"),
    [(x, name) for x in VERSIONS for name in DATA if (STORED / x / name).exists()],
)
def test_a_stored_run_goes_on_as_it_did(version, name, tmp_path):
    folder = shutil.copytree(STORED / version, tmp_path / version)
    expected = json.loads((folder / "losses.json").read_text())[name]
    assert trained(folder, name, 4) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_stored_export_is_imported(version, tmp_path):
    succeed("import", f"--from={STORED / version}/export", f"--model_dir={tmp_path}")
    ours, kept = (reading.checkpoints(str(x))[0] for x in (tmp_path, STORED / version / "imported"))
    assert all((ours.read(name) == kept.read(name)).all() for name in kept.shapes)


@pytest.mark.parametrize("stored", sorted(STORED.glob("*/sweep")), ids=lambda x: x.parent.name)
def test_a_stored_sweep_goes_on_with_its_trials(stored, tmp_path):
    kept = [json.loads(x.read_text())["values"] for x in sorted(stored.glob("trial-*.json"))]
    trials = swept(shutil.copytree(stored, tmp_path / "sweep"), trials=4)
    assert len(trials) > len(kept) >= 3
    assert [x.values for x in trials[: len(kept)]] == kept


def test_each_format_has_a_stored_run_in_its_latest_version():
    def found(pattern):
        return {json.loads(x.read_text())["format_version"] for x in STORED.glob(f"*/{pattern}")}

    assert reading.FORMAT_VERSION in found("*/checkpoints/*/progress.json")
    assert saved.FORMAT_VERSION in found("*/vocab.json")
    assert corpus.FORMAT_VERSION in found("shards/corpus.json")
    states = STORED.glob(f"*/*/checkpoints/*/{objective_state.FILE_NAME}")
    assert objective_state.FORMAT_VERSION in {int(np.load(x)["format_version"]) for x in states}
    headers = (x.read_text().partition("\n")[0] for x in STORED.glob("*/*/config.gin"))
    assert str(config_file.FORMAT_VERSION) in {x.split()[-1] for x in headers}
