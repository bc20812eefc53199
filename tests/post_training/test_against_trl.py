"""One step of plain SGD at a rate of 1, here and in TRL: the change is the gradient."""

import importlib
import itertools
import json

import numpy as np
import pytest
import safetensors.numpy

from mtf_lib.checkpoint.reading import checkpoints
from mtf_lib.compat.datasets import import_datasets
from tests.commands import metrics
from tests.exchange.runs import succeed
from tests.exchange.tokenizer_folders import their_tokenizer
from tests.post_training import rewards
from tests.post_training.inputs import CONVERSATIONS, PREFERENCES, PROMPTS, write_lines
from tests.post_training.templates import SMOL, chat_model

pytestmark = pytest.mark.slow

# All the examples fit in one row, so each of our batches has each of them as often.
SGD = ["--gin_param=Update.optimizer=@SGD()", "--gin_param=Update.clip_norm=None"]
SGD += ["--gin_param=learning_rate=1", "--steps=1", "--mesh=batch:2,model:2"]
ONE_ROW = ["--gin_param=sequence_length=768", "--gin_param=batch_size=2"]
THEIR_SGD = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1}
THEIR_SGD |= {"per_device_train_batch_size": 8, "logging_steps": 1, "save_strategy": "no"}
THEIR_SGD |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
PLAIN = [{"prompt": "It is", "chosen": f" {x}", "rejected": " not so"} for x in "abcdefgh"]


@pytest.fixture(scope="module")
def trl():
    import_datasets()
    return importlib.import_module("trl")


def their_model(folder, auto="AutoModelForCausalLM", **settings):
    return getattr(importlib.import_module("transformers"), auto).from_pretrained(
        folder, **settings
    )


def dataset(records):
    return import_datasets().Dataset.from_list(records)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """The folder and the run of a model with slightly other weights, as a reference."""
    folder = chat_model(tmp_path_factory.mktemp("other") / "model", eos="<|im_end|>")
    path = folder / "model.safetensors"
    draws = np.random.default_rng(1)
    tensors = safetensors.numpy.load_file(path)
    tensors = {k: x + np.float32(draws.normal(0, 0.1, x.shape)) for k, x in tensors.items()}
    safetensors.numpy.save_file(tensors, path, {"format": "pt"})
    succeed("import", f"--from={folder}", f"--model_dir={folder.with_name('run')}")
    return folder, folder.with_name("run")


def assert_same_step(run, trainer, first_folder, figures=None, body=None):
    """Trains theirs. `figures` has TRL's names by ours, and `body` is the run to export."""
    trainer.train()
    (ours,), theirs = metrics(run), trainer.state.log_history[0]
    for name, their_name in {"loss": "loss", **(figures or {})}.items():
        assert ours[name] == pytest.approx(theirs[their_name], rel=1e-5, abs=1e-4), name
    succeed("export", f"--model_dir={body or run}", f"--output={run}/out")
    before = safetensors.numpy.load_file(first_folder / "model.safetensors")
    after = safetensors.numpy.load_file(run / "out/model.safetensors")
    errors = []
    for name, tensor in trainer.model.state_dict().items():
        if name in before:
            gradient = before[name] - tensor.numpy()
            errors.append(
                np.abs(before[name] - after[name] - gradient).max() / np.abs(gradient).max()
            )
    print(f"loss {abs(ours['loss'] - theirs['loss']):.1e}, gradients {max(errors):.1e}")
    assert len(errors) >= 11 and max(errors) < 1e-4


def test_sft(trl, tuning, chat_folder, tmp_path):
    succeed(*tuning("sft", tmp_path, *SGD, *ONE_ROW))
    tokenizer = their_tokenizer(chat_folder)
    # TRL needs the turns marked.
    reply = "{{ message.content }}<|im_end|>"
    marked = "{% generation %}" + reply + "{% endgeneration %}"
    either = (
        "{% if message.role == 'assistant' %}" + marked + "{% else %}" + reply + "{% endif %}\n"
    )
    tokenizer.chat_template = SMOL.replace(reply, either)
    config = trl.SFTConfig(tmp_path / "trl", assistant_only_loss=True, **THEIR_SGD)
    data = dataset(CONVERSATIONS)
    trainer = trl.SFTTrainer(their_model(chat_folder), config, None, data, None, tokenizer)
    assert_same_step(tmp_path, trainer, chat_folder)


