import asyncio
import math

import numpy as np
import pytest

from mtf_lib.data.examples.prompts import TaskPrompt
from mtf_lib.objectives.reward_functions import Completion, TrainerState, rewards_by, weighted_sum
from mtf_lib.system.errors import UserError

PROMPTS = [TaskPrompt(f"a.jsonl, line {n}", f"{n} + 1", [], {"answer": n + 1}, {}) for n in (1, 2)]
COMPLETIONS = [Completion(prompt, text, [7]) for prompt in PROMPTS for text in ("2", "3")]
STATE = TrainerState(5, 10)


def test_a_function_gets_the_keywords_that_it_takes():
    async def is_right(completions, answer):
        return np.array([x == str(y) for x, y in zip(completions, answer, strict=True)])

    def everything(prompts, completion_ids, trainer_state, **rest):
        assert (prompts[-1], completion_ids[0], trainer_state.global_step) == ("2 + 1", [7], 5)
        assert rest.keys() >= {"completions", "answer", "log_metric"}
        completion_ids[0].clear()
        return [None, 1, 2.5, np.float32(3)]

    assert rewards_by(is_right, COMPLETIONS, STATE) == [1, 0, 0, 1]
    np.testing.assert_equal(rewards_by(everything, COMPLETIONS, STATE), [math.nan, 1, 2.5, 3])
    assert COMPLETIONS[0].ids == [7]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda answer: [1 / (3 - x) for x in answer], r"'2 \+ 1' \(a.jsonl, line 2\), with Zero"),
        (lambda: [0, 0, math.nan, 0], r"gives nan for the prompt '2 \+ 1' \(a.jsonl, line 2\)"),
        (lambda: [0, math.inf, 0, 0], r"gives inf for the prompt '1 \+ 1'"),
        (lambda: ["1"] * 4, "gives '1' for the prompt"),
        (lambda: [1, 2], "each of 4 completions, but gives 2 values"),
        ("subprocess.run", "is of Python's own library"),
        (lambda: 1.0, "but gives 1.0 for the batch that begins with the prompt"),
    ],
)
def test_nonsense_names_its_prompt(function, message):
    with pytest.raises(UserError, match=message):
        rewards_by(function, COMPLETIONS, STATE)


def test_no_opinion_is_left_out_of_the_sum():
    rewards = np.array([[1, math.nan, math.nan], [2, 3, math.nan]])
    np.testing.assert_equal(weighted_sum(rewards, [1, 0.5]), [2, 1.5, math.nan])


def test_an_async_function_keeps_its_loop_also_inside_another():
    turns = asyncio.Semaphore(1)

    async def one(text):
        async with turns:
            await asyncio.sleep(0)
            return len(text)

    async def judge(completions):
        return await asyncio.gather(*map(one, completions))

    async def as_in_a_notebook():
        return rewards_by(judge, COMPLETIONS, STATE)

    assert rewards_by(judge, COMPLETIONS, STATE) == asyncio.run(as_in_a_notebook()) == [1] * 4
