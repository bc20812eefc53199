"""Output layers that give a distribution over the 256 levels of each value of an image."""

from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.random import RandomStream
from mtf_lib.core.rows import take_along
from mtf_lib.core.scan import scan
from mtf_lib.layers.embedding import Embedding
from mtf_lib.layers.linear import linear
from mtf_lib.layers.losses import cross_entropy
from mtf_lib.system.settings import Count, CountOrZero, Settings

LEVELS = mtf.Dimension("vocab", 256)
_TOP = LEVELS.size - 1
_LEAST_LOG_SCALE = -7.0


def _logits_of(x: mtf.Tensor, outputs: list[mtf.Dimension]) -> mtf.Tensor:
    return linear(x, "output", [x.shape[-1]], outputs, use_bias=True, gives_logits=True)


@dataclass(frozen=True)
class PixelSoftmax(Settings):
    """A softmax for each colour of each pixel, from [batch, rows, columns, channels].

    Attributes:
        window: If set, a causal convolution also reads this many earlier values. They come row by
            row, and within a pixel colour by colour. Painting then takes a step for each.
    """

    window: CountOrZero = 0

    def _features(self, hidden: mtf.Tensor, colors: mtf.Dimension) -> mtf.Tensor:
        """Without a window, the logits. With one, [batch, _values, _hidden]."""
        hidden = mtf.rename_dimension(hidden, hidden.shape[-1].name, "_features")
        if not self.window:
            return _logits_of(hidden, [colors, LEVELS])
        batch, rows, columns, features = hidden.shape
        units = mtf.Dimension("_hidden", features.size)
        values = mtf.Dimension("_values", rows.size * columns.size * colors.size)
        each = linear(hidden, "colors", [features], [colors, units], use_bias=True)
        return mtf.reshape(each, [batch, values, units])

    def _logits_after(self, recent: mtf.Tensor, features: mtf.Tensor) -> mtf.Tensor:
        """`recent` has the earlier values along `_recent`, the latest first, or -1 for none."""
        units = features.shape[-1]
        embedded = mtf.Dimension("_embedded", units.size)
        x = mtf.cast(Embedding("embedding", LEVELS, embedded).look_up(recent), features.dtype)
        x = linear(x, "window", [recent.shape[-1], embedded], [units])
        return _logits_of(mtf.relu(features + x), [LEVELS])

    def nats(self, hidden: mtf.Tensor, image: mtf.Tensor) -> mtf.Tensor:
        """The negative log-probability of each value of the images, in their shape."""
        features = self._features(hidden, image.shape[-1])
        if not self.window:
            labels = mtf.reshape(image, features.shape - LEVELS)
            return mtf.reshape(cross_entropy(features, labels, LEVELS.size).objective, image.shape)
        batch, places, _ = features.shape
        values = mtf.reshape(image, [batch, places])
        back = ops.indices(image.mesh, mtf.Dimension("_recent", self.window)) + 1
        earlier = mtf.sub(ops.indices(image.mesh, places), back, [places, *back.shape])
        values_before = mtf.rename_dimension(values, places.name, "_earlier") + 1
        logits = self._logits_after(take_along(values_before, "_earlier", earlier) - 1, features)
        return mtf.reshape(cross_entropy(logits, values, LEVELS.size).objective, image.shape)

    def paint(
        self,
        hidden: mtf.Tensor,
        colors: int,
        random: RandomStream | None = None,
        temperature: float = 1.0,
    ) -> mtf.Tensor:
        """Images, in floats from 0 to 255. Each value is its distribution's mean.

        With a window, it is the likeliest, or with `random` a draw at that `temperature`.
        """
        shape = mtf.Shape([*hidden.shape.dims[:-1], mtf.Dimension("_colors", colors)])
        features = self._features(hidden, shape[-1])
        if not self.window:
            levels = mtf.to_float(ops.indices(hidden.mesh, LEVELS))
            return mtf.einsum([mtf.softmax(features, LEVELS), levels], shape)
        window = mtf.Dimension("_recent", self.window)

        def next_value(recent: mtf.Tensor, x: mtf.Tensor) -> tuple[mtf.Tensor, mtf.Tensor]:
            logits = self._logits_after(recent, x)
            if random:
                logits += random.gumbel("value", logits.shape.dims) * temperature
            value = ops.argmax(logits, LEVELS.size)
            is_older = mtf.greater(ops.indices(x.mesh, window), 0)
            return ops.select(is_older, mtf.shift(recent, 1, window, wrap=False), value), value

        nothing = mtf.zeros(hidden.mesh, [shape[0], window], tf.int32) - 1
        _, values = scan(next_value, nothing, features, "_values")
        return mtf.to_float(mtf.reshape(values, shape))


@dataclass(frozen=True)
class LogisticMixture(Settings):
    """A mixture of logistics on -1 to 1, each cut into 256 levels (Salimans et al., 2017).

    The first and the last level take the tails.

    Attributes:
        components: The logistic distributions in each value's mixture.
    """

    components: Count = 10

    def log_probabilities(self, hidden: mtf.Tensor, level: mtf.Tensor) -> mtf.Tensor:
        """For each hidden state, that of its `level`, or of each if that has more dimensions."""
        components = mtf.Dimension("_components", self.components)
        roles = mtf.Dimension("_roles", 3)
        weights, mean, log_scale = mtf.unstack(_logits_of(hidden, [roles, components]), roles)
        sharpness = mtf.exp(-mtf.maximum(log_scale, _LEAST_LOG_SCALE))
        shape = hidden.shape.dims[:-1] + (level.shape - hidden.shape).dims + [components]
        centred = mtf.sub(mtf.to_float(level) * (2 / _TOP) - 1, mean, shape)
        below_top = -mtf.softplus(-(centred + 1 / _TOP) * sharpness)
        above_bottom = -mtf.softplus((centred - 1 / _TOP) * sharpness)
        # sigmoid(b) - sigmoid(a) is sigmoid(b) sigmoid(-a) (1 - exp(a - b)), which cancels nothing.
        between = below_top + above_bottom + _log_one_less_exp(sharpness * (2 / _TOP))
        of_each = ops.select(mtf.equal(level, _TOP), above_bottom, between)
        of_each = ops.select(mtf.equal(level, 0), below_top, of_each)
        return mtf.reduce_logsumexp(of_each + mtf.log_softmax(weights, components), components)


def _log_one_less_exp(x: mtf.Tensor) -> mtf.Tensor:
    """`log(1 - exp(-x))`, precisely even for a small `x`."""

    def gradient(dy: mtf.Tensor) -> list[mtf.Tensor]:
        return [ops.elementwise(lambda z, d: d / tf.math.expm1(z), x, dy)]

    return ops.elementwise(lambda z: tf.math.log(-tf.math.expm1(-z)), x, gradient=gradient)
