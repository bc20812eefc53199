"""If one of these fails, a library has moved a private part that `mtf_lib/compat/` uses."""

import ast
import importlib.util
import pkgutil

import pytest

from mtf_lib.compat import mesh_fields
from mtf_lib.compat.tensorflow import mtf, tf, under_xla
from tests.commands import ROOT

_TPU = "tensorflow_estimator.python.estimator.tpu.tpu_estimator"
EVERYWHERE = [
    "tensorflow.compiler.tf2xla.python.xla:dynamic_update_slice",
    "tensorflow.python.framework.tensor_conversion_registry:register_tensor_conversion_function",
    "tensorflow_datasets.core.utils.gcs_utils:_is_gcs_disabled",
    "mesh_tensorflow.placement_mesh_impl:PlacementMeshImpl._collective_with_groups",
    "mesh_tensorflow.simd_mesh_impl:SimdMeshImpl._create_group_assignment",
    "mtf_lib.compat.gin:ConfigParser",
]
UNDER_XLA = [
    "mtf_lib.compat.jax:hlo_to_stablehlo",
    *(f"mtf_lib.compat.jax:global_state.{x}" for x in ("client", "process_id", "num_processes")),
]
UNDER_THE_ESTIMATOR = [
    "tensorflow.python.tpu.tpu_system_metadata:_query_tpu_system_metadata",
    "tensorflow.python.tpu.session_support:GracefulShutdownHook",
    "oauth2client.client:NO_GCE_CHECK",
    *(f"{_TPU}:{x}" for x in ("InstallSignalHandlerHook", "TPUEstimator._call_model_fn")),
    f"{_TPU}:_ITERATIONS_PER_LOOP_VAR",
]
HAS_ESTIMATOR = importlib.util.find_spec("tensorflow_estimator")


@pytest.mark.parametrize("name", EVERYWHERE + (UNDER_THE_ESTIMATOR if HAS_ESTIMATOR else UNDER_XLA))
def test_it_is_still_there(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        pytest.fail(f"{name} has moved ({error}). Mend mtf_lib/compat/, or cap the version.")


def test_the_fields_of_upstreams_operations_hold_what_we_expect():
    dim = mtf.Dimension("a", 4)
    x = mtf.import_tf_tensor(mtf.Mesh(mtf.Graph(), "mesh"), tf.range(4.0), [dim])
    assert list(mesh_fields.imported(x.operation)) == [0, 1, 2, 3]
    assert mesh_fields.shift_of(mtf.shift(x, 3, dim, True).operation) == (dim, 3, True)
    assert mesh_fields.function_of(mtf.reduce_max(x).operation) == "MAX"
    assert mesh_fields.function_of(mtf.maximum(x, x).operation) is tf.maximum
    assert not mesh_fields.is_summed(mtf.LazyAllreduceSum(None, None, [0]))


def test_xla_is_noticed():
    def answer():
        return tf.constant(under_xla())

    assert tf.function(answer, jit_compile=True, autograph=False)()
    assert not tf.function(answer, autograph=False)()


def test_tensorflow_still_runs_after_an_older_jax_has_profiled():
    pkgutil.resolve_name("tensorflow.python.profiler.trace").enabled = False  # As JAX 0.6 does.
    assert tf.function(lambda: tf.strings.length("abc"), autograph=False)() == 3


def test_no_other_module_imports_a_private_one():
    """Ruff looks after private attributes."""
    private = (
        "tensorflow.",
        "jax._",
        "jaxlib",
        "gin.config",
        "tensorflow_datasets.",
        "tensorflow_est",
    )
    for path in set(ROOT.glob("mtf_lib/**/*.py")) - set(ROOT.glob("mtf_lib/compat/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                name = getattr(node, "module", None) or node.names[0].name
                assert not name.startswith(private), f"{path} imports {name}"
