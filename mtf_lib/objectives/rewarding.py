"""Sampling completions from a run, and getting their rewards."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core.microbatches import Batch
from mtf_lib.data.chat.encoding import MarkedIds
from mtf_lib.data.chat.messages import ASSISTANT, Conversation
from mtf_lib.data.chat.template import ChatTemplate
from mtf_lib.data.examples.preferences import completed_conversation, completed_text
from mtf_lib.data.examples.prompts import PROMPTS, SIZES
from mtf_lib.data.marked_rows import marked_example
from mtf_lib.data.token_ids import TokenizedText
from mtf_lib.interfaces.objective import Frozen
from mtf_lib.objectives.reward_functions import Completion, Reward, TrainerState, rewards_by
from mtf_lib.objectives.reward_model import HEAD, text_rewards
from mtf_lib.system.errors import SharedError, UserError
from mtf_lib.system.progress import log

if TYPE_CHECKING:
    from mtf_lib.jobs.loaded_run import LoadedRun

REWARD_MODEL = "reward_model"
# A reward model's template and tokenizer may make a text longer.
_SPARE_TOKENS = 32


def sample_completions(
    run: "LoadedRun", batch: Mapping[str, np.ndarray], temperature: float, first_number: int
) -> list[Completion]:
    """A completion for each prompt of a batch. Row i draws as prompt `first_number + i` would."""
    prompts = batch[PROMPTS].tolist()
    longest, new_tokens = batch[SIZES].tolist()
    is_chat = any(prompt.is_chat for prompt in prompts)
    sampler = run.fixed_sampler(longest, new_tokens, temperature, is_chat)
    texts = [TokenizedText(prompt.where, prompt.ids.tolist(), prompt.is_chat) for prompt in prompts]
    requests = sampler.decode(texts, run.seed, first_number=first_number)
    outputs = [request.candidates()[0] for request in requests]
    return [Completion(prompt, x.text, x.ids) for prompt, x in zip(prompts, outputs, strict=True)]


def function_rewards(
    run: "LoadedRun", rewards: Sequence[Reward], completions: Sequence[Completion], step: int
) -> list[list[float]]:
    """Each function's rewards. Only the leading host calls them, so that all hosts agree."""
    hosts = run.runner.hosts
    state = TrainerState(step, run.total_steps)
    answer = None
    failure = None
    if hosts.is_leader:
        try:
            answer = [rewards_by(reward, completions, state) for reward in rewards]
        except UserError as error:
            failure = error
    answer, message = hosts.exchange("rewards", [answer, failure and str(failure)], patient=True)[0]
    if message:
        raise SharedError(message) from failure
    return answer


def check_reward_model(run: "LoadedRun") -> None:
    """Refuses a run's reward model unless it was trained as one."""
    checkpoint = run.frozen_run(REWARD_MODEL).checkpoint
    if HEAD not in checkpoint.shapes:
        raise UserError(
            f"{checkpoint.model_dir} is no reward model. Train one with --objective reward."
        )


def _first_rewards(batch: Batch, frozen: Frozen) -> mtf.Tensor:
    """[batch]: the reward model's reward for the one text in each row."""
    with frozen[REWARD_MODEL] as model:
        rewards = text_rewards(model, batch)
    return mtf.reduce_sum(rewards, reduced_dim=rewards.shape[-1])


def model_rewards(run: "LoadedRun", completions: Sequence[Completion], longest: int) -> list[float]:
    """The reward model's rewards, for texts that were at most `longest` tokens as sampled.

    It reads each with its own tokenizer and chat template.
    """
    frozen = run.frozen_run(REWARD_MODEL)

    def tokenized(completion: Completion) -> MarkedIds:
        """A prompt with its completion, as a reward model is trained on them."""
        prompt = completion.prompt
        if isinstance(prompt.value, str):
            return completed_text(prompt.value, completion.text, frozen.vocabulary)
        template = run.built_once(REWARD_MODEL, functools.partial(ChatTemplate, frozen.vocabulary))
        messages = [*prompt.value, {"role": ASSISTANT, "content": completion.text}]
        whole = Conversation(messages, prompt.where, prompt.variables, len(prompt.value))
        return completed_conversation(whole, template)

    texts = list(map(tokenized, completions))
    length = min(longest + longest // 4 + _SPARE_TOKENS, frozen.model.as_token_model("").max_length)
    cut = sum(len(text.ids) > length for text in texts)
    if cut:
        log.warning("The reward model reads only the last %d tokens of %d text(s).", length, cut)
    examples = [marked_example(MarkedIds(ids[-length:], x[-length:])) for ids, x in texts]
    return run.for_each_text(_first_rewards, examples, length).tolist()
