"""Gating by vector quantization, as in Tensor2Tensor: a token goes to the nearest centroid."""

from dataclasses import dataclass

from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops
from mtf_lib.core.microbatches import divisor
from mtf_lib.core.variables import Constant, Normal, name_of, untrained, weight
from mtf_lib.layers.linear import linear
from mtf_lib.moe import balance, slots
from mtf_lib.moe.routing import MAX_CHOICES, Router, Routing, RoutingInput, choices_dimension
from mtf_lib.system.checks import check_count, check_number, check_switches


@dataclass(frozen=True, kw_only=True)
class VQ(Router):
    """Each squared distance is divided by its expert's learned scale. Every gate is 1.

    Attributes:
        k: Above 1, the token is projected to this many vectors, and each chooses.
        quantization_loss: Weighs codebook error + `commitment` * commitment error + scale loss.
        average_decay: If set, centroids are moving averages, and there is no codebook error.
        add_centroid: Add the chosen centroids to the layer's output.
    """

    k: int = 1
    quantization_loss: float = 0.01
    commitment: float = 0.25
    average_decay: float | None = None
    add_centroid: bool = False

    def __post_init__(self) -> None:
        check_switches(self)
        check_count("VQ.k", self.k, most=MAX_CHOICES)
        check_number("VQ.quantization_loss", self.quantization_loss)
        check_number("VQ.commitment", self.commitment)
        check_number("VQ.average_decay", self.average_decay or 0, below=1)

    def expert_dimensions(self, count: int) -> list[mtf.Dimension]:
        self.check_choices("k", self.k, count)
        return list(super().expert_dimensions(count))

    def __call__(self, x: mtf.Tensor, request: RoutingInput) -> Routing:
        experts, real, d_model = request.experts, request.real, x.shape[-1]
        vectors = self._vectors(x)
        declare = untrained if self.average_decay else weight
        centroids = declare(x.mesh, "centroids", [experts, d_model], Normal(d_model.size**-0.5))
        scales = mtf.softmax(weight(x.mesh, "scales", [experts], Constant(0)), experts)

        distances = mtf.einsum([vectors, centroids], vectors.shape - d_model + experts) * -2
        for side in vectors, centroids:
            distances += mtf.reduce_sum(mtf.square(side), reduced_dim=d_model)
        closeness = mtf.stop_gradient(-distances / scales)
        expert = ops.on_slices(
            lambda part: tf.argmax(part, -1, tf.int32),
            [closeness],
            closeness.shape - experts,
            tf.int32,
            name="nearest",
        )
        nearest = ops.take(centroids, expert)

        def error(moving: mtf.Tensor, fixed: mtf.Tensor) -> mtf.Tensor:
            squares = mtf.square(moving - mtf.stop_gradient(fixed))
            return balance.mean_where(mtf.reduce_mean(squares, output_shape=real.shape), real)

        counts = balance.tally(expert, real, experts)
        groups = mtf.reduce_sum(
            mtf.cast(mtf.reduce_any(real, reduced_dim=request.group), tf.float32)
        )
        terms = {"commitment_loss": error(vectors, nearest) * self.commitment}
        terms["scale_loss"] = mtf.reduce_mean(counts * scales) / divisor(groups)
        updates = {}
        if self.average_decay:
            pull = ops.select(real, vectors - nearest, 0)
            pull = mtf.einsum([slots.indicator(expert, experts), pull], centroids.shape)
            updates = self._averaged(centroids, counts, pull, 1 - self.average_decay)
        else:
            terms["codebook_loss"] = error(nearest, vectors)

        choices = expert.shape[-1]
        addend = ops.select(real, mtf.reduce_sum(nearest, reduced_dim=choices), 0)
        return Routing(
            expert,
            mtf.broadcast(mtf.constant(x.mesh, 1.0), expert.shape),
            slots.rank_by_rank(expert, real, experts.size, request.capacity),
            request.capacity,
            mtf.reduce_mean(mtf.softmax(closeness, experts), reduced_dim=choices),
            {name: term * self.quantization_loss for name, term in terms.items()},
            updates,
            addend if self.add_centroid else None,
            asked=float(self.k),
        )

    def _vectors(self, x: mtf.Tensor) -> mtf.Tensor:
        d_model, choices = x.shape[-1], choices_dimension(self.k)
        shape = x.shape - d_model + choices + d_model
        if self.k == 1:
            return mtf.reshape(x, shape)
        projected = linear(
            x, "projection", [d_model], [choices, mtf.Dimension("_code", d_model.size)]
        )
        return mtf.reshape(projected, shape)

    @staticmethod
    def _averaged(
        centroids: mtf.Tensor, counts: mtf.Tensor, pull: mtf.Tensor, rate: float
    ) -> dict[str, mtf.Tensor]:
        """A centroid is the moving sum of its tokens over their moving count."""
        old = untrained(counts.mesh, "counts", counts.shape.dims, Constant(1))
        new = old + (counts - old) * rate
        moved = centroids + pull * rate / mtf.maximum(new, 1e-12)
        return {name_of(old): new, name_of(centroids): moved}
