import math
import re

import pytest

from mtf_lib.config.configuration import Configuration
from mtf_lib.config.parsing import SHIPPED
from mtf_lib.config.presets import preset_names
from mtf_lib.core.layout import Placement
from mtf_lib.data.vocabulary.kinds import IdVocabulary
from mtf_lib.planning.job import Job
from tests.commands import losses, mtf
from tests.images import write_npz

# For a number of ids, upstream's figures in millions, and how far the manual says we are off.
PAPER = {"m1": 140, "0": 220, "1": 370, "2": 670, "3": 1280, "4": 2480, "5": 4900}
PUBLISHED = [
    (32768, 5, {f"mtf_transformer_paper_lm_{k}": x for k, x in PAPER.items()}),
    (32768, 5, {"mtf_transformer_lm_baseline": 140}),
    (33792, 0.5, {"mqp_ende_base": 211, "mqp_ende_mq8": 178, "mqp_ende_mq8_ff5440": 211}),
    (34048, 0.5, {"xmoe_tr_dense_2k": 119, "xmoe_tr_dense_32k": 623}),
    (34048, 0.5, {"xmoe_tr_1d": 623, "xmoe_tr_2d": 623}),
    (8320, 0.5, {"xmoe_dense_4k": 30, "xmoe_dense_8k": 46}),
    (8320, 1, dict.fromkeys(["xmoe_dense_64k", "xmoe_top_2", "xmoe_top_2_c15", "xmoe_2d"], 282)),
    (32768, 1000, {"mtr_lm_v1": 6000, "xmoe2_v1": 6000, "xmoe2_v1_x128": 25000}),
]
ARCHITECTURES = [
    *("mtf_transformer_base", "mtf_transformer_base_lm", "mtf_transformer_enc_single"),
    *("mtf_unitransformer_all_layers_tiny", "mtf_bitransformer_all_layers_tiny"),
    *("mtr_lm_v1_h1_8", "mtr_tr_dense_local_0_h1_16_shared_kv", "mtr_tr_dense_0_h2_16"),
    *("mtr_tr_dense_0_extra_logit", "mtf_transformer_paper_tr_0_nf", "xmoe_tr_1d", "xmoe_tr_2d"),
    *("xmoe_top_2", "xmoe_2d_debug", "xmoe2_tiny", "xmoe2_v1_l4k_compressed_c8", "wiki_2x2_v1"),
    *("denoise_m30", "denoise_z15", "denoise_t15", "denoise_v1_t15"),
    *("mtf_image_transformer_tiny", "mtf_image_transformer_tiny_spatial1d"),
    *("mtf_image_transformer_tiny_spatial2d", "mtf_resnet_single"),
]
MODELS = ["resnet18", "resnet50", "image_transformer"]


def placement_of(config):
    return config.placement(config.mesh) if config.mesh else Placement()


def test_every_preset_parses():
    assert len(preset_names()) == 148 + 46
    for name in preset_names():
        config = Configuration([f"presets/{name}.gin"])
        assert config.any_model(IdVocabulary(32768)).example_format
        assert config.data.batch_size % placement_of(config).ways("batch") == 0


@pytest.mark.parametrize(
    "name", sorted({x.name for x in SHIPPED.glob("problems/*.gin")} - {"atari.gin"})
)
def test_a_problem_names_what_tfds_has(name, tfds):
    data = Configuration(["models/resnet18.gin", f"problems/{name}"]).data
    assert data.train != data.evaluation
    for pattern in (*data.train, *data.evaluation):
        if match := re.fullmatch(r"tfds:([^@#]+)[^#]*#?(.*)", pattern):
            features = tfds.builder(match[1]).info.features.keys()
            assert set(filter(None, match[2].split(","))) <= set(features)
            assert match[2] or "text" in features or {"image", "label"} <= set(features)


@pytest.mark.slow
@pytest.mark.parametrize("name", preset_names())
def test_a_presets_training_step_builds_on_its_own_mesh(name):
    config = Configuration([f"presets/{name}.gin"])
    job = Job(config.any_model(IdVocabulary(32768)), config.update, config.data)
    placement = placement_of(config)
    step = job.sketch(placement)
    placement.check_names(step.graph.dimension_names)
    assert step.updated


@pytest.mark.parametrize(("vocab", "margin", "sizes"), PUBLISHED)
def test_the_published_sizes_are_met(vocab, margin, sizes):
    found = mtf("presets", *sizes, "--json", f"--vocab={vocab}").records
    assert {x["name"]: x["parameters"] / 1e6 for x in found} == pytest.approx(sizes, abs=margin)


@pytest.mark.parametrize(("name", "size"), [("resnet18", 11_689_512), ("resnet50", 25_557_032)])
@pytest.mark.slow
def test_the_standard_resnets_have_the_sizes_of_torchvisions(name, size):
    (plan,) = mtf("plan", f"--gin_file=models/{name}.gin", "--topology=v5e-4", "--json").records
    assert plan["parameters"] == size


def test_the_list_is_searched_by_name():
    header, *lines = mtf("presets", "transformer_tiny_l").out.splitlines()
    assert header.split()[:3] == ["name", "model", "parameters"]
    layer = 4 * 128 * 8 * 128 + 2 * 128 * 512 + 2 * 128
    size = (32768 + 256 + 1) * 128 + 2 * layer
    assert [x.split() for x in lines] == [
        ["mtf_transformer_tiny_lm", "LanguageModel", f"{size:,}", "8", "batch:2,model:4"]
    ]
    assert "Did you mean 'xmoe_top_2'" in mtf("presets", "xmoe_top2").err


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [*(f"presets/{x}" for x in ARCHITECTURES), *(f"models/{x}" for x in MODELS)]
)
def test_an_architecture_takes_a_bfloat16_step_with_dropout(name, tmp_path, text_file):
    settings = {"activation_dtype": "'bfloat16'", "batch_size": 4, "warmup_steps": 10}
    data, is_of_images = text_file, "image" in name or "resnet" in name
    if is_of_images:
        data, settings["image_size"] = write_npz(tmp_path / "images.npz"), 16
    elif any(x in name for x in ("_enc_", "_tr_", "bitr")) or (name.endswith("_base")):
        data = "generated:reverse@validation"
    if "resnet" not in name:
        settings |= {"d_model": 16, "d_ff": 32, "d_kv": 4, "num_layers": 2, "dropout_rate": 0.1}
    if not is_of_images:
        settings |= {"sequence_length": 32, "expert_hidden_size": 8}
    bindings = [f"--gin_param={k}={v}" for k, v in settings.items()]
    usual = [f"--model_dir={tmp_path}/run", "--steps=2", "--log_every=1", "--mesh=batch:2,model:2"]
    result = mtf("train", f"--gin_file={name}.gin", f"--data={data}", *usual, *bindings)
    assert result.status == 0, result.err
    assert len(losses(tmp_path / "run")) == 2
    assert all(map(math.isfinite, losses(tmp_path / "run")))
