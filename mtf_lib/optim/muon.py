"""Muon (Jordan et al., 2024): momentum, made nearly orthogonal for each hidden matrix."""

import math
from dataclasses import KW_ONLY, dataclass

from mtf_lib.compat.tensorflow import mtf
from mtf_lib.core import stacking
from mtf_lib.core.layout import STORED
from mtf_lib.core.repeat import Iteration, LoopValues, repeat
from mtf_lib.core.stages import LayerFunction
from mtf_lib.core.subgraph import Tensors, parameter
from mtf_lib.core.variable import Variable
from mtf_lib.optim.adamw import AdamW
from mtf_lib.optim.base import CheckedOptimizer, Clock, Slots, own_dims
from mtf_lib.system.settings import Count, NonNegative, Rate, Settings

# The odd polynomial of the Newton-Schulz iteration, from its lowest power.
_COEFFICIENTS = 3.4445, -4.7750, 2.0315
_EPSILON = 1e-7
# The root mean square of a usual update of AdamW. Muon's is scaled to it, so they share a rate.
_UPDATE_RMS = 0.2

Side = list[mtf.Dimension]


def _is_hidden(variable: Variable) -> bool:
    """Whether a weight is a matrix between two hidden layers. A first convolution reads colours."""
    reads_colors = "_colors" in variable.inputs
    is_matrix = variable.use == "matrix" and variable.is_matrix
    return is_matrix and not (variable.is_head or variable.gives_logits or reads_colors)


def _sides(weight: mtf.Tensor, variable: Variable) -> tuple[Side, Side]:
    """The dimensions on the shorter and on the longer side of a weight, seen as a matrix.

    Any that come before its inputs, such as `experts`, count separate matrices.
    """
    dims = own_dims(weight)
    places = [n for n, dim in enumerate(dims) if dim.name.removeprefix(STORED) in variable.inputs]
    places = places or list(range(len(dims) - 1))
    inputs = [dims[place] for place in places]
    outputs = [dim for dim in dims[places[0] :] if dim not in inputs]
    shorter, longer = sorted([inputs, outputs], key=lambda side: mtf.Shape(side).size)
    return shorter, longer


def _renamed(x: mtf.Tensor, old: Side, new: Side) -> mtf.Tensor:
    name_of = dict(zip(old, new, strict=True))
    return mtf.reshape(x, [name_of.get(dim, dim) for dim in x.shape])


def _orthogonalized(x: mtf.Tensor, shorter: Side, longer: Side, iterations: int) -> mtf.Tensor:
    """Takes the singular values of each matrix in `x` near 1, by products of the whole matrices.

    Those products stay split. One operand of each has its shorter side gathered, as it gets a
    private name.
    """
    copies = x.shape - shorter - longer
    columns = [mtf.Dimension(f"_second_{dim.name}", dim.size) for dim in shorter]
    between = [mtf.Dimension(f"_third_{dim.name}", dim.size) for dim in shorter]
    a, b, c = _COEFFICIENTS

    def one_iteration(_: Iteration, carried: Tensors) -> LoopValues:
        (y,) = carried
        gathered = _renamed(y, shorter, columns)
        gram = mtf.einsum([y, gathered], copies + shorter + columns)
        operands = [_renamed(gram, columns, between), _renamed(gram, shorter, between)]
        factor = gram * b + mtf.einsum(operands, gram.shape) * c
        return LoopValues([y * a + mtf.einsum([factor, gathered], y.shape)])

    norm = mtf.sqrt(mtf.reduce_sum(mtf.square(x), output_shape=copies))
    dim = mtf.Dimension("_iterations", iterations)
    return repeat(x.mesh, dim, one_iteration, [x / (norm + _EPSILON)]).carried[0]


@dataclass(frozen=True)
class Muon(Settings):
    """Muon for hidden matrices, and AdamW at the same learning rate for all other weights.

    Those are embeddings, output layers, scales, biases and a network's first convolution.

    Attributes:
        momentum: The decay of the average of the gradients.
        weight_decay: Each step takes this share of a weight away, times the learning rate.
        iterations: Of Newton and Schulz's method.
        other: The optimizer of the other weights. None is AdamW with this `weight_decay`.
    """

    momentum: Rate = 0.95
    _: KW_ONLY
    weight_decay: NonNegative = 0.0
    iterations: Count = 5
    other: CheckedOptimizer | None = None

    def change(
        self, weight: mtf.Tensor, gradient: mtf.Tensor, slots: Slots, clock: Clock
    ) -> mtf.Tensor:
        """What to subtract from `weight`: its orthogonalized Nesterov momentum, plus any decay."""
        variable = slots.variable
        if not _is_hidden(variable):
            other = self.other or AdamW(weight_decay=self.weight_decay)
            return other.change(weight, gradient, slots, clock)

        average = slots.average("momentum", gradient, self.momentum)
        direction = gradient * (1 - self.momentum) + average * self.momentum
        shorter, longer = _sides(weight, variable)

        def of_one_layer(x: mtf.Tensor) -> Tensors:
            return [_orthogonalized(x, shorter, longer, self.iterations)]

        if stacking.is_stack(variable.name):
            layers = direction.shape[0]
            like = parameter(direction, direction.shape - layers)
            function = LayerFunction.trace(weight.mesh, layers, of_one_layer, like)
            (update,) = function.for_each_layer(direction)
        else:
            (update,) = of_one_layer(direction)
        update *= _UPDATE_RMS * math.sqrt(mtf.Shape(longer).size / clock.width_ratio)
        if self.weight_decay:
            update += weight * self.weight_decay
        return update * clock.learning_rate