@pytest.mark.parametrize(
    ("loss", "records"),
    [("sigmoid", PREFERENCES), ("hinge", PREFERENCES), ("ipo", PREFERENCES), ("sigmoid", PLAIN)],
    ids=["sigmoid", "hinge", "ipo", "plain texts"],
)
def test_dpo(trl, tuning, chat_folder, other, tmp_path, loss, records):
    settings = f"DPO.loss='{loss}'", "DPO.beta=0.5", f"DPO.reference='{other[1]}'"
    more = [f"--data={write_lines(tmp_path / 'a.jsonl', records)}"]
    more += [f"--gin_param={x}" for x in settings]
    succeed(*tuning("dpo", tmp_path / "run", *SGD, *ONE_ROW, *more))
    config = trl.DPOConfig(tmp_path / "trl", loss_type=[loss], beta=0.5, **THEIR_SGD)
    trainer = trl.DPOTrainer(
        their_model(chat_folder),
        their_model(other[0]),
        config,
        train_dataset=dataset(records),
        processing_class=their_tokenizer(chat_folder),
    )
    figures = {"accuracy": "rewards/accuracies", "margin": "rewards/margins"}
    assert_same_step(tmp_path / "run", trainer, chat_folder, figures)


def test_a_reward_model(trl, tuning, chat_folder, tmp_path):
    torch = importlib.import_module("torch")
    centered = *SGD, *ONE_ROW, "--gin_param=RewardModel.centering=0.1"
    run, body = tmp_path / "run", tmp_path / "body"
    succeed(*tuning("reward", run, *centered, "--steps=0"))
    first_head = checkpoints(str(run))[-1].read("reward")
    succeed(*tuning("reward", run, *centered))
    succeed(*tuning("sft", body, f"--init_from={run}", "--steps=0"))

    model = their_model(chat_folder, "AutoModelForSequenceClassification", num_labels=1)
    model.score.weight.data = torch.tensor(first_head.T.copy())
    tokenizer = their_tokenizer(chat_folder)
    config = trl.RewardConfig(tmp_path / "trl", center_rewards_coefficient=0.1, **THEIR_SGD)
    trainer = trl.RewardTrainer(model, config, None, dataset(PREFERENCES), None, tokenizer)
    assert_same_step(run, trainer, chat_folder, {"accuracy": "accuracy", "margin": "margin"}, body)
    head = checkpoints(str(run))[-1].read("reward")
    np.testing.assert_allclose(head.T, model.score.weight.detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("reduction", "scale", "beta"),
    [("dapo", "group", 0), ("grpo", "batch", 0.3), ("dr_grpo", "none", 0.3)],
)
def test_grpo(trl, tuning, chat_folder, other, tmp_path, monkeypatch, reduction, scale, beta):
    sampled = {}

    def recording(prompts, completion_ids):
        for prompt, ids in zip(prompts, completion_ids, strict=True):
            sampled.setdefault(json.dumps(prompt), []).append(ids)
        return [None] * len(prompts)

    monkeypatch.setattr(rewards, "recording", recording, raising=False)
    settings = [f"reduction='{reduction}'", f"scale_rewards='{scale}'", f"beta={beta}"]
    settings += [f"reference='{other[1]}'", "temperature=1.5", "reward_weights=[2, 1]"]
    more = [f"--data={write_lines(tmp_path / 'a.jsonl', PROMPTS[:4])}", "--max_new_tokens=60"]
    more += ["--reward=tests.post_training.rewards.recording", "--gin_param=batch_size=16"]
    more += ["--gin_param=sequence_length=128", *(f"--gin_param=GRPO.{x}" for x in settings)]
    succeed(*tuning("grpo", tmp_path / "run", *SGD, *more))
    assert len({len(ids) for ids in itertools.chain(*sampled.values())}) > 1

    tokenizer = their_tokenizer(chat_folder)

    def our_samples(prompts, trainer):
        ids = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, return_dict=False)
        completions = [sampled[json.dumps(prompt)].pop() for prompt in prompts]
        return {"prompt_ids": ids, "completion_ids": completions, "logprobs": None}

    def reward(completion_ids, wanted, **_):
        return rewards.near_wanted(completion_ids, wanted)

    config = trl.GRPOConfig(
        tmp_path / "trl",
        **THEIR_SGD | {"per_device_train_batch_size": 16, "reward_weights": [2.0]},
        loss_type=reduction,
        scale_rewards=scale,
        beta=beta,
        temperature=1.5,
        num_generations=4,
        max_completion_length=60,
    )
    trainer = trl.GRPOTrainer(
        their_model(chat_folder),
        [reward],
        config,
        dataset(PROMPTS[:4]),
        processing_class=tokenizer,
        rollout_func=our_samples,
    )
    figures = {"reward": "reward", "entropy": "entropy"}
    figures["completion_length"] = "completions/mean_length"
    if beta:
        trainer.ref_model.load_state_dict(their_model(other[0]).state_dict())
        figures["kl"] = "kl"
    assert_same_step(tmp_path / "run", trainer, chat_folder, figures)
