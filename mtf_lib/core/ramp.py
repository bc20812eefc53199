"""Phasing something in as training goes on."""

from mtf_lib.compat.tensorflow import mtf


def ramp(mesh: mtf.Mesh, steps: int) -> mtf.Tensor:
    """A scalar that rises evenly to 1 over the first `steps` of training. Outside that it is 1."""
    step = mesh.graph.inputs.get("step")
    if step is None:
        return mtf.constant(mesh, 1.0)
    return mtf.minimum((mtf.to_float(step) + 1) / (steps + 1), 1.0)
