"""Each family of language models against `transformers`. These need the extra [peers]."""

import importlib
import json

import pytest

from mtf_lib.cli.arguments import build_parser
from mtf_lib.cli.common import configure, loaded_run
from tests.exchange.random_models import (
    LANGUAGE_MODELS,
    byte_ids,
    largest_difference,
    load,
    logits_of,
    random_model,
    random_rows,
    text_loss,
)
from tests.exchange.runs import run_logits, succeed

pytestmark = pytest.mark.slow

SPLIT = "batch:2,model:2"
TEXT = "Thirty-one bytes, past windows."
PROMPTS = ["A prompt past the window", "Hi"]
NEW_TOKENS = 12
SGD_STEP = ["Update.optimizer=@SGD()", "SGD.momentum=0.0", "learning_rate=0.5"]
SGD_STEP += ["sequence_length=32", "batch_size=2"]


def their_greedy_ids(model, prompt):
    """As in our decoding of bytes, the start token is never chosen."""
    ids = [0, *byte_ids(prompt)]
    new = []
    while len(new) < NEW_TOKENS and new[-1:] != [1]:
        (logits,) = logits_of(model, [ids + new])
        new.append(int(logits[-1, 1:].argmax()) + 1)
    return new


def our_greedy_ids(run, mesh):
    options = build_parser().parse_args(["sample", f"--model_dir={run}", f"--mesh={mesh}"])
    with loaded_run(options, configure(options, {}, str(run))) as loaded:
        return [x.token_ids for x in loaded.sample(PROMPTS, NEW_TOKENS, temperature=0)]


@pytest.mark.parametrize("name", [x for x in LANGUAGE_MODELS if x not in ("llama", "gpt2")])
def test_a_family_gives_the_same_logits_text_export_and_gradient(transformers, tmp_path, name):
    torch = importlib.import_module("torch")
    model = random_model(transformers, name, LANGUAGE_MODELS[name])
    model.save_pretrained(tmp_path / "in")
    run = tmp_path / "run"
    imported = succeed("import", f"--from={tmp_path}/in", f"--model_dir={run}", "--vocab=bytes")
    assert "not carried over" not in imported.err

    rows = random_rows(40, 7)
    expected = logits_of(model, rows)
    greedy = [their_greedy_ids(model, prompt) for prompt in PROMPTS]
    for mesh in "batch:1", SPLIT:
        difference = largest_difference(run_logits(run, rows, mesh=mesh), expected)
        print(name, mesh, difference)
        assert difference < 1e-4
        assert our_greedy_ids(run, mesh) == greedy

    succeed("export", f"--model_dir={run}", f"--output={tmp_path}/out")
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["model_type"] == model.config.model_type
    assert (
        largest_difference(logits_of(load(transformers, tmp_path / "out"), rows), expected) < 1e-5
    )

    (tmp_path / "text.txt").write_text(TEXT)
    settings = [f"--gin_param={binding}" for binding in SGD_STEP]
    arguments = f"--data={tmp_path}/text.txt", "--steps=1", f"--mesh={SPLIT}", *settings
    succeed("train", f"--model_dir={tmp_path}/step", f"--init_from={run}", *arguments)
    succeed("export", f"--model_dir={tmp_path}/step", f"--output={tmp_path}/stepped")
    with torch.enable_grad():
        text_loss(model, TEXT).backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    ours = load(transformers, tmp_path / "stepped").state_dict()
    difference = max(float((x - ours[key]).abs().max()) for key, x in model.state_dict().items())
    print(name, "after a step", difference)
    assert difference < 1e-4
