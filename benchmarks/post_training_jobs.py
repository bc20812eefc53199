"""The data and the settings of `post_training.py`, which both of its workers use."""

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE = 1e-5
# Every text nearly fills a row of this many tokens, so that neither side gains from packing.
LENGTH = 128
NEW_TOKENS = 32
BATCH_SIZES = {"sft": 4, "dpo": 2, "grpo": 8}
_REPLY_WORDS = 88


def _reply(word: str) -> list[dict]:
    return [{"role": "assistant", "content": "A" + f" {word}" * _REPLY_WORDS}]


def records(objective: str) -> list[dict]:
    """One batch's records. For GRPO that is one prompt, whose group fills the batch."""
    prompt = [{"role": "user", "content": "Tell me a long story."}]
    if objective == "grpo":
        return [{"prompt": prompt}]
    words = ["cat", "dog", "fox", "bee"][: BATCH_SIZES[objective]]
    if objective == "sft":
        return [{"messages": prompt + _reply(word)} for word in words]
    return [{"prompt": prompt, "chosen": _reply(x), "rejected": _reply("cup")} for x in words]


def reward(completions: list[list[dict]], **others: object) -> list[float]:
    """It costs nothing, and differs within a group."""
    return [completion[0]["content"].count("e") / 10 for completion in completions]
