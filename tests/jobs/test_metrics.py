import math

import numpy as np
import pytest

from mtf_lib.data.settings import Data
from mtf_lib.data.vocabulary.kinds import ByteVocabulary
from mtf_lib.jobs.evaluation.evaluator import Evaluator
from mtf_lib.jobs.evaluation.text_metrics import compare_texts, compare_transcripts
from mtf_lib.jobs.evaluation.totals import Totals
from tests import formulas
from tests.meshes import Letters, held_variables, make_runner, pair_rows, tiny_t5


def test_accuracies_count_every_target_once():
    draws = np.random.default_rng(0)
    pairs = [
        tuple("".join(draws.choice(list("abcdef"), draws.integers(most))) for most in (6, 2))
        for _ in range(150)
    ]
    model, runner = tiny_t5(vocab_size=8, tie_output=False), make_runner("batch:2,model:2")
    data, rows = Data(batch_size=4, sequence_length=16), pair_rows(pairs, model.example_format, 16)
    evaluator = Evaluator(runner, model, Letters(), data, rows)
    runner.initialize(list(evaluator.step.variables.values()), seed=1)

    weights, ranks, nats = held_variables(runner), [], 0
    for a, b in pairs:
        inputs, targets = Letters().encode(a), Letters().encode(f"{b}.")
        logits = formulas.target_logits(model, weights, inputs, targets[:-1])
        ranks.append([(x > x[target]).sum() for x, target in zip(logits, targets, strict=True)])
        nats -= formulas.log_prob(model, weights, inputs, targets)
    every = np.concatenate(ranks)
    expected = {
        "loss": nats / len(every),
        "tokens": len(every),
        "perplexity": math.exp(nats / len(every)),
        "accuracy": np.mean(every == 0),
        "top_5_accuracy": np.mean(every < 5),
        "sequence_accuracy": np.mean([not any(x) for x in ranks]),
    }
    assert evaluator() == pytest.approx(expected, rel=1e-5)
    assert 0 < expected["sequence_accuracy"] < expected["top_5_accuracy"] < 1


def test_texts_against_figures_worked_out_from_the_definitions():
    found = compare_texts(["a b c d e", " f g"], ["a b c d x y", "f g\n"], ByteVocabulary())
    precisions = [6 / 7, 4 / 5, 2 / 3, 1 / 2]
    assert found == pytest.approx(
        {
            "exact_match": 1 / 2,
            "edit_distance": 3 / 14,
            "word_error_rate": 2 / 8,
            "bleu": 100 * math.exp(1 - 8 / 7) * math.prod(precisions) ** 0.25,
            "rouge1": 50 * (2 * 4 / 11 + 1),
            "rouge2": 50 * (2 * 3 / 9 + 1),
            "rougeL": 50 * (2 * 4 / 11 + 1),
        }
    )


@pytest.mark.parametrize(
    ("output", "reference"), [("Да, нет", "да так"), ("猫犬", "猫鳥"), ("हिन्दी है", "हिन्दी था")]
)
def test_rouge_reads_any_script(output, reference):
    assert compare_texts([output], [reference], ByteVocabulary())["rouge1"] == pytest.approx(50)


@pytest.mark.parametrize(
    ("written", "said", "words", "characters"),
    [
        ("It's a cat.", "its a hat", 1 / 3, 1 / 9),
        ("今天天气很坏", "今天天气很好。", 1 / 6, 1 / 6),
        ("날씨 나빠", "날씨 좋아", 1 / 2, 2 / 5),
    ],
)
def test_error_rates_count_a_scripts_own_words_and_characters(written, said, words, characters):
    rates = compare_transcripts([written], [said])
    assert (rates["word_error_rate"], rates["character_error_rate"]) == (words, characters)


def test_bleu_of_chinese_goes_by_characters():
    found = compare_texts(["今天天气很坏"], ["今天天气很好"], ByteVocabulary())["bleu"]
    assert found == pytest.approx(100 * (5 / 6 * 4 / 5 * 3 / 4 * 2 / 3) ** 0.25)


def test_a_mean_may_be_weighted():
    totals = Totals()
    totals.add({"a/total": np.float32(5), "a/count": np.float32(2.5)})
    assert totals.means(["a"]) == {"a": 2}
