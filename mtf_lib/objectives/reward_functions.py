"""Calling a user's reward functions as TRL does, and checking what they return."""

import asyncio
import copy
import functools
import importlib
import inspect
import math
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from mtf_lib.data.chat.messages import ASSISTANT, Message
from mtf_lib.data.examples.prompts import TaskPrompt
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log

# A function, or its name as 'MODULE.FUNCTION'.
Reward = str | Callable[..., Any]
# Far above any use, and still within float32 when squared.
MAX_REWARD = 1e18


class TrainerState(NamedTuple):
    """How many updates a run has had, and in training how many it is to have."""

    global_step: int
    max_steps: int | None = None


@dataclass(frozen=True)
class Completion:
    """What a model has sampled for a prompt. Its `ids` include any end of sequence."""

    prompt: TaskPrompt
    text: str
    ids: list[int]

    @property
    def value(self) -> str | list[Message]:
        """The completion in its prompt's form: a text, or a list of one message."""
        return [{"role": ASSISTANT, "content": self.text}] if self.prompt.is_chat else self.text

    @property
    def place(self) -> str:
        """Where its prompt stands, and what that says, for an error."""
        value = self.prompt.value
        said = value if isinstance(value, str) else value[-1]["content"]
        return f"the prompt {said[:60]!r} ({self.prompt.where})"


def reward_name(reward: Reward) -> str:
    """What the logs call a reward function."""
    if isinstance(reward, str):
        return reward.rpartition(".")[2]
    function = getattr(reward, "func", reward)  # That of a `functools.partial`.
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def find_function(reward: Reward) -> Callable[..., Any]:
    """The function that a reward stands for. If that is a name, its module is imported."""
    if not isinstance(reward, str):
        return reward
    module, _, name = reward.rpartition(".")
    try:
        function = getattr(importlib.import_module(module), name)
    except Exception as error:  # The module is the user's code, and may raise anything.
        raise UserError(
            f"--reward {reward} is neither a reward model's folder nor a MODULE.FUNCTION that can "
            f"be imported: {type(error).__name__}: {error}."
        ) from error
    # A run's settings may come from a stranger, and must not reach the likes of `os.system`.
    origin = str(getattr(function, "__module__", "")).partition(".")[0]
    if origin in sys.stdlib_module_names and not isinstance(function, functools.partial):
        raise UserError(f"--reward {reward} is of Python's own library, and no reward function.")
    if not callable(function):
        raise UserError(f"--reward {reward} names a {type(function).__name__}, not a function.")
    return function


@functools.cache
def _warn_of_unlogged(name: str) -> None:
    log.warning("A reward function logs '%s', but only rewards are kept.", name)


def _log_nothing(name: str, *_: Any, **__: Any) -> None:
    """Stands in for TRL's `log_metric` and `log_extra`."""
    _warn_of_unlogged(str(name))


def _keywords(completions: Sequence[Completion], state: TrainerState) -> dict[str, Any]:
    """A reward function's arguments. They are copies, which it may change."""
    names = dict.fromkeys(name for x in completions for name in x.prompt.columns)
    keywords = {str(name): [x.prompt.columns.get(name) for x in completions] for name in names}
    keywords["prompts"] = [x.prompt.value for x in completions]
    keywords["completions"] = [x.value for x in completions]
    keywords["completion_ids"] = [x.ids for x in completions]
    loggers = dict.fromkeys(["log_metric", "log_extra"], _log_nothing)
    return copy.deepcopy(keywords) | loggers | {"trainer_state": state}


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a client or a semaphore is bound to its first loop.

    It has a thread of its own, since the caller's may be running a loop already, as in a notebook.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _call(function: Callable[..., Any], keywords: Mapping[str, Any]) -> Any:
    """Calls a function, plain or async, with those of the `keywords` that it takes."""
    parameters = inspect.signature(function).parameters
    takes_any = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
    result = function(**{k: x for k, x in keywords.items() if takes_any or k in parameters})
    if inspect.iscoroutine(result):
        result = asyncio.run_coroutine_threadsafe(result, _event_loop()).result()
    return list(result) if inspect.isgenerator(result) else result


def _culprit(
    function: Callable[..., Any], completions: Sequence[Completion], state: TrainerState
) -> str:
    """In words, the prompt on which a function fails. It is called again for each in turn."""
    by_prompt: dict[int, list[Completion]] = {}
    for completion in completions:
        by_prompt.setdefault(id(completion.prompt), []).append(completion)
    for group in by_prompt.values():
        try:
            _call(function, _keywords(group, state))
        except (Exception, SystemExit):
            return group[0].place
    return f"the batch that begins with {completions[0].place}"


def _checked(value: Any, name: str, completion: Completion) -> float:
    """One reward as a float, or NaN for None."""
    value = value.item() if getattr(value, "shape", None) == () else value
    if value is None:
        return math.nan
    if not (isinstance(value, Real) and abs(value) <= MAX_REWARD):  # type: ignore[operator]
        raise UserError(
            f"The reward {name} gives {repr(value)[:60]} for {completion.place}. It must give a "
            "finite number, or None for no opinion."
        )
    return float(value)


def rewards_by(
    reward: Reward, completions: Sequence[Completion], state: TrainerState
) -> list[float]:
    """A function's reward for each completion. It is NaN where the function gives None."""
    function = find_function(reward)
    name = reward_name(reward)
    try:
        result = _call(function, _keywords(completions, state))
    except (Exception, SystemExit) as error:
        raise UserError(
            f"The reward {name} fails on {_culprit(function, completions, state)}, with "
            f"{type(error).__name__}: {str(error)[:300]}"
        ) from error
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != len(completions):
        given = f"{len(values)} values" if isinstance(values, list | tuple) else repr(values)[:60]
        raise UserError(
            f"The reward {name} must give a list with a number for each of {len(completions)} "
            f"completions, but gives {given} for the batch that begins with {completions[0].place}."
        )
    return [_checked(value, name, x) for value, x in zip(values, completions, strict=True)]


def weighted_sum(rewards: np.ndarray, weights: Sequence[float]) -> np.ndarray:
    """Adds up rewards of [sources, completions], without any NaN. It is NaN where all are."""
    total = np.nansum(rewards * np.array(weights)[:, None], axis=0)
    return np.where(np.isnan(rewards).all(axis=0), math.nan, total)
