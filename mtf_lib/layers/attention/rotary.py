"""Rotary positions (Su et al., 2021)."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

import numpy as np

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.layers.attention.long_context import RotaryScaling
from mtf_lib.system.errors import UserError
from mtf_lib.system.settings import Constraint, InstanceOf, Positive, Settings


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
        scaling: Another way to reach further: `YaRN` or `LongRoPE`.
        fraction: Only this share of each head's features, from its start, is turned.
        pair_neighbours: Features 2i and 2i + 1 are a pair. By default, the first half of the turned
            features is paired with the second.
    """

    base: Positive = 10_000.0
    _: KW_ONLY
    stretch: Positive = 1.0
    stretch_between: Annotated[tuple[float, float], _RisingLengths()] | None = None
    scaling: Annotated[RotaryScaling, InstanceOf(RotaryScaling)] | None = None
    fraction: Positive = 1.0
    pair_neighbours: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fraction > 1:
            raise UserError(f"Rotary.fraction is at most 1, not {self.fraction}.")

    def _frequencies(self, d_kv: int) -> np.ndarray:
        """The rotary angle per position, in radians, of each of the `d_kv / 2` feature pairs.

        They are divided by `stretch`, for longer contexts. With `stretch_between`, as in Llama 3,
        short wavelengths stay as they are, long ones are stretched, and those between are blended.
        """
        frequencies = self.base ** -(np.arange(0, d_kv, 2) / d_kv)
        unstretched_share = np.zeros(len(frequencies))
        if self.stretch_between:
            short_wave, long_wave = self.stretch_between
            high = 2 * math.pi / short_wave
            low = 2 * math.pi / long_wave
            unstretched_share = np.clip((frequencies - low) / (high - low), 0, 1)
        factor = unstretched_share + (1 - unstretched_share) / self.stretch
        if self.scaling:
            factor /= self.scaling.slowdown(len(frequencies), self.base)
        return (frequencies * factor).astype(np.float32)

    def _turn(self, features: tf.Tensor, angle: tf.Tensor) -> tf.Tensor:
        """Turns each pair along the last axis of `features` by its `angle`, in float32."""
        cos = tf.cos(angle)
        sin = tf.sin(angle)
        if self.scaling:
            cos *= self.scaling.amplitude
            sin *= self.scaling.amplitude
        x = tf.cast(features, tf.float32)
        if self.pair_neighbours:
            first, second = tf.unstack(tf.reshape(x, [*x.shape[:-1], -1, 2]), axis=-1)
        else:
            first, second = tf.split(x, 2, axis=-1)
        halves = [first * cos - second * sin, second * cos + first * sin]
        if self.pair_neighbours:
            turned = tf.reshape(tf.stack(halves, axis=-1), x.shape)
        else:
            turned = tf.concat(halves, axis=-1)
        return tf.cast(turned, features.dtype)

    def __call__(self, x: mtf.Tensor, position: mtf.Tensor) -> mtf.Tensor:
        """Applies rotary position embeddings (RoPE) to queries or keys, [..., d_kv].

        Features i and i + d_kv / 2 are rotated as a pair, in float32, by the token's `position`
        times the pair's frequency.
        """
        d_kv = x.shape[-1]
        wanted = max(int(d_kv.size * self.fraction), 1)
        frequencies = self._frequencies(wanted)
        width = 2 * len(frequencies)  # As in transformers, an odd part takes one more feature.
        if width > d_kv.size:
            raise UserError(f"Rotary positions need an even d_kv, not {d_kv.size}.")

        def rotate(part: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
            """Turns the first `width` features of a device's slice, and leaves the rest."""
            positions = ops.align(positions, position.shape, x.shape)
            angle = tf.cast(positions, tf.float32) * frequencies
            if width == d_kv.size:
                return self._turn(part, angle)
            return tf.concat([self._turn(part[..., :width], angle), part[..., width:]], axis=-1)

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
