"""Rotary positions (Su et al., 2021), pairing feature i with feature i + d_kv / 2."""

from dataclasses import dataclass

import numpy as np

from mtf_lib.core import ops
from mtf_lib.core.compat import mtf, tf
from mtf_lib.core.errors import UserError, check_number


@dataclass(frozen=True)
class Rotary:
    base: float = 10_000.0

    def __post_init__(self) -> None:
        check_number("Rotary.base", self.base)

    def __call__(self, x: mtf.Tensor, position: mtf.Tensor) -> mtf.Tensor:
        d_kv = x.shape[-1]
        if d_kv.size % 2:
            raise UserError(f"Rotary positions need an even d_kv, not {d_kv.size}.")
        frequencies = (self.base ** -(np.arange(0, d_kv.size, 2) / d_kv.size)).astype(np.float32)

        def rotate(part: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
            angle = tf.cast(ops.align(places, position.shape, x.shape), tf.float32) * frequencies
            cos, sin = tf.cos(angle), tf.sin(angle)
            first, second = tf.split(tf.cast(part, tf.float32), 2, axis=-1)
            turned = tf.concat([first * cos - second * sin, second * cos + first * sin], axis=-1)
            return tf.cast(turned, part.dtype)

        return ops.on_slices(
            rotate,
            [x, position],
            x.shape,
            x.dtype,
            name="rotary",
            whole=[d_kv],
            gradient=lambda dy: [self(dy, -position), None],
        )
