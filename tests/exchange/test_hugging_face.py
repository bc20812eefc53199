"""What can be checked without PyTorch: that an export comes back, and what is refused."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

from mtf_lib.config.configuration import Configuration
from mtf_lib.data.vocabulary.kinds import ByteVocabulary
from mtf_lib.exchange.hugging_face import writing
from mtf_lib.system.errors import UserError
from tests.commands import mtf, saved_bytes, slow, slow_except, train
from tests.exchange.runs import succeed

pytestmark = pytest.mark.usefixtures("transformers")


@pytest.fixture(scope="module")
def exported(tmp_path_factory, pairs_run):
    folder = tmp_path_factory.mktemp("exported")
    succeed("export", f"--model_dir={pairs_run}", f"--output={folder}")
    return folder


def weights(run, tokens):
    """Without the filler of the vocabulary, where d_model is 16."""
    found = {k: x for k, x in saved_bytes(run).items() if not k.startswith("optimizer/")}
    return found | {k: found[k][: tokens * 16 * 4] for k in ("embedding", "output") if k in found}


def test_an_export_comes_back_and_scores_the_same(tmp_path, exported, pairs_run, pairs_file):
    succeed("import", f"--from={exported}", f"--model_dir={tmp_path}")
    assert weights(tmp_path, 358) == weights(pairs_run, 358)
    scores = [
        mtf("score", f"--model_dir={run}", f"--input={pairs_file}", "--mesh=batch:1").records
        for run in (tmp_path, pairs_run)
    ]
    assert scores[0] == list(map(pytest.approx, scores[1]))
    again = mtf("import", f"--from={exported}", f"--model_dir={tmp_path}")
    assert (again.status, "already holds a run" in again.err) == (2, True)


@pytest.mark.parametrize("model", ["gpt2", "llama", slow("t5_switch")])
def test_other_families_come_back_from_shards(tmp_path, pairs_file, model, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 20_000)
    settings = [f"--gin_file=models/{model}.gin", "--gin_param=num_layers=2", "--steps=0"]
    run = train(tmp_path / "run", pairs_file, *settings, "--mesh=batch:1")
    succeed("export", f"--model_dir={run}", f"--output={tmp_path}/out")
    assert len(list(tmp_path.glob("out/*.safetensors"))) > 1
    succeed("import", f"--from={tmp_path}/out", f"--model_dir={tmp_path}/back")
    assert weights(tmp_path / "back", 258) == weights(run, 258)


def test_a_model_that_no_family_matches_is_not_exported(tmp_path, trained_run, pairs_run):
    for run, more, message in [
        (trained_run, [], "LanguageModel.scale_tied_output = True, where the family has False"),
        (pairs_run, ["--gin_param=CrossAttention.extra_logit=True"], "extra_logit"),
    ]:
        result = mtf("export", f"--model_dir={run}", f"--output={tmp_path}/out", *more)
        assert (result.status, message in result.err) == (2, True), result.err
    assert not (tmp_path / "out").exists()


ATTENTION, FEED_FORWARD = "('attention', @SelfAttention())", "('feed_forward', @FeedForward())"


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        (
            "SelfAttention.rotary=@Rotary()",
            "SelfAttention.rotary = @Rotary(), which the family lacks",
        ),
        ("Stack.final_norm=False", "Stack.final_norm = False, where the family has True"),
        ("LanguageModel.logit_cap=30", "LanguageModel.logit_cap = 30, which the family lacks"),
        ("SelfAttention.use_bias=['query']", "SelfAttention.use_bias = ['query'], where"),
        ("Block.norm=@RMSNorm()", "Block.norm = @RMSNorm(), where the family has @LayerNorm()"),
        (
            f"Block.sublayers=[{ATTENTION}, {FEED_FORWARD}, ('extra', @FeedForward())]",
            "the sublayer 'extra', @FeedForward(), which the family lacks",
        ),
        (
            f"Block.sublayers=[{FEED_FORWARD}, {ATTENTION}]",
            "the sublayers ['feed_forward', 'attention'], where",
        ),
        (f"Block.sublayers=[{ATTENTION}]", "has only 'attention', @SelfAttention()"),
    ],
)
def test_a_refused_export_says_what_the_family_lacks(tmp_path, binding, message):
    vocabulary = ByteVocabulary()
    model = Configuration(["models/gpt2.gin"], [binding]).model(vocabulary)
    with pytest.raises(UserError) as refusal:
        writing.export_hugging_face(model, vocabulary, {}, None, str(tmp_path))
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    "flag", ["input_length", "batch_size", "max_new_tokens", "beam_size", "length_penalty"]
)
def test_a_flag_for_a_saved_model_is_refused(tmp_path, pairs_run, flag):
    result = mtf("export", f"--model_dir={pairs_run}", f"--output={tmp_path}", f"--{flag}=2")
    assert result.status == 2
    assert f"--{flag} is for --format saved_model" in result.err


def test_chunks_of_the_loss_do_not_hinder_an_export(tmp_path, pairs_run):
    chunks = "--gin_param=EncoderDecoder.loss_chunks=2"
    succeed("export", f"--model_dir={pairs_run}", f"--output={tmp_path}", chunks)


def test_a_flag_that_does_not_apply_to_an_import_is_refused(tmp_path, exported):
    (tmp_path / "config.json").write_text('{"model_type": "resnet"}')
    for origin, flag in (exported, "--revision"), (exported, "--extra_ids"), (tmp_path, "--vocab"):
        result = mtf("import", f"--from={origin}", f"--model_dir={tmp_path}/run", f"{flag}=3")
        assert (result.status, flag in result.err) == (2, True), result.err


def with_settings(**changes):
    def change(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))

    return change


def with_a_tensor(name):
    def change(folder):
        tensors = safetensors.numpy.load_file(folder / "model.safetensors")
        tensors[name] = np.ones_like(tensors["shared.weight"])
        safetensors.numpy.save_file(tensors, folder / "model.safetensors")

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_settings(model_type="mamba"), "model_type 'mamba'"),
        (with_settings(feed_forward_proj="gated-mish"), "feed_forward_proj = 'gated-mish'"),
        (with_settings(d_ff=64), "wi.weight is [32, 16], not [64, 16]"),
        (with_settings(num_layers=2), "it lacks encoder.block."),
        (with_a_tensor("adapter.weight"), "no place for adapter.weight"),
        (with_a_tensor("encoder.embed_tokens.weight"), "to shared.weight, but the two differ"),
        (lambda x: (x / "model.safetensors").rename(x / "pytorch_model.bin"), "pickle"),
        (lambda x: (x / "model.safetensors").write_bytes(b"cut"), "Cannot read"),
        (lambda x: (x / "tokenizer.json").unlink(), "--vocab"),
    ],
)
def test_what_cannot_be_honoured_is_named(tmp_path, exported, change, message):
    change(shutil.copytree(exported, tmp_path / "in"))
    result = mtf("import", f"--from={tmp_path}/in", f"--model_dir={tmp_path}/run")
    assert (result.status, message in result.err) == (2, True), result.err
    assert not (tmp_path / "run").exists()


NEW_FAMILIES = ["qwen2", "qwen3", "gemma2", "gemma3", "phi3", "gpt_neox", "gpt_neo", "mixtral"]
NEW_FAMILIES += ["qwen3_moe", "olmoe", "deepseek_v3", "bert", "roberta"]


@pytest.mark.parametrize("name", slow_except(NEW_FAMILIES, "deepseek_v3"))
def test_a_model_from_a_familys_gin_file_comes_back_as_that_family(tmp_path, text_file, name):
    sizes = ["num_layers=2"] + ["num_experts=4", "expert_hidden_size=8"] * (
        "oe" in name or name in ("mixtral", "deepseek_v3")
    )
    settings = [f"--gin_file=models/{name}.gin", *(f"--gin_param={x}" for x in sizes)]
    run = train(tmp_path / "run", text_file, *settings, "--steps=0", "--mesh=batch:1")
    succeed("export", f"--model_dir={run}", f"--output={tmp_path}/out")
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["model_type"].removesuffix("_text") == name
    succeed("import", f"--from={tmp_path}/out", f"--model_dir={tmp_path}/back")
    back, original = (weights(x, config["vocab_size"]) for x in (tmp_path / "back", run))
    assert back == original


@pytest.mark.slow
def test_a_llama_with_the_shipped_experts_is_a_mixtral(tmp_path, text_file):
    files = "--gin_file=models/llama.gin", "--gin_file=experts/top2.gin"
    run = train(tmp_path / "run", text_file, *files, "--steps=0", "--mesh=batch:1")
    succeed("export", f"--model_dir={run}", f"--output={tmp_path}/out")
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == "mixtral"


def test_heads_that_do_not_divide_the_width_are_exported_as_transformers_can_load(
    tmp_path, text_file, transformers
):
    more = "--gin_file=models/llama.gin", "--gin_param=num_heads=3"
    run = train(tmp_path / "run", text_file, *more, "--steps=0", "--mesh=batch:1")
    succeed("export", f"--model_dir={run}", f"--output={tmp_path}/out")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").num_attention_heads == 3
