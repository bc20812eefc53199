"""Engines for tiny models with random weights, and what they should give."""

import numpy as np

from mtf_lib.decoding.rules import TokenRules
from mtf_lib.engine.choice import EngineMaker, EngineSettings, Guessing
from mtf_lib.engine.rows import Row
from mtf_lib.jobs.steps import model_variables
from tests import formulas
from tests.meshes import held_variables, make_runner

IDS = 12
SIZES = {"vocab_size": IDS, "max_length": 96, "tie_output": False}
RULES = TokenRules(IDS, banned=(0,))


def make_engine(model, mesh="", slots=4, guessing=Guessing(), **sizes):
    """And the weights."""
    runner = make_runner(mesh)
    settings = EngineSettings(slots, model.max_length, **{"chunk_size": 24} | sizes)
    engine = EngineMaker(runner, model, RULES, settings, guessing).any()
    variables = dict(model_variables(model, runner.placement))
    if guessing != Guessing():
        for step in engine.all_steps():
            variables |= step.variables
    runner.initialize(list(variables.values()), seed=4)
    return engine, held_variables(runner)


def random_ids(random, count):
    return random.integers(2, IDS, count).tolist()


def row_of(model, prompt, budget, *sampling, **more):
    if model.example_format.prompt_shares_row:
        return Row(prompt, budget, *sampling, **more)
    return Row([0], budget, *sampling, source=[*prompt, 1], **more)


def finished(engine, rows):
    list(engine.finish(rows))
    return rows


def ids_of(row):
    return [token.id for token in row.output]


def expected_log_probs(model, weights, row):
    """[tokens, ids], by whole passes in NumPy: for the scored prompt, and then the output."""
    if row.source:
        logits = formulas.target_logits(model, weights, row.source[:-1], ids_of(row)[:-1])
    else:
        logits = formulas.logits(model, weights, row.ids[:-1] if row.output else row.ids)
        logits = logits[0 if row.scores_prompt else len(row.prompt) - 1 :]
    return np.log(formulas.softmax(logits[:, :IDS]))


def check_scores(model, weights, row):
    """The row's log-probabilities and rivals are the formula's, and a greedy row took the best."""
    tokens = [*row.prompt_scores, *row.output]
    expected = expected_log_probs(model, weights, row)[: len(tokens)]
    assert len(expected) == len(tokens) > 0
    for token, log_probs in zip(tokens, expected, strict=True):
        assert abs(token.log_prob - log_probs[token.id]) < 1e-4
        best = np.sort(log_probs)[::-1][: row.rivals]
        np.testing.assert_allclose([x for _, x in token.rivals], best, atol=1e-4)
        np.testing.assert_allclose([log_probs[x] for x, _ in token.rivals], best, atol=1e-4)
    if not row.sampling.temperature:
        for token, log_probs in zip(row.output, expected[len(row.prompt_scores) :], strict=True):
            assert log_probs[token.id] > log_probs[1:].max() - 1e-4
