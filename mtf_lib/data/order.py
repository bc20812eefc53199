"""A shuffled order that can be entered at any position, and takes no memory."""

import hashlib

_ROUNDS = 6


def shuffled(position: int, size: int, seed: int) -> int:
    """The item at `position` of an endless stream, in which each epoch is a new permutation.

    A Feistel network permutes the smallest even number of bits that covers `size`, and is applied
    again until it lands inside.
    """
    epoch, item = divmod(position, size)
    half_bits = ((size - 1).bit_length() + 1) // 2
    while True:
        left, right = divmod(item, 1 << half_bits)
        for round_number in range(_ROUNDS):
            key = f"{seed} {epoch} {round_number} {right}".encode()
            digest = hashlib.blake2b(key, digest_size=8).digest()
            mask = int.from_bytes(digest, "little") % (1 << half_bits)
            left, right = right, left ^ mask
        item = left << half_bits | right
        if item < size:
            return item
