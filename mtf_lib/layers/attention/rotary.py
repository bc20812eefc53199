"""Rotary positions (Su et al., 2021), pairing feature i with feature i + d_kv / 2."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

import numpy as np

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Constraint, Positive, Settings


class _RisingLengths(Constraint):
    """Two lengths above 0, the shorter first. Anything empty counts as not set."""

    def check(self, setting: str, value: Any) -> None:
        if not value:
            return
        is_pair = isinstance(value, tuple | list) and len(value) == 2
        if not (is_pair and 0 < value[0] < value[1]):
            raise UserError(f"{setting} takes two rising lengths, not {value!r}.")


@dataclass(frozen=True)
class Rotary(Settings):
    """Turns each pair of features by an angle: the token's position times the pair's frequency.

    Attributes:
        base: The frequencies fall from 1 towards `1 / base`.
        stretch: Divides them, to reach further than the model was first trained.
        stretch_between: As in Llama 3, stretch only long waves: none of those shorter than the
            first of these two lengths, and all of those longer than the second.
    """

    base: Positive = 10_000.0
    _: KW_ONLY
    stretch: Positive = 1.0
    stretch_between: Annotated[tuple[float, float], _RisingLengths()] | None = None

    def _frequencies(self, d_kv: int) -> np.ndarray:
        """The rotary angle per position, in radians, of each of the `d_kv / 2` feature pairs.

        They are divided by `stretch`, for longer contexts. With `stretch_between`, as in Llama 3,
        short wavelengths stay as they are, long ones are stretched, and those between are blended.
        """
        frequencies = self.base ** -(np.arange(0, d_kv, 2) / d_kv)
        unstretched_share = np.zeros(d_kv // 2)
        if self.stretch_between:
            short_wave, long_wave = self.stretch_between
            high = 2 * math.pi / short_wave
            low = 2 * math.pi / long_wave
            unstretched_share = np.clip((frequencies - low) / (high - low), 0, 1)
        factor = unstretched_share + (1 - unstretched_share) / self.stretch
        return (frequencies * factor).astype(np.float32)

    def __call__(self, x: mtf.Tensor, position: mtf.Tensor) -> mtf.Tensor:
        """Applies rotary position embeddings (RoPE) to queries or keys, [..., d_kv].

        Features i and i + d_kv / 2 are rotated as a pair, in float32, by the token's `position`
        times the pair's frequency.
        """
        d_kv = x.shape[-1]
        if d_kv.size % 2:
            raise UserError(f"Rotary positions need an even d_kv, not {d_kv.size}.")
        frequencies = self._frequencies(d_kv.size)

        def rotate(part: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
            positions = ops.align(positions, position.shape, x.shape)
            angle = tf.cast(positions, tf.float32) * frequencies
            cos = tf.cos(angle)
            sin = tf.sin(angle)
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
            # The transpose of a rotation is the rotation back.
            gradient=lambda dy: [self(dy, -position), None],
        )
