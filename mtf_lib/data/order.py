"""A shuffled order that can be entered at any position, and takes no memory."""

import hashlib

_ROUNDS = 6


def shuffled(position: int, size: int, seed: int) -> int:
    """The item at `position` of an endless stream, in which each epoch is a new permutation.

    A Feistel network permutes the smallest even number of bits that covers `size`, and is applied
    again until it lands inside.
    """
    epoch, item = divmod(position, size)
    bits = ((size - 1).bit_length() + 1) // 2
    while True:
        left, right = divmod(item, 1 << bits)
        for turn in range(_ROUNDS):
            digest = hashlib.blake2b(f"{seed} {epoch} {turn} {right}".encode(), digest_size=8)
            left, right = right, left ^ int.from_bytes(digest.digest(), "little") % (1 << bits)
        item = left << bits | right
        if item < size:
            return item
