import base64
import io
import re

import numpy as np
import pytest
from PIL import Image

from mtf_lib.checkpoint import slices
from mtf_lib.compat.tensorflow import tf
from mtf_lib.data.vocabulary.kinds import ByteVocabulary
from tests import formulas
from tests.commands import mtf


def test_the_variables_and_the_configuration(trained_run, monkeypatch):
    monkeypatch.setattr(slices, "_PIECE_BYTES", 4000)
    (found,) = mtf("inspect", f"--model_dir={trained_run}", "--json").records
    reader = tf.train.load_checkpoint(str(trained_run))
    for variable in found["variables"]:
        x = np.float64(reader.get_tensor(variable["name"]))
        expected = {"mean": x.mean(), "stddev": x.std(), "min": x.min(), "size": x.size}
        assert {name: variable[name] for name in expected} == pytest.approx(expected)
    assert found["parameters"] == (384 + 16 + 3) * 16 + 2048
    assert found["config"] == (trained_run / "config.gin").read_text()
    text = mtf("inspect", f"--model_dir={trained_run}").out
    assert re.search(r"attention/query +d_model=16, heads=4, d_kv=4 +256 ", text)


def test_attention_maps_follow_the_formula_and_text_stays_text(trained_run, tmp_path):
    more = "--prompt=<b>a", "--json", f"--html={tmp_path}/a.html", "--mesh=batch:2,model:2"
    (found,) = mtf("inspect", f"--model_dir={trained_run}", *more).records
    assert found["queries"] == found["keys"] == ["<start>", *"<b>a"]

    read, own = tf.train.load_checkpoint(str(trained_run)).get_tensor, "decoder/block_0/attention"
    x = read("embedding")[[0, *ByteVocabulary().encode("<b>a")]] + read("decoder/positions")[:5]
    x = formulas.norm(x, {"scale": read(f"{own}/norm/scale")})
    scores = np.einsum("qd,dhc,ke,ehc->hqk", x, read(f"{own}/query"), x, read(f"{own}/key"))
    expected = formulas.softmax(np.where(np.tri(5), scores, -np.inf))
    np.testing.assert_allclose(found["weights"], expected, atol=1e-5)

    page = (tmp_path / "a.html").read_text()
    assert "&lt;b&gt;a" in page and "<b>" not in page
    pictures = [Image.open(io.BytesIO(base64.b64decode(x))) for x in re.findall('64,(.*?)"', page)]
    np.testing.assert_allclose((255 - np.array(pictures)[..., 0]) / 247, expected, atol=0.003)


@pytest.mark.slow
def test_two_stacks_have_three_maps(pairs_run):
    found = mtf("inspect", f"--model_dir={pairs_run}", "--prompt=abc", "--target=d", "--json")
    assert {x["name"]: np.shape(x["weights"]) for x in found.records} == {
        "encoder/block_0/attention": (4, 4, 4),
        "decoder/block_0/attention": (4, 2, 2),
        "decoder/block_0/cross_attention": (4, 2, 4),
    }
