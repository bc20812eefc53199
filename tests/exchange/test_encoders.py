"""BERT and RoBERTa against `transformers`.

These need the extra [peers], and download three models.
"""

import importlib
import json

import numpy as np
import pytest

from mtf_lib.config.configuration import Configuration
from mtf_lib.core.random import RandomStream
from mtf_lib.core.step import building
from mtf_lib.jobs.steps import batch_inputs
from tests.commands import mtf
from tests.exchange.random_models import (
    BERT,
    byte_ids,
    largest_difference,
    load,
    logits_of,
    random_model,
    random_rows,
)
from tests.exchange.runs import decoded, run_logits, succeed
from tests.exchange.test_against_transformers import SENTENCES
from tests.exchange.test_families import SGD_STEP, SPLIT
from tests.meshes import make_runner

pytestmark = pytest.mark.slow

MASKS = "AutoModelForMaskedLM"
SEQUENCES = "AutoModelForSequenceClassification"
WORDS = "AutoModelForTokenClassification"
LABELS = {"id2label": {0: "O", 1: "B-X", 2: "I-X"}}


def our_logits(run, rows, auto, mesh):
    found = run_logits(run, rows, mesh=mesh)
    return [x[-1] for x in found] if auto == SEQUENCES else found


def hidden_batch(run, text_file):
    """The ids and the labels that the run's first step trains on, as PyTorch takes them."""
    config = Configuration(bindings=SGD_STEP, flags={"Data.train": [str(text_file)]}, base=str(run))
    vocabulary = config.vocabulary()
    model = config.model(vocabulary)
    rows, _ = config.data.training_rows(vocabulary, model.example_format)
    batch = next(rows.shuffled(2, [0, 1], seed=0, position=0))
    runner = make_runner()
    with building(runner.placement) as graph:
        random = RandomStream(graph.input("seed"), graph.input("step"))
        tensors = batch_inputs(graph, model.example_format.features(32), 2)
        hidden = model._hide_tokens(tensors, random)
        step = graph.finish("hiding", {name: hidden[name] for name in ("inputs", "targets")})
    found = runner.run(step, batch | {"seed": np.asarray(0), "step": np.asarray(0)})
    return found["inputs"].tolist(), np.where(found["targets"] < 0, -100, found["targets"]).tolist()


def training_batch(tmp_path, auto):
    """A file of data, and the ids and the labels of a first step on it."""
    path = tmp_path / ("data.txt" if auto == MASKS else "data.tsv")
    text = "thirty bytes fill a whole row."
    ids = [0, *byte_ids(text), 1]
    if auto == MASKS:
        path.write_text(text[:-1])
        return path, *hidden_batch(tmp_path / "run", path)
    if auto == SEQUENCES:
        path.write_text(f"{text}\tI-X\n")
        return path, [ids], [2]
    path.write_text(f"{text}\tO B-X I-X O O B-X\n")
    labels = np.full(len(ids), -100)
    # A word's first token is the space before it.
    labels[[1, *(place + 1 for place, x in enumerate(text) if x == " ")]] = 0, 1, 2, 0, 0, 1
    return path, [ids], [labels.tolist()]


@pytest.mark.parametrize("auto", [MASKS, SEQUENCES, WORDS])
@pytest.mark.parametrize("name", ["bert", "roberta"])
def test_a_random_encoder_gives_the_same_logits_export_and_gradient(
    transformers, tmp_path, name, auto
):
    torch = importlib.import_module("torch")
    model = random_model(transformers, name, BERT | LABELS, auto)
    model.save_pretrained(tmp_path / "in")
    run = tmp_path / "run"
    succeed("import", f"--from={tmp_path}/in", f"--model_dir={run}", "--vocab=bytes")
    rows = random_rows(40, 7)
    expected = logits_of(model, rows)
    for mesh in "", SPLIT:
        assert largest_difference(our_logits(run, rows, auto, mesh), expected) < 1e-4
    succeed("export", f"--model_dir={run}", f"--output={tmp_path}/out")
    again = load(transformers, tmp_path / "out", auto)
    assert type(again) is type(model)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    # PyTorch's own products may differ in the last digit between two copies of the same weights.
    assert largest_difference(logits_of(again, rows), expected) < 1e-6

    data, ids, labels = training_batch(tmp_path, auto)
    arguments = (
        f"--data={data}",
        "--steps=1",
        f"--mesh={SPLIT}",
        *(f"--gin_param={x}" for x in SGD_STEP),
    )
    succeed("train", f"--model_dir={tmp_path}/step", f"--init_from={run}", *arguments)
    succeed("export", f"--model_dir={tmp_path}/step", f"--output={tmp_path}/stepped")
    ids = torch.tensor(ids)
    if auto == MASKS:  # Its last place is padding.
        ids, labels = ids[:, :-1], [row[:-1] for row in labels]
    with torch.enable_grad():
        model(ids, labels=torch.tensor(labels)).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    ours = load(transformers, tmp_path / "stepped", auto).state_dict()
    assert max(float((x - ours[key]).abs().max()) for key, x in model.state_dict().items()) < 1e-4


@pytest.mark.parametrize(
    ("name", "auto"),
    [
        ("google-bert/bert-base-uncased", MASKS),
        ("FacebookAI/roberta-base", MASKS),
        ("dslim/bert-base-NER", WORDS),
    ],
)
def test_a_pretrained_encoder_gives_the_same_logits_and_text(transformers, tmp_path, name, auto):
    run = tmp_path / "run"
    imported = succeed("import", f"--from={name}", f"--model_dir={run}")
    assert "not carried over" not in imported.err
    model = getattr(transformers, auto).from_pretrained(name).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows = tokenizer(SENTENCES[:4]).input_ids
    expected = logits_of(model, rows)
    for mesh in "batch:1", SPLIT:
        print(
            name, mesh, difference := largest_difference(run_logits(run, rows, mesh=mesh), expected)
        )
        assert difference < 1e-3

    if auto == MASKS:
        prompt = f"The capital of France is {tokenizer.mask_token}."
        ids = np.array(tokenizer(prompt).input_ids)
        filled = np.where(
            ids == tokenizer.mask_token_id, logits_of(model, [ids.tolist()])[0].argmax(1), ids
        )
        text = tokenizer.decode(filled, skip_special_tokens=True)
        assert decoded(run, [prompt], "--mesh=batch:1") == [text]
        assert "paris" in text.lower()
    else:
        prompt = "Wolfgang Schäuble lives in Berlin"
        encoded = tokenizer(prompt.split(), is_split_into_words=True)
        firsts = [encoded.word_ids().index(number) for number in range(5)]
        logits = logits_of(model, [encoded.input_ids])[0][firsts]
        (record,) = mtf(
            "classify", f"--model_dir={run}", f"--prompt={prompt}", "--logits", "--mesh=batch:1"
        ).records
        assert record["output"] == "B-PER I-PER O O B-LOC"
        assert largest_difference([x["logits"] for x in record["words"]], logits) < 1e-3

    succeed("export", f"--model_dir={run}", f"--output={tmp_path}/out")
    again = load(transformers, tmp_path / "out", auto)
    assert largest_difference(logits_of(again, rows), expected) < 1e-4
    assert (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(SENTENCES[:4]).input_ids
        == rows
    )
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["pad_token_id"] == model.config.pad_token_id
