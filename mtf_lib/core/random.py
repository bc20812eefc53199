"""Random numbers that depend on (seed, step, name, element index), and so not on the layout.

They are a counter hash in plain integer operations, which gives the same bits with and without
XLA and on every device. TensorFlow's stateless generators do not.
"""

import copy
import hashlib
import math
import struct
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from mtf_lib.compat.tensorflow import mtf, tf, tf1
from mtf_lib.core import ops, stacking
from mtf_lib.core.layout import counts_rows

_GOLDEN_RATIO = 0x9E3779B9


def _word(value: int) -> tf.Tensor:
    return tf.constant(value, tf.uint32)


def _mix(x: tf.Tensor) -> tf.Tensor:
    """A bijection on 32 bits with full avalanche. The constants are Chris Wellons' lowbias32."""
    for shift, multiplier in (16, 0x7FEB352D), (15, 0x846CA68B):
        x = (x ^ tf.bitwise.right_shift(x, _word(shift))) * _word(multiplier)
    return x ^ tf.bitwise.right_shift(x, _word(16))


def _absorb(state: mtf.Tensor, value: mtf.Tensor) -> mtf.Tensor:
    return ops.elementwise(
        lambda s, v: _mix(_mix(s + _word(_GOLDEN_RATIO)) ^ tf.bitcast(v, tf.uint32)), state, value
    )


class RandomStream:
    """A source of named draws. Drawing a name twice in one variable scope gives new numbers.

    The key is made of int32 tensors, such as the seed and the step. Where they have dimensions,
    each element gets a stream of its own. A microbatch draws its part of the whole batch's
    numbers, and a layer in a loop those that it would draw outside one.
    """

    def __init__(self, *key: mtf.Tensor) -> None:
        self._mesh = key[0].mesh
        self._uses: Counter[str] = Counter()
        self._key = [mtf.constant(self._mesh, start, dtype=tf.uint32) for start in (0, 1)]
        for part in key:
            self._key = [_absorb(word, part) for word in self._key]

    def keyed(self, key: mtf.Tensor) -> "RandomStream":
        """A stream in which an element's draws depend on its `key`, and not on its place."""
        stream = copy.copy(self)
        stream._key = [_absorb(word, key) for word in self._key]  # noqa: SLF001
        return stream

    def _salts(self, name: str) -> mtf.Tensor:
        path = f"{tf1.get_variable_scope().name}/{name}"
        digests = (
            hashlib.sha256(f"{member}#{self._uses[path]}".encode()).digest()
            for member in stacking.members(path)
        )
        table = np.array([struct.unpack_from("<ii", digest) for digest in digests], np.int32)
        self._uses[path] += 1
        looped = len(table) > 1
        return ops.on_slices(
            lambda at: ops.entry(tf.constant(table), at) if looped else tf.constant(table[0]),
            [self._mesh.graph.layer.index if looped else mtf.constant(self._mesh, 0)],
            mtf.Shape([mtf.Dimension("_salts", 2)]),
            tf.int32,
            name="salts",
        )

    def numbered(self, dim: mtf.Dimension) -> mtf.Tensor:
        """The indices of a dimension that runs through the rows, within the whole batch."""
        numbers, microbatch = ops.indices(self._mesh, dim), self._mesh.graph.microbatch
        return numbers + microbatch.index * dim.size if microbatch else numbers

    def bits(
        self,
        name: str,
        dims: Sequence[mtf.Dimension],
        at: Mapping[mtf.Dimension, mtf.Tensor] | None = None,
    ) -> mtf.Tensor:
        """Uniform uint32 values with the key's dimensions and `dims`.

        `at` gives only those at some indices of a dimension, in the shape of those indices.
        """
        dims, at = [dim for dim in dims if dim not in self._key[0].shape.dims], at or {}
        # With rows outermost, an element's index does not depend on the batch size.
        order = sorted(dims, key=lambda dim: not counts_rows(dim.name))
        sizes = [dim.size for dim in order]
        coordinates = [at.get(dim) or ops.indices(self._mesh, dim) for dim in order]
        microbatch = self._mesh.graph.microbatch
        if microbatch and order and counts_rows(order[0].name):
            sizes, coordinates = [microbatch.count, *sizes], [microbatch.index, *coordinates]
        wide = math.prod(sizes) > 2**32
        index_type = tf.int64 if wide else tf.uint32
        drawn = (x for dim in dims for x in (at[dim].shape if dim in at else [dim]))
        shape = mtf.Shape(list(dict.fromkeys([*self._key[0].shape, *drawn])))
        key = self._key
        for index in self._mesh.graph.scan_indices:
            key = [_absorb(word, index) for word in key]
        inputs = [*key, *coordinates]

        def hashed(salts: tf.Tensor, *parts: tf.Tensor) -> tf.Tensor:
            first, second, *positions = (
                ops.align(part, x.shape, shape) for part, x in zip(parts, inputs, strict=True)
            )
            salts = tf.bitcast(salts, tf.uint32)
            first, second = tf.cast(first ^ salts[0], index_type), second ^ salts[1]
            # Starting from the key keeps a compiler from holding all indices throughout a loop.
            keyed = first
            for place, position in enumerate(positions, 1):
                stride = tf.constant(math.prod(sizes[place:]), index_type)
                keyed += tf.cast(position, index_type) * stride
            if wide:
                second += tf.cast((keyed - first) // 2**32, tf.uint32) * _word(_GOLDEN_RATIO)
                keyed = tf.cast(keyed % 2**32, tf.uint32)
            return _mix(_mix(keyed) ^ second)

        return ops.on_slices(
            hashed, [self._salts(name), *inputs], shape, tf.uint32, name="random_bits"
        )

    def bernoulli(
        self,
        name: str,
        dims: Sequence[mtf.Dimension],
        probability: float,
        at: Mapping[mtf.Dimension, mtf.Tensor] | None = None,
    ) -> mtf.Tensor:
        return ops.elementwise(
            lambda bits: _top_bits(bits) < round(probability * 2**23),
            self.bits(name, dims, at),
            dtype=tf.bool,
        )

    def uniform(self, name: str, dims: Sequence[mtf.Dimension]) -> mtf.Tensor:
        """Float32 values strictly between 0 and 1."""
        return ops.elementwise(
            lambda bits: (tf.cast(_top_bits(bits), tf.float32) + 0.5) * 2.0**-23,
            self.bits(name, dims),
            dtype=tf.float32,
        )

    def normal(self, name: str, dims: Sequence[mtf.Dimension]) -> mtf.Tensor:
        return ops.elementwise(
            lambda u: math.sqrt(2) * tf.math.erfinv(2 * u - 1), self.uniform(name, dims)
        )

    def gumbel(self, name: str, dims: Sequence[mtf.Dimension]) -> mtf.Tensor:
        return -mtf.log(-mtf.log(self.uniform(name, dims)))


def _top_bits(bits: tf.Tensor) -> tf.Tensor:
    """The top 23 bits, which float32 holds exactly even with a half added."""
    return tf.bitcast(tf.bitwise.right_shift(bits, _word(9)), tf.int32)
