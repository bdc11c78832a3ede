"""The real launcher, called by XLA with real attributes and buffers, over a driver that records and runs nothing."""

import contextlib
import ctypes
import struct
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_attn import _native
from jax_attn._backends.cuda import nvrtc
from jax_attn._backends.cuda.parameters import NullPointer, Strided, TensorMap
from jax_attn._backends.cuda.plan import Plan, launch_p
from support import ptx_simulator
from support.cuda.toy_kernels import add_scaled, kernel_of, scale
from support.stand_in_driver import simulated_launches, xla_runtime
from support.stand_in_driver.driver import Driver, Error

pytestmark = pytest.mark.interface

X = np.arange(40, dtype=np.float32)
MATRIX = np.ones((8, 64), jnp.bfloat16)


@pytest.fixture(autouse=True)
def driver(monkeypatch):
    """The driver under a new launcher. Its `launches` hold what it was asked to run."""
    simulated_launches.install()
    driver = Driver(lambda kernel, **launch: driver.launches.append(types.SimpleNamespace(kernel=kernel, **launch)))
    driver.launches = []
    monkeypatch.setattr(xla_runtime, "gpu", xla_runtime.Gpu(driver))
    return driver


def run(function, *arguments):
    return jax.block_until_ready(function(*arguments))


@jax.jit
def everything(matrix):
    """A plan that needs each of the driver's functions."""
    plan = Plan()
    source, untouched = plan.input(matrix), plan.output((3,), np.float32)
    zeroed, _ = plan.output((5,), np.float32, zeroed=True), plan.output((0,), np.float32, zeroed=True)
    parameters = {
        "count": np.int32(7),
        "source": Strided(source, row=64),
        "absent": NullPointer(np.float32),
        "zeroed": zeroed,
        "tile": TensorMap(source, dims=(32, 2, 8), strides=(64, 128), box=(32, 1, 4), swizzle=64),
    }
    kernel = kernel_of("everything", parameters, arch="sm_90a")
    plan.launch(kernel, blocks=70_000, threads=96, shared_bytes=200_000, parameters=parameters)
    results = plan.run()
    return results[untouched], results[zeroed]


LOADING = ["cuModuleLoadData", "cuModuleGetFunction", "cuFuncSetAttribute"]
ENQUEUING = ["cuMemsetD8Async", "cuTensorMapEncodeTiled", "cuLaunchKernel"]


def test_the_driver_gets_what_the_plan_says(driver, monkeypatch):
    encodings = []
    monkeypatch.setattr(ptx_simulator, "encode_tensor_map", lambda *given: encodings.append(given) or bytes(range(128)))
    untouched, zeroed = run(everything, MATRIX)

    assert np.isnan(untouched).all() and np.array_equal(zeroed, np.zeros(5))
    (launch,) = driver.launches
    source, _, output = (array.ctypes.data for array in launch.memory)
    assert (launch.grid, launch.block, launch.shared_bytes) == ((70_000, 1, 1), (96, 1, 1), 200_000)
    assert launch.parameters == struct.pack("@iPqPP", 7, source, 64, 0, output).ljust(64, b"\0") + bytes(range(128))
    assert encodings == [(9, source, (32, 2, 8), (64, 128), (32, 1, 4), (1, 1, 1), 0, 2, 2, 0)]


def test_kernels_are_loaded_once_and_execute_only_enqueues(driver):
    run(everything, MATRIX)
    run(everything, MATRIX)
    context = "cuCtxGetCurrent"
    execute = [("execute", function) for function in (context, *ENQUEUING)]
    first_prepare = [("prepare", function) for function in ("cuDriverGetVersion", context, *LOADING)]
    assert driver.calls == [*first_prepare, *execute, ("prepare", context), *execute]


def test_execute_loads_if_prepare_had_no_context(driver, monkeypatch):
    monkeypatch.setattr(xla_runtime.gpu, "context", lambda device: 1 if driver.calls else None)
    run(everything, MATRIX)
    assert [stage for stage, function in driver.calls if function in LOADING] == ["execute"] * 3
    assert len(driver.launches) == 1


def test_execute_needs_a_context(monkeypatch):
    monkeypatch.setattr(xla_runtime.gpu, "context", lambda device: None)
    with fails("no CUDA context"):
        run(everything, MATRIX)


def test_launches_keep_their_order_and_the_shared_memory_limit_only_rises(driver):
    sizes = [60_000, 100_000, *range(10)]  # More than ten, for XLA sorts the attributes' names as text.
    plan = Plan()
    source, output = plan.input(X), plan.output(X.shape, X.dtype)
    for size in sizes:
        add_scaled(plan, source, output, 2, shared_bytes=size)
    run(plan.run)
    assert [launch.shared_bytes for launch in driver.launches] == sizes
    assert [function.opted_in_bytes for function in driver.functions.values()] == [100_000]


def test_the_handler_tells_xla_that_it_can_be_captured():
    command_buffer_compatible = 1
    assert xla_runtime.library().traits_of_real_handler() == command_buffer_compatible


def test_many_threads_on_many_devices_load_once_a_context(driver):
    jitted, devices = jax.jit(scale), jax.devices("cpu")[:2]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda i: run(jitted, jax.device_put(X, devices[i % len(devices)])), range(64)))
    assert len(driver.launches) == 64
    assert len({function.context for function in driver.functions.values()}) == len(driver.functions) == len(devices)


