"""Eight CPU devices, the simulator's wiring, and the backends that the conformance suite runs on."""

import zlib

import jax
import pytest
from jax.interpreters import mlir

jax.config.update("jax_num_cpu_devices", 8)
# The suite compiles thousands of tiny programs, and would otherwise spend most of its time optimising them.
jax.config.update("jax_disable_most_optimizations", True)
pytest.register_assert_rewrite("accuracy", "harness")

from harness import BACKENDS, SM80, SM90, Backend  # noqa: E402
from jax_attn import _primitives  # noqa: E402


def lower_as_cuda_if_an_arch_is_named(context, *values, signature):
    """On CPU devices, `use_implementation(..., arch=)` then gives CUDA launches, which `simulated_gpu` runs."""
    platform = "cuda" if signature.config.arch else "cpu"
    return _primitives.lowering_for(platform)(context, *values, signature=signature)


mlir.register_lowering(_primitives.per_device_p, lower_as_cuda_if_an_arch_is_named, platform="cpu")


def pytest_addoption(parser):
    parser.addoption(
        "--schedule", type=int, default=0, help="changes the order in which simulated warps and blocks run"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Three backends are slow to compile for. The quick set has each test on one, and the sweep on the other two."""
    slow = (Backend("xla"), SM80, SM90)
    for item in items:
        backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        if backend in slow and backend != slow[zlib.crc32(item.name.replace(str(backend), "").encode()) % 3]:
            item.add_marker(pytest.mark.sweep)


@pytest.fixture(params=BACKENDS, ids=str)
def backend(request):
    """Each backend in turn, as the default implementation. Each simulated test has a schedule of its own."""
    seed = zlib.crc32(request.node.name.encode()) + request.config.getoption("schedule")
    with request.param.active(seed):
        yield request.param
