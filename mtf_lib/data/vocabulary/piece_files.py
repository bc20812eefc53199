"""Tensor2Tensor's vocabulary files, in which a line's number, from 0, is its token's id."""

from mtf_lib.data.vocabulary.kinds import MAX_SIZE
from mtf_lib.system.errors import UserError

RESERVED = ("<pad>", "<EOS>")


def lines_of(content: bytes, name: str) -> list[str]:
    """The lines of a vocabulary, without white space at their ends. Only a line feed ends one."""
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{name}, line {line}: this is not UTF-8.") from None
    lines = [line.rstrip() for line in text.rstrip().split("\n", MAX_SIZE)]
    if len(lines) > MAX_SIZE:
        raise UserError(f"{name} has more than the limit of {MAX_SIZE:,} lines.")
    return lines


def check_reserved(tokens: list[str], name: str) -> None:
    """Refuses a vocabulary whose ids 0 and 1 are not padding and the end of a sequence."""
    first = [token.removesuffix("_").lower() for token in tokens[: len(RESERVED)]]
    if first != [token.lower() for token in RESERVED]:
        shown = [token[:20] for token in tokens[: len(RESERVED)]]
        raise UserError(f"{name} must begin with the lines {list(RESERVED)}, not {shown}.")
