"""`--lora` and `--weights`, from an import to an export."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import mtf_lib
from mtf_lib import parts
from mtf_lib.checkpoint.reading import checkpoints
from mtf_lib.compat.tensorflow import tf
from mtf_lib.core.layout import DEFAULT_LAYOUT
from tests.commands import losses, metrics, mtf, saved_bytes, slow, train
from tests.exchange.runs import succeed
from tests.meshes import tiny_model

ONE = "--mesh=batch:1"
SHORT = ["--gin_param=sequence_length=16", "--gin_param=batch_size=4", "--log_every=1"]
FSDP = f"--layout={DEFAULT_LAYOUT},stored.d_model:batch"


def imported(folder, text_file, model, *more):
    """A tiny model that has been trained a little, exported, and imported as `folder / "base"`."""
    settings = (
        f"--gin_file=models/{model}.gin",
        "--gin_param=d_kv=8",
        "--gin_param=dropout_rate=0.0",
    )
    train(
        folder / "scratch", text_file, *settings, "--gin_param=d_model=32", "--steps=0", ONE, *more
    )
    succeed("export", f"--model_dir={folder}/scratch", f"--output={folder}/hf")
    for name in "tokenizer.json", "tokenizer_config.json":
        (folder / "hf" / name).unlink()
    succeed("import", f"--from={folder}/hf", f"--model_dir={folder}/base", "--vocab=bytes")
    return folder / "base"


@pytest.fixture(scope="module")
def base(tmp_path_factory, text_file):
    return imported(tmp_path_factory.mktemp("lora"), text_file, "llama")


def tune(model_dir, base, text_file, *more):
    arguments = f"--model_dir={model_dir}", f"--init_from={base}", f"--data={text_file}", *SHORT
    return mtf("train", *arguments, "--steps=4", "--lora=2", ONE, *more)


@pytest.fixture(scope="module")
def tuned(base, text_file):
    """Four steps of LoRA over the imported base. Do not change it."""
    result = tune(base.parent / "tuned", base, text_file, "--gin_param=learning_rate=0.05")
    assert result.status == 0, result.err
    return base.parent / "tuned"


def stored_names(run):
    return {name for name, _ in tf.train.list_variables(str(run))} - {"global_step"}


def loss_of(run, text_file, *more):
    (record,) = mtf("eval", f"--model_dir={run}", f"--data={text_file}", ONE, *more).records
    return record["loss"]


def test_a_checkpoint_holds_only_adapters_and_the_base_stays(base, tuned):
    assert all("/lora_" in name for name in stored_names(tuned))
    assert len([name for name in stored_names(tuned) if not name.startswith("optimizer/")]) == 14
    assert not (tuned / "lora_base").exists()
    assert saved_bytes(base).items() <= saved_bytes(tuned).items()
    assert losses(tuned)[-1] < losses(tuned)[0] - 0.1
    assert "Update.optimizer = @AdamW()" in (tuned / "config.gin").read_text()


def test_a_resumed_run_goes_on_alike(tmp_path, base, tuned, text_file):
    rate = "--gin_param=learning_rate=0.05"
    assert tune(tmp_path, base, text_file, rate, "--steps=2").status == 0
    succeed("train", f"--model_dir={tmp_path}", "--steps=4", "--lora=2", ONE)
    assert losses(tmp_path) == losses(tuned)


def test_a_base_that_is_missing_changed_or_damaged_is_named(tmp_path, base, text_file):
    shutil.copytree(base, tmp_path / "a/base")
    assert tune(tmp_path / "a/run", tmp_path / "a/base", text_file, "--steps=0").status == 0
    (tmp_path / "a").rename(tmp_path / "b")
    run = f"--model_dir={tmp_path}/b/run"
    succeed("inspect", run)

    (tmp_path / "b/base").rename(tmp_path / "aside")
    result = mtf("train", run, "--steps=1", ONE)
    assert (result.status, f"{tmp_path}/a/base, is missing" in result.err) == (2, True), result.err
    succeed(
        "import",
        f"--from={base.parent}/hf",
        f"--model_dir={tmp_path}/b/base",
        "--vocab=bytes",
        "--weights=int8",
    )
    result = mtf("inspect", run)
    assert (result.status, "b/base, has changed" in result.err) == (2, True), result.err

    succeed(
        "import",
        f"--from={base.parent}/hf",
        f"--model_dir={tmp_path}/b/run/lora_base",
        "--vocab=bytes",
    )
    succeed("inspect", run)
    (data,) = (tmp_path / "b/run/lora_base").glob("checkpoints/*/model.data*")
    data.write_bytes(data.read_bytes()[::-1])
    result = mtf("train", run, "--steps=1", ONE)
    assert (result.status, "The base of the LoRA run" in result.err) == (2, True), result.err
    assert [x.name for x in (tmp_path / "b/run/checkpoints").iterdir()] == ["step-00000000"]


def test_adapters_go_out_and_come_back_and_merging_changes_no_loss(
    tmp_path, base, tuned, text_file
):
    succeed("export", f"--model_dir={tuned}", f"--output={tmp_path}/peft", "--format=peft")
    succeed("export", f"--model_dir={tuned}", f"--output={tmp_path}/merged")
    config = json.loads((tmp_path / "peft/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["base_model_name_or_path"]) == (
        2,
        4,
        f"{base.parent}/hf",
    )
    before, after, adapter = (
        safetensors.numpy.load_file(path)
        for path in (
            base.parent / "hf/model.safetensors",
            tmp_path / "merged/model.safetensors",
            tmp_path / "peft/adapter_model.safetensors",
        )
    )
    for module in config["target_modules"]:
        down, up = (adapter[f"base_model.model.{module}.lora_{x}.weight"] for x in "AB")
        np.testing.assert_allclose(
            after[f"{module}.weight"], before[f"{module}.weight"] + 2 * up @ down, atol=1e-6
        )
    succeed(
        "export", f"--model_dir={tuned}", f"--output={tmp_path}/half", "--gin_param=LoRA.alpha=2"
    )
    half = safetensors.numpy.load_file(tmp_path / "half/model.safetensors")[f"{module}.weight"]
    np.testing.assert_allclose(half, before[f"{module}.weight"] + up @ down, atol=1e-6)
    origin = f"--from={base.parent}/hf", f"--adapter={tmp_path}/peft", "--vocab=bytes"
    succeed("import", *origin, f"--model_dir={tmp_path}/back")
    assert saved_bytes(tmp_path / "back").items() <= saved_bytes(tuned).items()

    for name, value in ("use_dora", True), ("init_lora_weights", "pissa"), ("peft_type", "IA3"):
        (tmp_path / "peft/adapter_config.json").write_text(json.dumps(config | {name: value}))
        result = mtf("import", *origin, f"--model_dir={tmp_path}/refused")
        assert (result.status, f"{name} = " in result.err) == (2, True), result.err


def test_narrow_weights_are_the_same_from_an_import_and_from_a_flag(tmp_path, base, text_file):
    before = saved_bytes(base)
    origin = f"--from={base.parent}/hf", "--vocab=bytes"
    succeed("import", *origin, f"--model_dir={tmp_path}/int4", "--weights=int4")
    assert {"embedding/int8", "decoder/block_0/attention/query/int4"} < stored_names(
        tmp_path / "int4"
    )
    narrow = loss_of(tmp_path / "int4", text_file)
    assert narrow == loss_of(base, text_file, "--weights=int4")
    assert narrow == pytest.approx(loss_of(tmp_path / "int4", text_file, "--weights=float32"), 1e-6)
    assert saved_bytes(base) == before


@pytest.mark.parametrize(
    ("model", "weights"),
    [
        ("llama", "int4"),
        *(slow("llama", x) for x in ("float32", "bfloat16", "int8")),
        *(slow("mixtral", x) for x in ("float32", "int8", "int4")),
        slow("deepseek_v3", "int8"),
    ],
)
def test_a_layout_changes_no_loss(tmp_path, base, text_file, model, weights):
    if model != "llama":
        sizes = "num_layers=3", "num_experts=4", "expert_hidden_size=32"
        base = imported(tmp_path, text_file, model, *(f"--gin_param={x}" for x in sizes))
    settings = f"--weights={weights}", "--gin_param=learning_rate=0.05", "--holdout=0.1"
    splits = {"fsdp": ["--mesh=batch:2,model:2", FSDP]}
    if (model, weights) != ("llama", "int4"):
        splits |= {
            "split": ["--mesh=batch:2,model:2"],
            "loop": ["--gin_param=Stack.loop=True", "--mesh=batch:2", FSDP],
        }
    for name, flags in {"one": [], **splits}.items():
        result = tune(tmp_path / name, base, text_file, *settings, *flags)
        assert result.status == 0, result.err
        print(
            model,
            weights,
            name,
            np.abs(np.subtract(losses(tmp_path / name), losses(tmp_path / "one"))).max(),
        )
        assert losses(tmp_path / name) == pytest.approx(losses(tmp_path / "one"), abs=1e-4)
        (evaluation,), (expected,) = (metrics(tmp_path / x, "eval_loss") for x in (name, "one"))
        assert evaluation["eval_loss"] == pytest.approx(expected["eval_loss"], abs=1e-4)
    assert (tmp_path / "one/lora_base").exists() == (weights != "float32")
    samples = [
        succeed(
            "sample",
            f"--model_dir={tmp_path}/{run}",
            "--temperature=0",
            "--max_new_tokens=8",
            "--json",
            mesh,
        ).out
        for run, mesh in (("one", ONE), ("fsdp", "--mesh=batch:2,model:2"))[: len(splits)]
    ]
    assert len(set(samples)) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lora=0"], "LoRA.rank (--lora)"),
        (["--gin_param=LoRA.targets='*/querry'"], "LoRA.targets '*/querry' matches no variable"),
        (["--gin_param=LoRA.targets='embedding'"], "matches no matrix of a linear layer"),
        (["--gin_param=LoRA.shared_inputs=[('qeury', 'key')]"], "'qeury', which no adapter is on"),
        (["--gin_param=LoRA.shared_inputs=[('query', 'output')]"], "which has other inputs"),
        (["--gin_param=LoRA.also_train='head'"], "LoRA.also_train 'head' matches no variable"),
    ],
)
def test_a_faulty_setting_is_named(tmp_path, base, text_file, flags, message):
    result = tune(tmp_path, base, text_file, *flags)
    assert (result.status, message in result.err) == (2, True), result.err


def test_weights_are_never_rounded_over_their_source_or_while_trained(
    tmp_path, base, tuned, text_file
):
    shutil.copytree(base, tmp_path / "copy")
    data = f"--data={text_file}", *SHORT, ONE
    for arguments, message in [
        (
            ["train", f"--model_dir={tmp_path}/a", f"--init_from={base}", "--weights=int8", *data],
            "trains them all",
        ),
        (
            ["train", f"--model_dir={tmp_path}/copy", "--weights=int8", "--lora=2", *data],
            "as --init_from of a new",
        ),
        (
            ["export", f"--model_dir={base}", f"--output={tmp_path}/b", "--weights=int4"],
            "no format for int4",
        ),
        (
            ["export", f"--model_dir={base}", f"--output={tmp_path}/b", "--format=peft"],
            "trained with --lora",
        ),
        (["prune", f"--model_dir={tuned}", ONE], "Merge it first"),
    ]:
        result = mtf(*arguments)
        assert (result.status, message in result.err) == (2, True), result.err
    assert saved_bytes(tmp_path / "copy") == saved_bytes(base)


def test_a_plan_needs_only_a_config_and_counts_these_options(tmp_path):
    config = {"model_type": "qwen3", "hidden_size": 1024, "intermediate_size": 3072}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 8, "num_key_value_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": 1024}))

    def memory(*flags):
        (plan,) = mtf(
            "plan", f"--from={tmp_path}", "--topology=h100-1", "--no_compile", "--json", *flags
        ).records
        return plan["estimated"]["memory"]

    layers = 4 * 1024**2 + 3 * 1024 * 3072
    tables = 2 * 1024**2
    norms = 3 * 1024 + 2 * 128
    adapters = 8 * (4 * 2048 + 3 * 4096)
    assert memory()["weights"] == 4 * (layers + tables + norms)
    assert memory("--weights=bfloat16")["weights"] == 2 * (layers + tables) + 4 * norms
    adapted = memory("--lora=8", "--weights=int4")
    assert adapted["weights"] == layers * 4.5 / 8 + tables + 4 * (2 * 1024 + norms + adapters)
    assert adapted["optimizer state"] == 8 * adapters


@pytest.mark.slow
def test_other_commands_take_a_lora_run(tmp_path, base, tuned, text_file):
    loss = loss_of(tuned, text_file)
    merging = f"--init_from={tuned}", "--steps=0", "--gin_param=Run.lora=None", ONE
    succeed("train", f"--model_dir={tmp_path}/merged", *merging)
    succeed("average", f"--model_dir={tuned}", f"--output={tmp_path}/mean")
    for name in "merged", "mean":
        assert loss_of(tmp_path / name, text_file) == pytest.approx(loss, 1e-5)
    for weights in "float32", "int8":
        succeed(
            "export",
            f"--model_dir={tuned}",
            f"--output={tmp_path}/{weights}",
            "--format=saved_model",
            f"--weights={weights}",
            "--max_new_tokens=4",
        )
        module = tf.saved_model.load(str(tmp_path / weights))
        served = module.decode([[0, 60, 61]])["ids"]
        with mtf_lib.Predictor(
            tuned, weights=weights, max_new_tokens=4, temperature=0, mesh="batch:1"
        ) as predictor:
            assert predictor(":;") == bytes(x - 2 for x in served[0].numpy() if x > 1).decode(
                errors="replace"
            )
    succeed("export", f"--model_dir={tuned}", f"--output={tmp_path}/half", "--weights=bfloat16")
    sizes = [
        (x / "model.safetensors").stat().st_size for x in (tmp_path / "half", base.parent / "hf")
    ]
    assert sizes[0] < 0.55 * sizes[1]

    # Frozen weights and a teacher are not trained either.
    narrow = "--weights=int8", "--freeze=embedding", f"--teacher={tuned}", "--holdout=0.1"
    succeed(
        "train",
        f"--model_dir={tmp_path}/student",
        f"--init_from={base}",
        f"--data={text_file}",
        "--steps=2",
        ONE,
        *SHORT,
        *narrow,
    )
    assert list(checkpoints(str(tmp_path / "student"))[-1].narrow) == ["embedding"]
    (evaluation,) = metrics(tmp_path / "student", "eval_loss")
    assert mtf("eval", f"--model_dir={tmp_path}/student", ONE).records[0]["loss"] == pytest.approx(
        evaluation["eval_loss"]
    )


@pytest.mark.slow
def test_a_trainer_takes_lora_and_its_run_opens_elsewhere(tmp_path):
    model = tiny_model(vocab_size=258, layers=1)
    data = {"text": ["abcabcabc"] * 4}
    with mtf_lib.Trainer(model, tmp_path / "base", "batch:1") as trainer:
        trainer.train(data, 1)
    with mtf_lib.Trainer(
        model, tmp_path / "run", "batch:1", lora=parts.LoRA(2), weights="int8"
    ) as trainer:
        trainer.train(data, 5, log_every=1, init_from=str(tmp_path / "base"))
        text = trainer.sample("ab", 4, temperature=0)
    shutil.rmtree(tmp_path / "base")  # A trained run may lose its checkpoints, so it was copied.
    assert losses(tmp_path / "run")[-1] < losses(tmp_path / "run")[0]
    with mtf_lib.Predictor(
        tmp_path / "run", max_new_tokens=4, temperature=0, mesh="batch:1"
    ) as predictor:
        assert predictor("ab") == text


@pytest.mark.slow
@pytest.mark.parametrize("run", ["pairs_run", "resnet_run"])
def test_any_model_takes_adapters_over_narrow_weights(
    request, tmp_path, pairs_file, image_folders, run
):
    data = pairs_file if run == "pairs_run" else image_folders
    arguments = (
        f"--init_from={request.getfixturevalue(run)}",
        f"--data={data}",
        "--steps=3",
        "--log_every=1",
    )
    for mesh in "batch:1", "batch:2,model:2":
        succeed(
            "train",
            f"--model_dir={tmp_path}/{mesh}",
            *arguments,
            "--lora=2",
            "--weights=int8",
            f"--mesh={mesh}",
        )
    assert losses(tmp_path / "batch:2,model:2") == pytest.approx(
        losses(tmp_path / "batch:1"), abs=1e-4
    )
    trained = {
        name
        for name in stored_names(tmp_path / "batch:1")
        if "lora_" not in name and "optimizer" not in name
    }
    assert trained == ({"labels", "labels_bias"} if run == "resnet_run" else set())


@pytest.mark.slow
def test_a_base_that_is_no_import_is_copied_and_not_named_as_one(tmp_path, base, tuned, text_file):
    merging = f"--init_from={tuned}", "--steps=0", "--gin_param=Run.lora=None", ONE
    succeed("train", f"--model_dir={tmp_path}/merged", *merging)
    assert tune(tmp_path / "run", tmp_path / "merged", text_file, "--steps=0").status == 0
    shutil.rmtree(tmp_path / "merged")
    result = succeed(
        "export", f"--model_dir={tmp_path}/run", f"--output={tmp_path}/peft", "--format=peft"
    )
    config = json.loads((tmp_path / "peft/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], "no published model's" in result.err) == (None, True)


@pytest.mark.slow
def test_other_adapters_begin_from_what_the_old_ones_have_learned(tmp_path, tuned, text_file):
    sharing = "--gin_param=LoRA.shared_inputs=[('query', 'key', 'value')]"
    assert tune(tmp_path / "shared", tuned, text_file, "--steps=0", sharing).status == 0
    assert loss_of(tmp_path / "shared", text_file) == pytest.approx(loss_of(tuned, text_file), 1e-5)
    result = tune(tmp_path / "narrow", tuned, text_file, "--steps=0", sharing, "--weights=int4")
    assert (result.status, "would lose most of what it has learned" in result.err) == (2, True)


@pytest.mark.slow
def test_an_import_takes_lora_in_place_and_a_teacher_keeps_its_format(
    tmp_path, base, tuned, text_file
):
    shutil.copytree(base, tmp_path / "run")
    data = f"--data={text_file}", *SHORT, ONE, "--gin_param=learning_rate=0.05"
    succeed("train", f"--model_dir={tmp_path}/run", "--lora=2", "--steps=4", *data)
    assert losses(tmp_path / "run") == losses(tuned)

    succeed(
        "import",
        f"--from={base.parent}/hf",
        f"--model_dir={tmp_path}/int4",
        "--vocab=bytes",
        "--weights=int4",
    )
    taught = f"--init_from={tmp_path}/int4", f"--teacher={tuned}", "--steps=0"
    assert (
        "teacher's weights"
        not in succeed("train", f"--model_dir={tmp_path}/student", *taught, *data).err
    )
