"""Reward functions, which the commands under test import by name."""

import math


def _text(completion):
    return completion if isinstance(completion, str) else completion[0]["content"]


def letters(completions, **_):
    return [sum(map(str.isalpha, _text(x))) / 10 for x in completions]


def near_wanted(completion_ids, wanted):
    return [-abs(ids[0] - int(x)) / 100 for ids, x in zip(completion_ids, wanted, strict=True)]


def raises_later(prompts, trainer_state, **_):
    if trainer_state.global_step == 2:
        raise KeyError("no answer")
    return [len(x) for x in prompts]


def not_a_number(prompts, **_):
    return [math.nan] * len(prompts)
