"""LoRA against PEFT. These need the extra [peers]."""

import copy
import importlib
import json

import pytest

from tests.commands import losses, mtf
from tests.exchange.random_models import (
    BERT,
    LANGUAGE_MODELS,
    largest_difference,
    load,
    logits_of,
    random_model,
    random_rows,
    text_loss,
)
from tests.exchange.runs import run_logits, succeed

pytestmark = pytest.mark.slow

TEXT = "Thirty-one bytes, past windows."
ONE_ROW = ["--gin_param=sequence_length=32", "--gin_param=batch_size=2", "--log_every=1"]
ROWS = random_rows(20, 7)


@pytest.fixture(scope="module")
def peft():
    return importlib.import_module("peft")


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return f"--data={tmp_path}/text.txt"


def adapted(peft, base, folder, **settings):
    """PEFT's model with a random adapter, which is saved in `folder`."""
    torch = importlib.import_module("torch")
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**settings)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += torch.randn_like(parameter) * 0.1
    model.save_pretrained(folder)
    return model


def import_both(tmp_path):
    folders = f"--from={tmp_path}/base", f"--adapter={tmp_path}/adapter"
    return mtf("import", *folders, f"--model_dir={tmp_path}/run", "--vocab=bytes")


def exported_adapter(peft, base, run, folder):
    succeed("export", f"--model_dir={run}", f"--output={folder}", "--format=peft")
    return peft.PeftModel.from_pretrained(copy.deepcopy(base), folder).eval()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"target_modules": "all-linear"}),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True, "use_rslora": True}),
        ("phi3", {"target_modules": ["qkv_proj", "gate_up_proj"], "layers_to_transform": [1]}),
        ("gpt_neox", {"modules_to_save": ["final_layer_norm"]}),
        (
            "deepseek_v3",
            {
                "target_modules": ["kv_b_proj", "q_a_proj"],
                "rank_pattern": {"q_a_proj": 2},
                "alpha_pattern": {"q_a_proj": 3},
            },
        ),
    ],
)
def test_an_adapter_comes_in_trains_alike_and_goes_out(
    transformers, peft, tmp_path, text, name, settings
):
    torch = importlib.import_module("torch")
    base = random_model(transformers, name, LANGUAGE_MODELS[name])
    base.save_pretrained(tmp_path / "base")
    model = adapted(peft, base, tmp_path / "adapter", r=4, lora_alpha=6, **settings)
    imported = import_both(tmp_path)
    assert imported.status == 0, imported.err
    assert largest_difference(logits_of(base, ROWS), logits_of(model, ROWS)) > 0.01
    assert largest_difference(run_logits(tmp_path / "run", ROWS), logits_of(model, ROWS)) < 1e-4

    tuned = tmp_path / "tuned"
    start = f"--model_dir={tuned}", f"--init_from={tmp_path}/run", "--mesh=batch:2,model:2"
    succeed("train", *start, text, "--steps=10", "--gin_param=learning_rate=0.01", *ONE_ROW)
    trained = [x for x in model.parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=0.01, weight_decay=0)
    expected = []
    for _ in range(10):
        optimizer.zero_grad()
        with torch.enable_grad():
            loss = text_loss(model, TEXT)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        expected.append(loss.item())
    print(name, max(abs(a - b) for a, b in zip(losses(tuned), expected, strict=True)))
    if "alpha_pattern" not in settings:  # That scale is taken into B, which changes its steps.
        assert losses(tuned) == pytest.approx(expected, abs=1e-4)

    ours = run_logits(tuned, ROWS)
    again = exported_adapter(peft, base, tuned, tmp_path / "out")
    assert largest_difference(logits_of(again, ROWS), ours) < 1e-4
    succeed("export", f"--model_dir={tuned}", f"--output={tmp_path}/merged")
    assert largest_difference(logits_of(load(transformers, tmp_path / "merged"), ROWS), ours) < 1e-4


@pytest.mark.parametrize(
    ("name", "targets"), [("phi3", None), ("gpt_neox", ["*/query", "*/value"]), ("gpt2", None)]
)
def test_separate_adapters_go_out_as_one_on_a_joined_layer(
    transformers, peft, tmp_path, text, name, targets
):
    base = random_model(transformers, name, LANGUAGE_MODELS[name])
    base.save_pretrained(tmp_path / "base")
    succeed("import", f"--from={tmp_path}/base", f"--model_dir={tmp_path}/plain", "--vocab=bytes")
    tuned = tmp_path / "tuned"
    settings = "--lora=2", f"--gin_param=LoRA.targets={targets}", "--gin_param=learning_rate=0.05"
    succeed(
        "train",
        f"--model_dir={tuned}",
        f"--init_from={tmp_path}/plain",
        text,
        "--steps=3",
        "--mesh=batch:1",
        *settings,
        *ONE_ROW,
    )
    ours = run_logits(tuned, ROWS)
    assert largest_difference(ours, logits_of(base, ROWS)) > 0.01
    again = exported_adapter(peft, base, tuned, tmp_path / "adapter")
    assert largest_difference(logits_of(again, ROWS), ours) < 1e-4
    assert import_both(tmp_path).status == 0
    assert largest_difference(run_logits(tmp_path / "run", ROWS), ours) < 1e-4


@pytest.mark.parametrize("name", ["bert", "roberta"])
def test_a_classifiers_adapter_brings_its_head(transformers, peft, tmp_path, name):
    auto = "AutoModelForSequenceClassification"
    masked = random_model(transformers, name, BERT, "AutoModelForPreTraining")
    masked.save_pretrained(tmp_path / "base")
    config = json.loads((tmp_path / "base/config.json").read_text())
    config["architectures"] = [type(masked).__name__.replace("PreTraining", "MaskedLM")]
    (tmp_path / "base/config.json").write_text(json.dumps(config))
    base = getattr(transformers, auto).from_pretrained(tmp_path / "base", num_labels=3)
    model = adapted(peft, base, tmp_path / "adapter", task_type="SEQ_CLS")
    imported = import_both(tmp_path)
    assert imported.status == 0, imported.err
    expected = logits_of(model, ROWS)
    assert largest_difference([x[-1] for x in run_logits(tmp_path / "run", ROWS)], expected) < 1e-4
    again = exported_adapter(peft, base, tmp_path / "run", tmp_path / "out")
    assert largest_difference(logits_of(again, ROWS), expected) < 1e-4
