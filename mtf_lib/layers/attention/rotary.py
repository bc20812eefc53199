"""Rotary positions (Su et al., 2021), pairing feature i with feature i + d_kv / 2."""

import math
from dataclasses import KW_ONLY, dataclass

import numpy as np

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.system.checks import check_number
from mtf_lib.system.errors import UserError


@dataclass(frozen=True)
class Rotary:
    """The frequencies fall from 1 towards `1 / base`.

    Attributes:
        stretch: Divides them, to reach further than the model was first trained.
        stretch_between: As in Llama 3, stretch only long waves: none of those shorter than the
            first of these two lengths, and all of those longer than the second.
    """

    base: float = 10_000.0
    _: KW_ONLY
    stretch: float = 1.0
    stretch_between: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        check_number("Rotary.base", self.base, positive=True)
        check_number("Rotary.stretch", self.stretch, positive=True)
        lengths = self.stretch_between or (1, 2)
        if not (
            isinstance(lengths, tuple | list) and len(lengths) == 2 and 0 < lengths[0] < lengths[1]
        ):
            raise UserError(f"Rotary.stretch_between takes two rising lengths, not {lengths!r}.")

    def _frequencies(self, size: int) -> np.ndarray:
        plain, kept = self.base ** -(np.arange(0, size, 2) / size), np.zeros(size // 2)
        if self.stretch_between:
            fast, slow = (2 * math.pi / length for length in self.stretch_between)
            kept = np.clip((plain - slow) / (fast - slow), 0, 1)
        return (plain * (kept + (1 - kept) / self.stretch)).astype(np.float32)

    def __call__(self, x: mtf.Tensor, position: mtf.Tensor) -> mtf.Tensor:
        d_kv = x.shape[-1]
        if d_kv.size % 2:
            raise UserError(f"Rotary positions need an even d_kv, not {d_kv.size}.")
        frequencies = self._frequencies(d_kv.size)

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
