"""Eight CPU devices, the simulator's wiring, and the backends that the conformance suite runs on."""

import os
import zlib

import jax
import pytest
from jax.interpreters import mlir

jax.config.update("jax_num_cpu_devices", 8)
os.environ["JAX_ATTN_TUNING_FILE"] = os.path.join(os.devnull, "none")  # Whatever this machine has been tuned to.
# The tests judge the kernels themselves, so none may give way to another. Those of verification turn it on.
os.environ["JAX_ATTN_VERIFY"] = "0"
# Some users forbid implicit promotion, so no code may lean on it.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
pytest.register_assert_rewrite("support.accuracy", "support.harness")

from jax_attn._core import choice, primitive  # noqa: E402
from support import ci_cases, cudnn_stand_in  # noqa: E402
from support.harness import BACKENDS, BLOCKWISE, HARDWARE, SM80, SM90, XLA  # noqa: E402
from support.ptx_simulator import build  # noqa: E402

# The suite compiles thousands of tiny programs, and would otherwise spend most of its time optimising them. For a GPU
# it must see the programs that users get.
jax.config.update("jax_disable_most_optimizations", not HARDWARE)
if not HARDWARE:  # Workers and later runs share what is compiled.
    jax.config.update("jax_compilation_cache_dir", str(build.CACHE / "programs"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


# Within a block, `blockwise` is `xla`. So its other conformance tests are left to the sweeps.
ABOUT_BLOCKS = ("test_random_options.py", "test_long_inputs.py")


def lower_as_cuda_if_an_arch_is_named(context, *values, signature):
    """On CPU devices, `use_implementation(..., arch=)` then gives CUDA launches, which `simulated_launches` runs."""
    platform = "cuda" if signature.config.arch else "cpu"
    return primitive.lowering_for(platform)(context, *values, signature=signature)


mlir.register_lowering(primitive.per_device_p, lower_as_cuda_if_an_arch_is_named, platform="cpu")


def pytest_addoption(parser):
    parser.addoption(
        "--schedule", type=int, default=0, help="changes the order in which simulated warps and blocks run"
    )
    parser.addoption("--backend", help="runs only the tests of one backend, such as cpu or cuda_sm90-hardware")


def backend_of(item):
    return item.callspec.params.get("backend") if hasattr(item, "callspec") else None


def is_left_to_the_sweeps(item, backend):
    if backend == BLOCKWISE:
        return item.path.name not in ABOUT_BLOCKS and "blockwise" not in quick_on(item)
    if backend.is_cuda and backend.implementation not in ci_cases.families_of(item.path.name, item.originalname):
        return True
    return ci_cases.is_left_to_the_sweeps(item.originalname, item.callspec.id.removeprefix(f"{backend}-"))


def quick_on(item):
    return [name for marker in item.iter_markers("quick_on") for name in marker.args]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Most backends are slow to compile for, so the quick set has them only where a test says `quick_on` that one."""
    for item in items:
        if (backend := backend_of(item)) in (XLA, BLOCKWISE, SM80, SM90):
            if backend.implementation not in quick_on(item):
                item.add_marker(pytest.mark.slow)
            if is_left_to_the_sweeps(item, backend):
                item.add_marker(pytest.mark.sweep)
    if wanted := config.getoption("backend"):
        items[:] = [item for item in items if str(backend_of(item)) == wanted]


@pytest.hookimpl(trylast=True)
def pytest_runtest_logreport(report):
    """On a GPU, prints a failure at once, since a run that is out of time may never reach its summary.

    A fault there is sticky: all later work in the process would fail too. So its worker ends, and xdist starts another.
    """
    if not (report.failed and HARDWARE):
        return
    if "PYTEST_XDIST_WORKER" not in os.environ:
        print(f"\n{report.longreprtext}", flush=True)
        return
    try:
        jax.device_get([jax.device_put(1, gpu) + 1 for gpu in jax.devices("cuda")])
    except Exception:
        os._exit(1)


@pytest.fixture(params=BACKENDS, ids=str)
def backend(request):
    """Each backend in turn, as the default implementation. Each simulated test has a schedule of its own."""
    seed = zlib.crc32(request.node.name.encode()) + request.config.getoption("schedule")
    with request.param.active(seed):
        yield request.param


@pytest.fixture(autouse=True)
def nothing_is_warned_of_yet():
    choice._warned_of.clear()


@pytest.fixture
def cudnn():
    with cudnn_stand_in.installed() as stand_in:
        yield stand_in


@pytest.fixture
def others_may_promote():
    """For Flax's projections and norms in mixed dtypes, Optax and `jax.nn`, which strict promotion refuses anywhere."""
    jax.config.update("jax_numpy_dtype_promotion", "standard")
    yield
    jax.config.update("jax_numpy_dtype_promotion", "strict")
