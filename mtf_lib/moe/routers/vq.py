"""Gating by vector quantization, as in Tensor2Tensor: a token goes to the nearest centroid."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops, products
from mtf_lib.core.microbatches import divisor
from mtf_lib.core.variables import Constant, Normal, name_of, untrained, weight
from mtf_lib.layers.linear import linear
from mtf_lib.moe import balance, slots
from mtf_lib.moe.choices import MAX_CHOICES, choices_dimension, one_hot
from mtf_lib.moe.routing import Router, Routing, RoutingInput
from mtf_lib.system.checks import check_number
from mtf_lib.system.settings import NonNegative, Settings, Whole


def _squared_distances(vectors: mtf.Tensor, centroids: mtf.Tensor) -> mtf.Tensor:
    """The squared Euclidean distance from each vector to each expert's centroid.

    Maps [..., d_model] and [experts, d_model] to [..., experts], as `-2 v.c + v.v + c.c`.
    """
    experts, d_model = centroids.shape
    distances = products.product(vectors, centroids, vectors.shape - d_model + experts) * -2
    distances += mtf.reduce_sum(mtf.square(vectors), reduced_dim=d_model)
    return distances + mtf.reduce_sum(mtf.square(centroids), reduced_dim=d_model)


def _closest_expert(closeness: mtf.Tensor) -> mtf.Tensor:
    """The index of the highest along the last dimension, which counts the experts."""
    shape = closeness.shape - closeness.shape[-1]
    return ops.on_slices(
        lambda part: tf.argmax(part, -1, tf.int32), [closeness], shape, tf.int32, name="nearest"
    )


def _squared_error(moving: mtf.Tensor, fixed: mtf.Tensor, is_real: mtf.Tensor) -> mtf.Tensor:
    """The mean squared difference over the real tokens. Only `moving` gets a gradient from it."""
    squares = mtf.square(moving - mtf.stop_gradient(fixed))
    return balance.mean_where(mtf.reduce_mean(squares, output_shape=is_real.shape), is_real)


def _scale_loss(load: mtf.Tensor, scales: mtf.Tensor, request: RoutingInput) -> mtf.Tensor:
    """A load-balancing loss that shrinks the `scales` of busy experts.

    Distances to an expert's centroid are divided by its scale, so it then seems further away.
    `load`, the tokens that chose each expert, and `scales` are [experts].
    """
    has_tokens = mtf.reduce_any(request.is_real, reduced_dim=request.group)
    num_groups = mtf.reduce_sum(mtf.cast(has_tokens, tf.float32))
    return mtf.reduce_mean(load * scales) / divisor(num_groups)


def _moving_average_updates(
    centroids: mtf.Tensor, load: mtf.Tensor, offset_sums: mtf.Tensor, decay: float
) -> dict[str, mtf.Tensor]:
    """The moving-average (EMA) update of the centroids and their counts, by variable name.

    It keeps each centroid equal to the moving sum of its vectors over their moving count.

    Args:
        load: How many vectors chose each centroid in this step.
        offset_sums: For each centroid, the sum of those vectors' differences from it.
    """
    rate = 1 - decay
    counts = untrained(load.mesh, "counts", load.shape.dims, Constant(1))
    new_counts = counts + (load - counts) * rate
    new_centroids = centroids + offset_sums * rate / mtf.maximum(new_counts, 1e-12)
    return {name_of(counts): new_counts, name_of(centroids): new_centroids}


@dataclass(frozen=True, kw_only=True)
class VQ(Router, Settings):
    """Sends each token to the expert whose centroid is nearest, with a gate of 1.

    Each squared distance is divided by its expert's learned scale.

    Attributes:
        k: Above 1, the token is projected to this many vectors, and each chooses.
        quantization_loss: Weighs codebook error + `commitment` * commitment error + scale loss.
        commitment: The weight of the loss that draws tokens towards their centroids.
        average_decay: If set, centroids are moving averages, and there is no codebook error.
        add_centroid: Add the chosen centroids to the layer's output.
    """

    k: Annotated[int, Whole(most=MAX_CHOICES)] = 1
    quantization_loss: NonNegative = 0.01
    commitment: NonNegative = 0.25
    average_decay: float | None = None
    add_centroid: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.average_decay:
            check_number("VQ.average_decay", self.average_decay, below=1)

    def expert_dimensions(self, count: int) -> Sequence[mtf.Dimension]:
        """The one dimension of `count` experts. Refuses fewer than the `k` that a token chooses."""
        self.check_choices("k", self.k, count)
        return super().expert_dimensions(count)

    def __call__(self, x: mtf.Tensor, request: RoutingInput) -> Routing:
        """Sends each of a token's `k` vectors to the expert with the nearest centroid, at gate 1.

        `x` is the tokens' features, [*groups, _group, d_model]. The centroids learn by a codebook
        loss, or with `average_decay` as moving averages of their vectors.
        """
        experts = request.experts
        is_real = request.is_real
        vectors = self._vectors_to_quantize(x)
        *_, choices, d_model = vectors.shape
        declare = untrained if self.average_decay else weight
        centroids = declare(x.mesh, "centroids", [experts, d_model], Normal(d_model.size**-0.5))
        scales = mtf.softmax(weight(x.mesh, "scales", [experts], Constant(0)), experts)

        closeness = mtf.stop_gradient(-_squared_distances(vectors, centroids) / scales)
        expert = _closest_expert(closeness)
        nearest = ops.take(centroids, expert)

        load = balance.expert_load(expert, is_real, experts)
        losses = {
            "commitment_loss": _squared_error(vectors, nearest, is_real) * self.commitment,
            "scale_loss": _scale_loss(load, scales, request),
        }
        updates = {}
        if self.average_decay:
            offsets = ops.select(is_real, vectors - nearest, 0)
            offset_sums = mtf.einsum([one_hot(expert, experts), offsets], centroids.shape)
            updates = _moving_average_updates(centroids, load, offset_sums, self.average_decay)
        else:
            losses["codebook_loss"] = _squared_error(nearest, vectors, is_real)

        addend = None
        if self.add_centroid:
            addend = ops.select(is_real, mtf.reduce_sum(nearest, reduced_dim=choices), 0)
        return Routing(
            expert=expert,
            gate=mtf.broadcast(mtf.constant(x.mesh, 1.0), expert.shape),
            slot=slots.assign_by_rank(expert, is_real, experts.size, request.capacity),
            capacity=request.capacity,
            probabilities=mtf.reduce_mean(mtf.softmax(closeness, experts), reduced_dim=choices),
            losses={name: loss * self.quantization_loss for name, loss in losses.items()},
            updates=updates,
            addend=addend,
            asked=float(self.k),
        )

    def _vectors_to_quantize(self, x: mtf.Tensor) -> mtf.Tensor:
        """A vector for each choice, [..., _choices, d_model]: the token itself, or projections."""
        d_model = x.shape[-1]
        choices = choices_dimension(self.k)
        shape = x.shape - d_model + choices + d_model
        if self.k == 1:
            return mtf.reshape(x, shape)
        code = mtf.Dimension("_code", d_model.size)
        return mtf.reshape(linear(x, "projection", [d_model], [choices, code]), shape)
