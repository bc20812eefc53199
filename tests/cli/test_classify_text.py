"""A classifier of texts gives probabilities and F1."""

import numpy as np
import pytest
from sklearn.metrics import f1_score

import mtf_lib
from mtf_lib.objectives.classification import entity_f1, macro_f1
from tests.commands import mtf, slow, train

TAGS = ["O", "B-N", "I-N"]
WORDS = [(f"{n} {n + 1} is a{'b' * n}", "B-N I-N O O") for n in range(6)] + [("7", "B-N")] * 2
SEQUENCES = [(f"{'a' * n} b", TAGS[n % 3]) for n in range(1, 9)]


def test_macro_f1_is_that_of_scikit_learn():
    true, predicted = np.random.default_rng(0).choice([0, 1, 2, 5], (2, 40))
    predicted[0] = 7
    assert macro_f1(true, predicted) == pytest.approx(f1_score(true, predicted, average="macro"))


@pytest.mark.parametrize(
    ("true", "predicted", "expected"),
    [
        ("B-A I-A O B-B", "B-A I-A O B-B", 1),
        ("B-A I-A O B-B", "B-A O O B-B", 0.5),  # A part of an entity does not count.
        ("B-A I-A O B-B", "I-A I-A O I-B", 1),
        ("B-A I-A B-A I-A", "B-A I-A I-A I-A", 0),
        ("B-A I-B O O", "B-A B-B O B-A", 0.8),
        ("O O O B-A I-A", "O O O B-A B-A", 1),  # The fifth word begins another text.
    ],
)
def test_entity_f1_counts_whole_entities(true, predicted, expected):
    begins_text = np.arange(len(true.split())) % 4 == 0
    assert entity_f1(true.split(), predicted.split(), begins_text) == pytest.approx(expected)


@pytest.mark.parametrize(("label_each", "pairs"), [("word", WORDS), slow("sequence", SEQUENCES)])
def test_probabilities_and_f1_agree_with_the_loss_and_the_labels(tmp_path, label_each, pairs):
    data = tmp_path / "data.tsv"
    data.write_text("".join(f"{text}\t{labels}\n" for text, labels in pairs))
    files = "--gin_file=models/bert.gin", "--gin_file=parts/encoder.gin"
    settings = (
        f"--gin_param=Encoder.classes={TAGS}",
        f"--gin_param=Encoder.label_each='{label_each}'",
    )
    run = train(
        tmp_path / "run",
        data,
        *files,
        *settings,
        "--gin_param=sequence_length=32",
        "--steps=0",
        "--mesh=batch:1",
    )
    (metrics,) = mtf("eval", f"--model_dir={run}", f"--data={data}", "--mesh=batch:2").records
    records = mtf(
        "classify", f"--model_dir={run}", f"--input={data}", "--top_k=3", "--json", "--mesh=batch:1"
    ).records
    assert [record["input"] for record in records] == [text for text, _ in pairs]

    each = [part for record in records for part in record.get("words", [record])]
    true = " ".join(labels for _, labels in pairs).split()
    chances = [{x["label"]: x["probability"] for x in part["classes"]} for part in each]
    nats = [-np.log(of_all[label]) for of_all, label in zip(chances, true, strict=True)]
    assert metrics["loss"] == pytest.approx(np.mean(nats), 1e-5)
    predicted = [part["output"] for part in each]
    assert metrics["f1"] == pytest.approx(f1_score(true, predicted, average="macro"))
    assert ("entity_f1" in metrics) == (label_each == "word")

    with mtf_lib.Predictor(run, mesh="batch:1", input_length=32) as predictor:
        answer = predictor.probabilities(pairs[0][0])
    assert (answer[0][1] if label_each == "word" else answer) == pytest.approx(chances[0], 1e-5)
