"""Random numbers that depend on (seed, step, name, element index), and so not on the layout.

They are a counter hash in plain integer operations, which gives the same bits with and without
XLA and on every device. TensorFlow's stateless generators do not.
"""

import copy
import hashlib
import math
import struct
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from mtf_lib.compat.tensorflow import mtf, tf, tf1
from mtf_lib.core import ops, stacking
from mtf_lib.core.layout import counts_rows

_GOLDEN_RATIO = 0x9E3779B9


def _uint32(value: int) -> tf.Tensor:
    return tf.constant(value, tf.uint32)


def _mix(x: tf.Tensor) -> tf.Tensor:
    """Scrambles 32 bits one to one, so that each bit of `x` affects all of the result's.

    The constants are those of Chris Wellons' lowbias32.
    """
    for shift, multiplier in (16, 0x7FEB352D), (15, 0x846CA68B):
        x = (x ^ tf.bitwise.right_shift(x, _uint32(shift))) * _uint32(multiplier)
    return x ^ tf.bitwise.right_shift(x, _uint32(16))


def _absorb(state: mtf.Tensor, value: mtf.Tensor) -> mtf.Tensor:
    """Mixes an int32 `value` into `state`, a uint32 word of a random key; returns the new word."""

    def hash_pair(word: tf.Tensor, number: tf.Tensor) -> tf.Tensor:
        return _mix(_mix(word + _uint32(_GOLDEN_RATIO)) ^ tf.bitcast(number, tf.uint32))

    return ops.elementwise(hash_pair, state, value)


