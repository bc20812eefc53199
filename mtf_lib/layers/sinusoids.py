"""Positions as fixed sines and cosines (Vaswani et al., 2017)."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.system.settings import OneOf, Positive, Settings


@dataclass(frozen=True, kw_only=True)
class Sinusoids(Settings):
    """Encodes a position as `sin(position / timescale)` and its cosine, for many timescales.

    Attributes:
        max_timescale: The timescales rise geometrically from 1 towards this. The longest
            wavelength is 2 pi times as much.
        arrangement: 'interleaved' is the paper's: features 2i and 2i + 1 are the sine and cosine
            for `max_timescale ** (2i / d_model)`. 'concatenated' is Tensor2Tensor's: all sines and
            then all cosines, and the last timescale is `max_timescale` itself.
    """

    max_timescale: Positive = 10_000.0
    arrangement: Annotated[str, OneOf("interleaved", "concatenated")] = "interleaved"

    def __call__(self, position: mtf.Tensor, d_model: mtf.Dimension) -> mtf.Tensor:
        """The sinusoidal encoding of the integers `position`, as float32 of [..., d_model]."""
        if self.arrangement == "interleaved":
            frequencies, is_sine = self._interleaved(d_model.size)
        else:
            frequencies, is_sine = self._concatenated(d_model.size)

        def encode(positions: tf.Tensor, feature: tf.Tensor) -> tf.Tensor:
            frequency = tf.gather(frequencies.astype(np.float32), feature)
            angle = tf.cast(positions, tf.float32) * frequency
            return tf.where(tf.gather(is_sine, feature), tf.sin(angle), tf.cos(angle))

        # Going by each feature's index lets a device compute just its part of a split `d_model`.
        features = ops.indices(position.mesh, d_model)
        return ops.elementwise(encode, position, features, dtype=tf.float32, name="sinusoids")

    def _interleaved(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """For each of `size` features of a position encoding, its frequency and if it is a sine.

        Sines and cosines alternate, as in Vaswani et al. (2017).
        """
        feature = np.arange(size)
        pair = feature // 2
        return self.max_timescale ** (-2 * pair / size), feature % 2 == 0

    def _concatenated(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """For each of `size` features of a position encoding, its frequency and if it is a sine.

        All the sines come before all the cosines, as in Tensor2Tensor.
        """
        half = size // 2
        frequencies = self.max_timescale ** (-np.arange(half) / max(half - 1, 1))
        # An odd size leaves one feature over, which is always 0: the sine of the frequency 0.
        spare = np.zeros(size % 2)
        feature = np.arange(size)
        is_sine = (feature < half) | (feature >= 2 * half)
        return np.concatenate([frequencies, frequencies, spare]), is_sine
