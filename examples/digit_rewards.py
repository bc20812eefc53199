"""The reward of `grpo.sh`. Each argument has an entry for each completion."""


def is_right(completions: list[str], answer: list[str], **others: object) -> list[float]:
    """1 for a completion that is its record's `answer`, and 0 for any other."""
    return [float(text == wanted) for text, wanted in zip(completions, answer, strict=True)]
