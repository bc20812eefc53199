"""A graph in which upstream's assignments, random numbers and loops follow our rules.

`compat` hands each method that takes `upstream` the calls of upstream's function of the same name.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mtf_lib.compat import mesh_fields
from mtf_lib.compat.tensorflow import mtf, tf
from mtf_lib.core import ops, stacking
from mtf_lib.core.gradient_paths import check_no_while_loop_between
from mtf_lib.core.layout import STORED
from mtf_lib.core.random import RandomStream
from mtf_lib.core.repeat import Iteration
from mtf_lib.core.subgraph import Tensors
from mtf_lib.system.errors import UserError

Upstream = Callable[..., Any]

# For each of upstream's kinds of assignment, the new value from the old one and the given one.
_NEW_VALUE = {
    mtf.assign_slice: lambda _, value: value,
    mtf.assign_add_slice: mtf.add,
    mtf.assign_sub_slice: mtf.sub,
}


def _in_shape_of_variable(x: mtf.Tensor, variable: mtf.Tensor, name: str) -> mtf.Tensor:
    """Transposes and renames `x` to the shape of `variable`, so that it can be assigned to it.

    A variable that is split further in storage has a `stored.` prefix on some dimension names,
    which `x` may lack. `name` is the variable's, for the error if the shapes do not match.
    """
    if set(x.shape) == set(variable.shape):
        return mtf.transpose(x, variable.shape)
    declared = [mtf.Dimension(dim.name.removeprefix(STORED), dim.size) for dim in variable.shape]
    if set(x.shape) != set(declared):
        raise UserError(f"Cannot assign {x.shape} to '{name}', which is {mtf.Shape(declared)}.")
    return mtf.reshape(mtf.transpose(x, declared), variable.shape)


class ReplacingGraph(mtf.Graph):
    """The half of `ExactGraph` that takes the place of upstream's functions."""

    mesh: mtf.Mesh
    random: RandomStream
    layer: Iteration | None
    nested: list[mtf.Operation]

    def gradient_of_extreme(self, x: mtf.Tensor, dy: mtf.Tensor, is_maximum: bool) -> mtf.Tensor:
        """Takes the place of the gradient of `mtf.reduce_max` and `mtf.reduce_min`."""
        return ops.gradient_of_extreme(x, dy, is_maximum)

    def take_assignments(self, first: int = 0) -> dict[str, mtf.Tensor]:
        """Removes the `mtf.assign` operations from index `first` of the graph on.

        Returns each assigned variable's final value, by name, with the assignments applied in
        order. A step has no side effects, so it has to return these values as updates.
        """
        assignments = [op for op in self.operations[first:] if isinstance(op, mtf.Assign)]
        self.operations[first:] = [op for op in self.operations[first:] if op not in assignments]
        new_values: dict[str, mtf.Tensor] = {}
        for op in assignments:
            if op.assign_fn not in _NEW_VALUE:
                raise UserError(f"'{op.name}' has an assign_fn of its own, which cannot be run.")
            for variable, given in zip(op.variables, op.inputs, strict=True):
                old = variable.value
                if self.layer and stacking.is_stack(variable.name):
                    old = self.layer.of(old)
                given = _in_shape_of_variable(mtf.cast(given, old.dtype), old, variable.name)
                latest = new_values.get(variable.name, old)
                new_values[variable.name] = _NEW_VALUE[op.assign_fn](latest, given)
        return new_values

    def random_uniform(
        self,
        _: Upstream,
        mesh: mtf.Mesh,
        shape: Any,
        minval: float = 0,
        maxval: float | None = None,
        dtype: tf.DType = tf.float32,
        **unused: Any,
    ) -> mtf.Tensor:
        """Replaces `mtf.random_uniform`: floats or integers from `minval` up to `maxval`.

        They come from the graph's seeded stream, so they do not depend on how the result is
        split.
        """
        dims = mtf.convert_to_shape(shape).dims
        width = (1 if maxval is None else maxval) - minval
        if dtype.is_integer:
            return ops.elementwise(
                lambda bits: tf.cast(tf.cast(bits, tf.int64) % width + minval, dtype),
                self.random.bits("uniform", dims),
                dtype=dtype,
            )
        values = self.random.uniform("uniform", dims) * width + minval
        if dtype.size < tf.float32.size:  # Rounding must not reach the end of the range.
            as_type = dtype.as_numpy_dtype
            last = np.nextafter(as_type(minval + width), as_type(minval))
            values = mtf.minimum(values, float(last))
        return mtf.cast(values, dtype)

    def random_normal(
        self,
        _: Upstream,
        mesh: mtf.Mesh,
        shape: Any,
        mean: float = 0.0,
        stddev: float = 1.0,
        dtype: tf.DType = tf.float32,
        **unused: Any,
    ) -> mtf.Tensor:
        """Replaces `mtf.random_normal` with seeded values that do not depend on the layout."""
        dims = mtf.convert_to_shape(shape).dims
        return mtf.cast(self.random.normal("normal", dims) * stddev + mean, dtype)

    def while_loop(
        self,
        upstream: Upstream,
        cond_fn: Callable[..., mtf.Tensor],
        body_fn: Callable[..., Tensors],
        inputs: Tensors,
        num_loop_vars: int | None = None,
        **options: Any,
    ) -> list[mtf.Tensor]:
        """Wraps `mtf.while_loop` (`upstream`) so that each iteration draws new random numbers.

        A hidden iteration counter is carried and mixed into the random key. Returns the loop's
        outputs without it: only the first `num_loop_vars`, if that is given.
        """

        def condition(_: mtf.Tensor, *carried: mtf.Tensor) -> mtf.Tensor:
            return cond_fn(*carried)

        def body(index: mtf.Tensor, *carried: mtf.Tensor) -> list[mtf.Tensor]:
            """Runs `body_fn` with a random stream keyed by the iteration's `index`.

            Returns `index + 1`, the new loop variables, and any further results, which the loop
            sums.
            """
            outer_random = self.random
            first_operation = len(self.operations)
            self.random = outer_random.keyed(index)
            results = list(body_fn(*carried))
            self.random = outer_random
            if self.take_assignments(first_operation):
                raise UserError("mtf.assign cannot run inside mtf.while_loop. Carry the value.")
            new_carried = results[: len(carried)]
            accumulated = results[len(carried) :]
            # Without the identity, upstream would carry a pending sum over devices on, untaken.
            return [index + 1, *map(mtf.identity, new_carried), *accumulated]

        zero = mtf.constant(self.mesh, 0, dtype=tf.int32)
        count, *outputs = upstream(condition, body, [zero, *inputs], **options)
        _, _, inner_operations = mesh_fields.loop_parts(count.operation)
        self.nested += inner_operations
        return outputs[:num_loop_vars]

    def gradients(
        self,
        upstream: Upstream,
        ys: Tensors,
        xs: Tensors,
        grad_ys: Tensors | None = None,
        operations: Sequence[mtf.Operation] | None = None,
    ) -> list[mtf.Tensor | None]:
        """Calls `mtf.gradients` (`upstream`), but raises if a path crosses `mtf.while_loop`.

        That loop has no gradient, so the original would silently drop the path.
        """
        check_no_while_loop_between(ys, xs, self.operations if operations is None else operations)
        return upstream(ys, xs, grad_ys, operations)

    def depend(
        self, _: Upstream, x: mtf.Tensor, dependencies: Sequence[Any], name: str | None = None
    ) -> mtf.Tensor:
        """Replaces `mtf.depend` by an identity, since a step has no side effects to wait for.

        Raises if a dependency is not a tensor, as an assignment is not.
        """
        if not all(isinstance(other, mtf.Tensor) for other in dependencies):
            raise UserError(
                "mtf.depend cannot wait for an assignment: variables change only when a step ends."
            )
        return x
