"""Turns a TensorFlow function into HLO, and leaves nothing of it in memory.

`experimental_get_compiler_ir` instantiates the function in TensorFlow's eager context and never
releases it, which costs tens of megabytes a step. So each function gets a context of its own.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from mtf_lib.compat.tensorflow import tf

from tensorflow.python.eager import context  # isort: skip  It must come after our import.

_DEVICE = "/job:localhost/replica:0/task:0/device:CPU:0"


def _called_names(graph: Any) -> set[str]:
    """The functions that a graph calls, such as the bodies of its loops, and those they call."""
    names = set()
    waiting = list(graph._functions.values())
    while waiting:
        function = waiting.pop()
        if function.name not in names:
            names.add(function.name)
            waiting += function.children
    return names


def serialized_hlo(fn: Callable[..., Any], signature: Sequence[tf.TensorSpec]) -> bytes:
    """Traces a function with arguments of these shapes and types, and returns its HLO proto."""
    function = tf.function(fn, jit_compile=True, autograph=False)
    concrete = function.get_concrete_function(*signature)
    if concrete.captured_inputs:  # Eager tensors belong to the shared context.
        return function.experimental_get_compiler_ir(*signature)(stage="hlo_serialized")

    shared_context = context.context()
    private_context = context.Context()
    private_context.set_visible_devices([], "GPU")
    for name in {concrete.name, *_called_names(concrete.graph)}:
        private_context.add_function_def(shared_context.get_function_def(name))
    options: dict[str, Any] = {}
    if "platform_name" in inspect.signature(private_context.get_compiler_ir).parameters:
        options["platform_name"] = None  # Only some versions of TensorFlow have it.
    return private_context.get_compiler_ir(
        device_name=_DEVICE,
        function_name=concrete.name,
        flat_args=list(signature),
        captured_inputs=[],
        stage="hlo_serialized",
        **options,
    )
