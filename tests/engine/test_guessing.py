import numpy as np
import pytest

from mtf_lib.decoding.choice import Sampling
from mtf_lib.engine.choice import Guessing
from mtf_lib.engine.guessers import Guesser
from mtf_lib.engine.rows import Row
from mtf_lib.layers.guess_heads import GuessHeads
from tests.commands import metrics, mtf, slow, train
from tests.engine.engines import SIZES, finished, ids_of, make_engine
from tests.meshes import check_splits, normal, tiny_model
from tests.serving.servers import in_a_thread


class Fallible(Guesser):
    """Knows each row's text, and gets a third of its guesses wrong."""

    def __init__(self, texts):
        super().__init__(count=5, rows=3)
        self._texts = texts
        self._random = np.random.default_rng(0)

    def all_steps(self):
        return iter(())

    def guess(self, lanes):
        for slot, _, count in lanes[0]:
            known = self._texts[slot.row.seed][len(slot.row.output) :] + [2] * count
            slot.guesses = [x if self._random.random() < 2 / 3 else 3 for x in known[:count]]


def test_right_and_wrong_guesses_leave_the_text_and_its_scores_as_they_are():
    engine, _ = make_engine(tiny_model(**SIZES), slots=3, cache_tokens=128)

    def rows():
        budgets = [80, 1, 2, 7, 60, 33]
        samplings = [Sampling(0)] * 5 + [Sampling(1)]
        return [
            Row([2 + n] * (1 + 3 * n), budgets[n], samplings[n], seed=n, rivals=0, end_ids=[n + 3])
            for n in range(6)
        ]

    plain = finished(engine, rows())
    engine._guesser = Fallible(list(map(ids_of, plain)))
    guessed = finished(engine, rows())
    assert list(map(ids_of, guessed)) == list(map(ids_of, plain))
    scores = [[x.log_prob for row in found for x in row.output] for found in (guessed, plain)]
    np.testing.assert_allclose(*scores, atol=1e-4)
    assert 10 < engine.counts.accepted < engine.counts.guessed


@pytest.mark.slow
def test_a_step_has_room_for_the_guesses_and_for_every_row_that_then_arrives():
    model = tiny_model(**SIZES)
    engine, _ = make_engine(model, slots=16, guessing=Guessing(heads=GuessHeads(3, 4)))
    rows = [Row([2 + n % 9], 12) for n in range(16)]
    engine.add(rows[:4])
    engine.step()
    finished(engine, rows[4:])
    assert engine.counts.guessed >= 12 and ids_of(rows[0]) == ids_of(rows[9])


def test_the_heads_follow_their_formula_and_split():
    x = normal(4, 8, 6)

    def fn(x):
        first, second = GuessHeads(2, 4)(x)
        return {"y": first + second, "second": second}

    found = check_splits(fn, {"x": ("batch length d_model", x)})
    scale = np.sqrt((x * x).mean(-1, keepdims=True))
    units = np.maximum(x / scale @ found["training_only/guess_1/input"], 0)
    expected = x + scale * (units @ found["training_only/guess_1/output"])
    np.testing.assert_allclose(found["second"], expected, atol=1e-5)


def greedy(server, prompts):
    found = server.client.completions.create(model="", prompt=prompts, temperature=0, max_tokens=24)
    return [choice.text for choice in found.choices]


def accepted_share(server):
    counts = server.served.worker.engine.counts
    return counts.accepted / counts.guessed


LEARNS = "--mesh=batch:1", "--gin_param=sequence_length=48", "--gin_param=dropout_rate=0"
LEARNS += "--gin_param=d_model=32", "--steps=300", "--log_every=300"


@pytest.mark.parametrize(
    ("kind", "mesh"), [slow("text", "batch:1"), slow("pairs", "batch:2,model:2")]
)
def test_trained_heads_and_a_draft_give_the_greedy_text_in_fewer_steps(tmp_path, kind, mesh):
    sentences = ["the quick brown fox jumps", "pack my box with jugs", "how vexingly daft"]
    prompts = [x[:4] for x in sentences]
    if kind == "text":
        data, model = tmp_path / "data.txt", []
        data.write_text("".join(f"{x}. " for x in sentences) * 40)
    else:
        data, model = tmp_path / "data.tsv", ["--gin_file=models/transformer_block_parallel.gin"]
        data.write_text("".join(f"{x[:4]}\t{x}\n" for x in sentences) * 10)
    run = train(tmp_path / "run", data, *model, *LEARNS, "--objective=block_parallel")
    assert metrics(run)[-1]["guess_3_loss"] < 1
    flags = "--json", "--temperature=0", "--max_new_tokens=24", *(f"--prompt={x}" for x in prompts)
    expected = [x["output"] for x in mtf("sample", f"--model_dir={run}", *flags).records]
    # As its own draft, a model is wrong only past a text's end.
    for draft, least in (None, 0.6), (run, 0.85):
        with in_a_thread(run, f"--mesh={mesh}", draft=draft, slots=2) as server:
            assert greedy(server, prompts) == expected
            assert accepted_share(server) > least


@pytest.mark.slow
def test_a_poor_draft_changes_nothing_and_a_foreign_one_is_refused(
    tmp_path, text_file, trained_run, chat_run, pairs_run
):
    run = train(tmp_path, text_file, *LEARNS)
    prompts = ["1", "12 and one make 13.\n13 a"]
    with in_a_thread(run) as server:
        expected = greedy(server, prompts)
    poor = train(tmp_path / "poor", text_file, *LEARNS, "--steps=20", "--gin_param=d_model=8")
    with in_a_thread(run, draft=poor) as server:
        assert greedy(server, prompts) == expected and accepted_share(server) < 0.6
    refusals = {chat_run: "must be the same", trained_run: "set context_length", pairs_run: "draft"}
    for draft, message in refusals.items():
        result = mtf(
            "serve", f"--model_dir={run}", "--port=0", "--mesh=batch:1", f"--draft={draft}"
        )
        assert result.status == 2 and message in result.err
