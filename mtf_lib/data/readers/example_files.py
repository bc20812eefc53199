"""Reading a TFRecord file's examples in any order, as Tensor2Tensor's files of media need."""

import array
import struct
from collections.abc import Iterator
from typing import Any

from mtf_lib.compat.tensorflow import tf
from mtf_lib.system import files
from mtf_lib.system.errors import UserError

MAX_RECORD_BYTES = 2**30
# A TFRecord is its length and a checksum of that, the content, and another checksum.
_HEADER = struct.Struct("<Q4x")
_FOOTER_BYTES = 4


def record_extents(path: str) -> Iterator[tuple[int, int]]:
    """The offset and the size in bytes of the content of each record of a file."""
    with files.reading_input(path), files.opened(path) as file:
        length = files.stat(path).length
        end = 0
        while end < length:
            file.seek(end)
            (size,) = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
            start = end + _HEADER.size
            end = start + size + _FOOTER_BYTES
            if end > length:
                raise UserError(f"{path} has been cut short, or is no uncompressed TFRecord.")
            if size > MAX_RECORD_BYTES:
                raise UserError(
                    f"{path} has a record over the limit of {MAX_RECORD_BYTES:,} bytes."
                )
            yield start, size


class ExampleFile:
    """The `tf.train.Example`s of one file."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._extents = array.array("q", (x for extent in record_extents(path) for x in extent))

    def __len__(self) -> int:
        return len(self._extents) // 2

    def where(self, number: int) -> str:
        """What messages call an example."""
        return f"{self.path}, record {number + 1}"

    def read(self, number: int, *needed: str) -> dict[str, Any]:
        """An example's lists of bytes, floats or integers. It must have those that are `needed`."""
        offset, size = self._extents[2 * number : 2 * number + 2]
        content = files.retrying(
            f"read {self.path}", lambda: files.read_range(self.path, offset, size)
        )
        try:
            features = tf.train.Example.FromString(content).features.feature
        except Exception:  # Each implementation of protocol buffers has an error of its own.
            raise UserError(f"{self.where(number)}: this is no tf.train.Example.") from None
        kinds = {name: x.WhichOneof("kind") for name, x in features.items()}
        lists = {k: getattr(features[k], kind).value for k, kind in kinds.items() if kind}
        for name in needed:
            if not lists.get(name):
                raise UserError(
                    f"{self.where(number)}: expected '{name}', but it has {sorted(lists)}."
                )
        return lists
