"""Setting the smallest weights to zero."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from mtf_lib.checkpoint.reading import Checkpoint
from mtf_lib.checkpoint.slices import Index, Slice
from mtf_lib.core.patterns import matching
from mtf_lib.core.variable import Variable
from mtf_lib.jobs.restoring import StoredVariables, only_these, weights_only
from mtf_lib.system.errors import UserError

# Embeddings, tables of positions, and classifiers.
_SPARED_DIMENSIONS = {"vocab", "max_length", "buckets", "labels"}


def chosen_weights(
    variables: Mapping[str, Variable], only: Sequence[str], keep: Sequence[str]
) -> list[Variable]:
    """The weights to prune: those that `only` names, or the layers' matrices, but for `keep`."""
    if only:
        names = matching("--variables", only, list(variables))
    else:
        names = {
            name
            for name, x in variables.items()
            if _SPARED_DIMENSIONS.isdisjoint(x.shape.dimension_names) and x.prunable
        }
    names -= matching("--keep", keep, list(variables))
    chosen = [x for name, x in variables.items() if name in names and x.trainable and x.is_matrix]
    if not chosen:
        raise UserError("--variables and --keep leave no matrix to prune.")
    return chosen


def _as_matrices(variable: Variable, value: np.ndarray) -> np.ndarray:
    """A view of a weight as [matrices, inputs, units]. Each expert has a matrix of its own."""
    names = [name.rpartition(".")[2] for name in variable.shape.dimension_names]
    if "vocab" in names[:1]:  # A table's units are its rows.
        return value.T[None]
    # A matrix that does not name its inputs is taken to have its units last.
    inputs = variable.inputs or names[:-1]
    first = names.index(inputs[0])
    units = names.index(inputs[-1]) + 1
    return value.reshape(math.prod(value.shape[:first]), -1, math.prod(value.shape[units:]))


def _zero_smallest(matrices: np.ndarray, sparsity: float, by: str) -> None:
    """Prunes `matrices`, [matrices, inputs, output units], in place by magnitude.

    If `by` is 'weight', the smallest share `sparsity` of each unit's weights becomes zero. If it is
    'unit', that share of whole units does, by their L2 norms.
    """
    sizes = np.abs(matrices) if by == "weight" else np.linalg.norm(matrices, axis=1, keepdims=True)
    axis = 1 if by == "weight" else 2
    count = math.floor(sparsity * sizes.shape[axis] + 0.5)
    smallest = np.argsort(sizes, axis, kind="stable").take(range(count), axis)
    np.put_along_axis(matrices, smallest, 0, axis)


class Pruned:
    """A checkpoint's weights, pruned as they are read. It holds one variable at a time.

    Args:
        by: 'weight' takes that share of each unit's inputs, and 'unit' that share of the units.
    """

    def __init__(
        self, checkpoint: Checkpoint, weights: Sequence[Variable], sparsity: float, by: str
    ) -> None:
        """Will set the share `sparsity` of each of `weights` to zero, as it is read.

        `by` is 'weight' to take that share of each unit's inputs, or 'unit' to take whole units.
        """
        self._checkpoint = checkpoint
        self._weights = {x.name: x for x in weights}
        self._sparsity = sparsity
        self._by = by
        self._zeros: dict[str, int] = {}
        self._whole = functools.lru_cache(1)(self._pruned)

    def _pruned(self, name: str) -> np.ndarray:
        """Reads a whole weight, prunes it, and counts its zeros."""
        value = np.array(self._checkpoint.read(name))
        _zero_smallest(_as_matrices(self._weights[name], value), self._sparsity, self._by)
        self._zeros[name] = value.size - int(np.count_nonzero(value))
        return value

    def read(self, name: str, index: Index = ()) -> np.ndarray:
        """A part of any variable, pruned if it is one of the chosen weights."""
        if name not in self._weights:
            return self._checkpoint.read(name, index)
        return np.ascontiguousarray(self._whole(name)[index])

    def view(self, checkpoint: Checkpoint, variables: Mapping[str, Variable]) -> StoredVariables:
        """The checkpoint's weight shapes and a reader of pruned values, for the devices."""
        return StoredVariables(only_these(checkpoint, variables).shapes, self.read)

    def slices(self) -> Iterator[Slice]:
        """Each variable whole, to be written to a new checkpoint."""
        for name, shape in weights_only(self._checkpoint, {}).shapes.items():
            yield Slice(name, shape, (0,) * len(shape), self.read(name))

    @property
    def counts(self) -> dict[str, int]:
        """How many values the chosen weights have, and once they are read, how many are zeros."""
        total = sum(x.shape.size for x in self._weights.values())
        return {"weights": total, "zeros": sum(self._zeros.values())}