def test_loading_on_one_device_does_not_hold_up_another(driver, monkeypatch):
    both_loading, load = threading.Barrier(2, timeout=30), driver.cuModuleLoadData
    monkeypatch.setattr(driver, "cuModuleLoadData", lambda module, image: (both_loading.wait(), load(module, image)))
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "x")
    run(jax.jit(jax.shard_map(scale, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))), X)
    assert len(driver.launches) == 2


def fails(message):
    # JAX raises the second type of error if the program has run before.
    return pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message)


@pytest.mark.parametrize("function", ["cuDriverGetVersion", "cuCtxGetCurrent", *LOADING, *ENQUEUING])
def test_a_failed_call_is_named_and_leaves_the_launcher_usable(driver, function):
    driver.failing[function] = Error.CUDA_ERROR_OUT_OF_MEMORY
    with fails(rf"jax_attn: .*{function} failed with CUDA_ERROR_OUT_OF_MEMORY \(.*made to fail\)"):
        run(everything, MATRIX)
    assert [name for _, name in driver.calls if not name.startswith("cuGetError")][-1] == function
    driver.failing.clear()
    run(everything, MATRIX)
    assert len(driver.launches) == len(driver.functions) == 1


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (12345, r"everything: cuModuleLoadData failed with error 12345 \(unknown to the driver\)"),
        (Error.CUDA_ERROR_NO_BINARY_FOR_GPU, "everything: .* lowered for another GPU architecture"),
    ],
)
def test_failures_to_load(driver, error, message):
    driver.failing["cuModuleLoadData"] = error
    with fails(message):
        run(everything, MATRIX)


def test_a_driver_from_before_cuda_12(driver):
    driver.version = 11080
    with fails(r"supports CUDA 11\.8, but the kernels need CUDA 12\. Update the driver"):
        run(everything, MATRIX)


def test_a_driver_older_than_nvrtc(driver):
    driver.version = 12040
    with fails(r"supports CUDA 12\.4, but the kernels need CUDA 13\..*pip install --upgrade nvidia-cuda-nvrtc-cu12"):
        call_with("launches.0.cuda_major", 13)


def test_a_driver_of_an_earlier_minor_release_will_do(driver):
    driver.version = 1000 * nvrtc.version()[0]
    run(everything, MATRIX)
    assert len(driver.launches) == 1


def test_a_library_that_is_no_driver():
    xla_runtime.gpu.launcher = _native.cuda.Launcher("libm.so.6")
    with fails(r"libm\.so\.6 has no cuGetErrorName\. Update the NVIDIA driver"):
        run(everything, MATRIX)


def test_the_registered_handler_on_a_machine_with_no_driver():
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1")
        pytest.skip("this machine has a driver")
    stage = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)
    stages = {name: stage(xla_runtime.capsule_pointer(capsule)) for name, capsule in _native.cuda.handlers().items()}
    xla_runtime.gpu.launcher = types.SimpleNamespace(**stages)
    with fails(r"driver could not be opened \(libcuda\.so\.1: .*nvidia-smi"):
        run(everything, MATRIX)


def call_with(path, value):
    """Runs `everything` with one of its attributes replaced, or removed for None."""
    (equation,) = everything.trace(MATRIX).jaxpr.eqns
    plan = equation.params["plan"]
    attributes = inner = plan.attributes()
    *parents, name = path.split(".")
    for parent in parents:
        inner = inner[parent]
    inner[name] = np.array(value, np.int64)[()] if isinstance(value, int | list) else value
    if value is None:
        del inner[name]
    altered = mock.Mock(outputs=plan.outputs, launches=plan.launches, in_place=(), attributes=lambda: attributes)
    return run(lambda: launch_p.bind(MATRIX, plan=altered))


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("buffer_bytes", [1024, 12, 20], "buffer_bytes has 3 items, not 4"),
        ("buffer_bytes", [1024, 12, 24, 0], "buffer 2 has 20 bytes, not 24"),
        ("zeroed", [0], "a zeroed output's number is 0, but must be from 1 to 3"),
        ("launches", {}, "it has no launches"),
        ("launches.0.name", None, "name: Unexpected attribute"),
        ("launches.0.threads", "many", "threads: Wrong attribute type"),
        ("launches.0.blocks", 2**32 + 1, "blocks is 4294967297"),
        ("launches.0.shared_bytes", -1, "shared_bytes is -1"),
        ("launches.0.cubin", b"", "the cubin is not an ELF file"),
        ("launches.0.parameters", b"x" * 32765, "the parameters' size is 32765"),
        ("launches.0.pointer_offsets", [8, 185], "an offset into the parameters is 185, but must be from 0 to 184"),
        ("launches.0.pointer_buffers", [0, 4], "a buffer's number is 4"),
        ("launches.0.pointer_buffers", [0], "pointer_buffers has 1 items, not 2"),
        ("launches.0.tensor_maps.0.offset", 128, "an offset into the parameters is 128, but must be from 0 to 64"),
        ("launches.0.tensor_maps.0.buffer", -1, "a buffer's number is -1"),
        ("launches.0.tensor_maps.0.dims", [1] * 6, "a tensor map's rank is 6"),
        ("launches.0.tensor_maps.0.box", [1] * 6, "box has 6 items, not 3"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_an_invalid_plan_enqueues_nothing(driver, path, value, message):
    with fails(f"INVALID_ARGUMENT: jax_attn: invalid launch plan: {message}"):
        call_with(path, value)
    assert not [function for _, function in driver.calls if function in ENQUEUING]


def test_a_misaligned_buffer_is_refused(monkeypatch):
    monkeypatch.setattr(xla_runtime, "ALIGNMENT", 8)
    with fails("buffer 0 is not aligned to 16 bytes"):
        run(everything, MATRIX)
