"""The invertible step of Glow (Kingma and Dhariwal, 2018), for images or for tokens."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.variables import Constant, Normal, scope, untrained, weight
from mtf_lib.system.errors import UserError

_EPSILON = 1e-12
# A coupling whose network gives zeros scales by the sigmoid of this.
_OPEN = 2.0


def _vector(mesh: mtf.Mesh, name: str, features: mtf.Dimension) -> mtf.Tensor:
    return weight(mesh, name, [features], Constant(0))


def _first_statistics(
    x: mtf.Tensor, training: bool, mask: mtf.Tensor | None
) -> tuple[mtf.Tensor, mtf.Tensor]:
    """Each feature's mean, and the logarithm of its deviation, in the first batch of training."""
    features = x.shape[-1]
    kept = [untrained(x.mesh, name, [features], Constant(0)) for name in ("mean", "log_stddev")]
    is_set = untrained(x.mesh, "is_set", [], Constant(0))
    if not training:
        return kept[0], kept[1]
    x = mtf.stop_gradient(x)
    counts = mtf.ones(x.mesh, x.shape - features) if mask is None else mtf.to_float(mask)
    shares = counts / mtf.maximum(mtf.reduce_sum(counts), 1.0)
    mean = mtf.reduce_sum(x * shares, output_shape=[features])
    variance = mtf.reduce_sum(mtf.square(x - mean) * shares, output_shape=[features])
    measured = mean, mtf.log(variance + _EPSILON) / 2
    chosen = [
        ops.select(mtf.greater(is_set, 0), *pair) for pair in zip(kept, measured, strict=True)
    ]
    for variable, value in zip([*kept, is_set], [*chosen, mtf.ones_like(is_set)], strict=True):
        mtf.assign(variable, value)
    return chosen[0], chosen[1]


def _actnorm(
    x: mtf.Tensor, training: bool = False, mask: mtf.Tensor | None = None
) -> tuple[mtf.Tensor, mtf.Tensor]:
    """The b and log s of `(x + b) * s`. They start so that the first batch is standardized."""
    features = x.shape[-1]
    with scope("actnorm"):
        mean, log_stddev = _first_statistics(x, training, mask)
        bias = _vector(x.mesh, "bias", features) * mtf.exp(log_stddev) - mean
        return bias, _vector(x.mesh, "log_scale", features) - log_stddev


class _Mixing:
    """An invertible matrix, `R L (U + diag(s))`, which starts as the fixed rotation R."""

    def __init__(self, mesh: mtf.Mesh, features: mtf.Dimension) -> None:
        self._dims = [features, mtf.Dimension("_mixed", features.size)]
        with scope("mixing"):
            signs = mtf.sign(untrained(mesh, "signs", [features], Normal(1.0)))
            triangles = weight(mesh, "triangles", self._dims, Constant(0), use="vector")
            self.log_scale = _vector(mesh, "log_scale", features)
        row, column = (mtf.to_float(ops.indices(mesh, dim)) for dim in self._dims)
        # A cosine transform is orthogonal, and its random signs make each step's another.
        angles = mtf.multiply(row + 0.5, column + 0.5, self._dims) * (math.pi / features.size)
        self._rotation = mtf.cos(angles) * signs * math.sqrt(2 / features.size)
        offset = mtf.sub(column, row, self._dims)
        identity = mtf.to_float(mtf.equal(offset, 0))
        self._lower = ops.select(mtf.less(offset, 0), triangles, identity)
        diagonal = identity * mtf.exp(self.log_scale)
        self._upper = ops.select(mtf.greater(offset, 0), triangles, diagonal)

    def _times(self, x: mtf.Tensor, matrix: mtf.Tensor) -> mtf.Tensor:
        features, _ = self._dims
        return mtf.reshape(mtf.einsum([x, matrix], reduced_dims=[features]), x.shape)

    def forward(self, x: mtf.Tensor) -> mtf.Tensor:
        matrix = mtf.reshape(
            self._rotation, [mtf.Dimension("_inputs", x.shape[-1].size), x.shape[-1]]
        )
        matrix = self._times(self._times(matrix, self._lower), self._upper)
        return self._times(x, mtf.reshape(matrix, self._dims))

    def inverse(self, y: mtf.Tensor) -> mtf.Tensor:
        def invert(rotation: tf.Tensor, lower: tf.Tensor, upper: tf.Tensor) -> tf.Tensor:
            partly = tf.linalg.triangular_solve(lower, tf.transpose(rotation), lower=True)
            return tf.linalg.triangular_solve(upper, partly, lower=False)

        factors = [mtf.transpose(x, self._dims) for x in (self._rotation, self._lower, self._upper)]
        inverse = ops.on_slices(invert, factors, mtf.Shape(self._dims), tf.float32, name="invert")
        return self._times(y, inverse)


@dataclass(frozen=True)
class FlowStep:
    """Actnorm, an invertible matrix, and an affine coupling, of the last dimension, in float32.

    That dimension has an even size, and a name that no layout splits.

    Attributes:
        name: The scope of its weights.
        network: Is given the first half of the features, and the dimension of them all. Along
            that, it returns the second half's shifts and then its scales, which should start at 0.
    """

    name: str
    network: Callable[[mtf.Tensor, mtf.Dimension], mtf.Tensor]

    def _coupling(self, x: mtf.Tensor) -> tuple[mtf.Tensor, mtf.Tensor, mtf.Tensor, mtf.Tensor]:
        """The two halves of `x`, and the second's shift and the logarithm of its scale."""
        features = x.shape[-1]
        if features.size % 2:
            raise UserError(f"A FlowStep needs an even number of features, not {features.size}.")
        kept, changed = mtf.split(x, features, 2)
        with scope("coupling"):
            shift, gate = mtf.split(mtf.to_float(self.network(kept, features)), features, 2)
        return kept, changed, shift, -mtf.softplus(-(gate + _OPEN))

    def forward(
        self, x: mtf.Tensor, training: bool, mask: mtf.Tensor | None = None
    ) -> tuple[mtf.Tensor, mtf.Tensor]:
        """The result, and each place's part of the Jacobian's log-determinant.

        The first batch of training sets actnorm, from the places where `mask` is true.
        """
        features = x.shape[-1]
        with scope(self.name):
            bias, log_scale = _actnorm(x, training, mask)
            mixing = _Mixing(x.mesh, features)
            mixed = mixing.forward((x + bias) * mtf.exp(log_scale))
            kept, changed, shift, log_gate = self._coupling(mixed)
        y = mtf.concat([kept, (changed + shift) * mtf.exp(log_gate)], features.name)
        of_coupling = mtf.reduce_sum(log_gate, reduced_dim=log_gate.shape[-1])
        return y, of_coupling + mtf.reduce_sum(log_scale + mixing.log_scale)

    def inverse(self, y: mtf.Tensor) -> mtf.Tensor:
        """The input for which `forward` gives `y`. It has no gradient."""
        features = y.shape[-1]
        with scope(self.name):
            kept, changed, shift, log_gate = self._coupling(y)
            mixed = mtf.concat([kept, changed * mtf.exp(-log_gate) - shift], features.name)
            bias, log_scale = _actnorm(y)
            x = _Mixing(y.mesh, features).inverse(mixed) * mtf.exp(-log_scale) - bias
        return mtf.stop_gradient(x)
