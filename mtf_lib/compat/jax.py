"""The private parts of JAX."""

from jax._src.distributed import global_state  # Its key-value store has no public name.

try:
    from jax.extend.mlir import hlo_to_stablehlo
except ImportError:  # JAX 0.6, the last for Python 3.10.
    from jaxlib import _jax

    hlo_to_stablehlo = _jax.mlir.hlo_to_stablehlo

__all__ = ["global_state", "hlo_to_stablehlo"]