def _hash_elements(
    key: Sequence[tf.Tensor],
    salts: tf.Tensor,
    coordinates: Sequence[tf.Tensor],
    sizes: Sequence[int],
) -> tf.Tensor:
    """Hashes each element's flat index, with a key and salts of two words each, to 32 bits.

    Args:
        coordinates: The elements' indices along each dimension. They broadcast against each other.
        sizes: The whole size of each of those dimensions.
    """
    needs_64_bits = math.prod(sizes) > 2**32
    index_type = tf.int64 if needs_64_bits else tf.uint32
    first_word, second_word = key
    salts = tf.bitcast(salts, tf.uint32)
    start = tf.cast(first_word ^ salts[0], index_type)
    mask = second_word ^ salts[1]
    # Starting from the key keeps a compiler from holding all indices throughout a loop.
    counter = start
    for axis, coordinate in enumerate(coordinates):
        stride = tf.constant(math.prod(sizes[axis + 1 :]), index_type)
        counter += tf.cast(coordinate, index_type) * stride
    if needs_64_bits:
        mask += tf.cast((counter - start) // 2**32, tf.uint32) * _uint32(_GOLDEN_RATIO)
        counter = tf.cast(counter % 2**32, tf.uint32)
    return _mix(_mix(counter) ^ mask)


class RandomStream:
    """A source of named draws. Drawing a name twice in one variable scope gives new numbers.

    The key is made of int32 tensors, such as the seed and the step. Where they have dimensions,
    each element gets a stream of its own. A microbatch draws its part of the whole batch's
    numbers, and a layer in a loop those that it would draw outside one. Each step of a scan draws
    new ones.
    """

    def __init__(self, *key: mtf.Tensor) -> None:
        """Hashes the int32 tensors of `key` into the two uint32 words that all draws start from."""
        self._mesh = key[0].mesh
        self._draw_counts: Counter[str] = Counter()
        self._key = [mtf.constant(self._mesh, start, dtype=tf.uint32) for start in (0, 1)]
        for part in key:
            self._key = [_absorb(word, part) for word in self._key]

    def keyed(self, key: mtf.Tensor) -> "RandomStream":
        """A copy of this random stream with the int32 tensor `key` folded into its key."""
        stream = copy.copy(self)
        stream._key = [_absorb(word, key) for word in self._key]  # noqa: SLF001
        return stream

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """A context whose draws do not count, so that the same code draws them again after it."""
        counts = self._draw_counts.copy()
        yield
        self._draw_counts.clear()
        self._draw_counts.update(counts)

    def _next_salts(self, name: str) -> mtf.Tensor:
        """Two int32 words that make a random draw unique, from its scope, name and repeat count.

        Each call advances the count. In a loop over layers, each iteration gets the words of its
        own layer's scope, so that it draws what it would without the loop.
        """
        path = f"{tf1.get_variable_scope().name}/{name}"
        earlier_draws = self._draw_counts[path]
        self._draw_counts[path] += 1
        digests = [
            hashlib.sha256(f"{member}#{earlier_draws}".encode()).digest()
            for member in stacking.members(path)
        ]
        by_layer = np.array([struct.unpack_from("<ii", digest) for digest in digests], np.int32)
        is_in_loop = len(by_layer) > 1

        def salts(layer: tf.Tensor) -> tf.Tensor:
            if is_in_loop:
                return ops.entry(tf.constant(by_layer), layer)
            return tf.constant(by_layer[0])

        layer = self._mesh.graph.layer.index if is_in_loop else mtf.constant(self._mesh, 0)
        shape = mtf.Shape([mtf.Dimension("_salts", 2)])
        return ops.on_slices(salts, [layer], shape, tf.int32, name="salts")

    def numbered(self, dim: mtf.Dimension) -> mtf.Tensor:
        """The indices 0, 1, ... along a batch-like `dim`, offset by earlier microbatches' rows."""
        numbers = ops.indices(self._mesh, dim)
        microbatch = self._mesh.graph.microbatch
        return microbatch.in_whole_batch(numbers, dim.size)[0] if microbatch else numbers

    def bits(
        self,
        name: str,
        dims: Sequence[mtf.Dimension],
        at: Mapping[mtf.Dimension, mtf.Tensor] | None = None,
    ) -> mtf.Tensor:
        """Random uint32 values, hashed from the key, `name` and each element's index in the whole.

        So they do not depend on layout or microbatches. The result has the key's dimensions and
        `dims`.

        Args:
            at: For some of `dims`, the only indices that are wanted. The result has the
                dimensions of those indices in the place of that one.
        """
        at = at or {}
        graph = self._mesh.graph
        key_dims = self._key[0].shape.dims
        dims = [dim for dim in dims if dim not in key_dims]
        drawn_dims: list[mtf.Dimension] = []
        for dim in dims:
            drawn_dims += at[dim].shape.dims if dim in at else [dim]
        shape = mtf.Shape(list(dict.fromkeys([*key_dims, *drawn_dims])))

        # With rows outermost, an element's index does not depend on the batch size.
        rows_first = sorted(dims, key=lambda dim: not counts_rows(dim.name))
        sizes = [dim.size for dim in rows_first]
        coordinates = [at.get(dim) or ops.indices(self._mesh, dim) for dim in rows_first]
        row_axes = sum(counts_rows(dim.name) for dim in dims)
        if graph.microbatch and row_axes:
            row = coordinates[0]
            for coordinate, size in zip(coordinates[1:row_axes], sizes[1:], strict=False):
                row = row * size + coordinate
            row, row_count = graph.microbatch.in_whole_batch(row, math.prod(sizes[:row_axes]))
            coordinates[:row_axes] = [row]
            sizes[:row_axes] = [row_count]
        key = self._key
        for index in graph.scan_indices:
            key = [_absorb(word, index) for word in key]
        inputs = [*key, *coordinates]

        def local(salts: tf.Tensor, *parts: tf.Tensor) -> tf.Tensor:
            """Hashes one device's slice. `parts` are the key's words, and then the coordinates."""
            aligned = [ops.align(p, x.shape, shape) for p, x in zip(parts, inputs, strict=True)]
            return _hash_elements(aligned[: len(key)], salts, aligned[len(key) :], sizes)

        salts = self._next_salts(name)
        return ops.on_slices(local, [salts, *inputs], shape, tf.uint32, name="random_bits")

    def bernoulli(
        self,
        name: str,
        dims: Sequence[mtf.Dimension],
        probability: float,
        at: Mapping[mtf.Dimension, mtf.Tensor] | None = None,
    ) -> mtf.Tensor:
        """Random booleans over `dims` that are true with `probability`; `name` identifies the draw.

        `at` maps some of `dims` to the only indices to draw, whose dimensions then replace them.
        """
        return ops.elementwise(
            lambda bits: _top_bits(bits) < round(probability * 2**23),
            self.bits(name, dims, at),
            dtype=tf.bool,
        )

    def uniform(self, name: str, dims: Sequence[mtf.Dimension]) -> mtf.Tensor:
        """Uniform random float32 values over `dims`, in (0, 1). `name` identifies the draw."""
        return ops.elementwise(
            lambda bits: (tf.cast(_top_bits(bits), tf.float32) + 0.5) * 2.0**-23,
            self.bits(name, dims),
            dtype=tf.float32,
        )

    def normal(self, name: str, dims: Sequence[mtf.Dimension]) -> mtf.Tensor:
        """Standard normal float32 values over `dims`. `name` identifies the draw."""
        return ops.elementwise(
            lambda u: math.sqrt(2) * tf.math.erfinv(2 * u - 1), self.uniform(name, dims)
        )

    def gumbel(self, name: str, dims: Sequence[mtf.Dimension]) -> mtf.Tensor:
        """Standard Gumbel noise over `dims`. The argmax of logits plus it samples their softmax."""
        return -mtf.log(-mtf.log(self.uniform(name, dims)))


def _top_bits(bits: tf.Tensor) -> tf.Tensor:
    """The top 23 bits, which float32 holds exactly even with a half added."""
    return tf.bitcast(tf.bitwise.right_shift(bits, _uint32(9)), tf.int32)
