"""Plans from end to end: NVRTC, the custom call, the launcher, the stand-in driver and the simulator."""

import functools
import itertools
import re
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_attn._backends.cuda.parameters import Strided
from jax_attn._backends.cuda.plan import Plan
from support.cuda.toy_kernels import add_scaled, corner_tile, kernel_of, run_kernel, scale
from support.ptx_simulator import SimulatorError
from support.stand_in_driver import xla_runtime
from support.stand_in_driver.driver import Driver
from support.stand_in_driver.simulated_launches import install, simulate

pytestmark = pytest.mark.interface

X = np.arange(40, dtype=np.float32)
RUN_TIME_ERRORS = (jax.errors.JaxRuntimeError, ValueError)


@pytest.fixture(autouse=True)
def _installed():
    install()


def test_launches_run_in_order_after_the_memsets():
    plan = Plan()
    source, middle, output = plan.input(X), *(plan.output(X.shape, X.dtype, zeroed=True) for _ in range(2))
    untouched = plan.output((2,), jnp.bfloat16)
    add_scaled(plan, source, middle, 2)
    add_scaled(plan, middle, output, 3)
    with simulate() as launches:
        results = plan.run()
    np.testing.assert_array_equal(results[output], 6 * X)
    assert np.isnan(results[untouched]).all()
    assert [name for name, report in launches if report.instructions] == ["add_scaled"] * 2


def test_strides_reach_the_kernel():
    matrix = X.reshape(5, 8)
    body = "p.output[threadIdx.x] = p.view.data[threadIdx.x / 5 * p.view.row + threadIdx.x % 5 * p.view.column];"
    result = run_kernel(matrix, body, threads=40, extra=lambda source: {"view": Strided(source, row=1, column=8)})
    np.testing.assert_array_equal(result.reshape(8, 5), matrix.T)


def test_a_tensor_map_reaches_the_kernel():
    np.testing.assert_array_equal(corner_tile(X), [36, 37, 38, 39, 0, 0, 0, 0])


# The arrangement that attention has: a plan inside the lowering rule of a primitive under `custom_vjp`.
double_p = Primitive("double")
double_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(double_p, mlir.lower_fun(scale, multiple_results=False))
double = jax.custom_vjp(lambda x: double_p.bind(x))
double.defvjp(lambda x: (double(x), None), lambda _, cotangent: (double(cotangent),))


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_grad_of_scan_in_shard_map_with_collectives(axis_type):
    devices = jax.devices("cpu")
    mesh = jax.make_mesh((len(devices),), ("x",), (axis_type,), devices=devices)

    @jax.shard_map(mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P())
    def loss(x):
        ring = [(i, (i + 1) % len(devices)) for i in range(len(devices))]
        x, _ = jax.lax.scan(lambda x, _: (jax.lax.ppermute(double(x), "x", ring), None), x, length=3)
        return jax.lax.psum(jnp.sum(x * x), "x")

    with jax.set_mesh(mesh), simulate() as launches:
        gradient = jax.jit(jax.grad(loss))(jax.device_put(X, jax.P("x")))
    np.testing.assert_array_equal(gradient, 2 * 8 * 8 * X)
    assert len(launches) == 6 * len(devices)


def test_a_plan_in_shard_map_varies_as_its_inputs_do():
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "x")
    with pytest.raises(ValueError, match="replicat"):
        jax.eval_shape(jax.shard_map(scale, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P()), X)


def test_the_seed_and_the_edit_reach_a_cached_function(monkeypatch):
    jitted, seen = jax.jit(scale), []
    monkeypatch.setattr(
        "support.ptx_simulator.launch", lambda ptx, seed, **launch: seen.append((seed, "PLANTED" in ptx))
    )
    with simulate(seed=5, edit=lambda ptx: f"{ptx}// PLANTED"):
        jitted(X)
    jitted(X).block_until_ready()
    assert seen == [(5, True), (0, False)]


def test_a_block_waits_for_programs_whose_results_were_dropped(monkeypatch):
    monkeypatch.setattr("support.ptx_simulator.launch", lambda *_, **__: time.sleep(0.05))
    devices = jax.devices("cpu")
    mesh = jax.sharding.Mesh(devices[-2:], "x")
    with simulate() as launches:  # The product makes the program big enough for XLA to run it in the background.
        jax.jit(lambda x: scale(x) @ jnp.ones((40, 999)))(jax.device_put(X, devices[-1]))
    assert len(launches) == 1
    with simulate() as launches:
        jax.jit(jax.shard_map(scale, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x")))(X)
    assert len(launches) == 2


@pytest.mark.parametrize("body", ["p.output[40] = 0;", "p.output[0] = p.source[-1];", "*(float*)p.source = 0;"])
def test_a_fault_reaches_the_test_with_its_message(body):
    with pytest.raises(SimulatorError) as inside, simulate():
        run_kernel(X, body)
    with pytest.raises(RUN_TIME_ERRORS, match="cuLaunchKernel failed with CUDA_ERROR_LAUNCH_FAILED") as outside:
        run_kernel(X, body)
    without_addresses = functools.partial(re.sub, "0x[0-9a-f]+", "")
    assert without_addresses(str(inside.value)) in without_addresses(str(outside.value))


def test_a_fault_on_one_device_leaves_none_waiting():
    def shard(x):
        plan = Plan()
        index, output = plan.input(jax.lax.axis_index("x")), plan.output((1,), np.float32)
        parameters = {"index": index, "output": output}
        kernel = kernel_of("kernel", parameters, "p.output[*p.index == 1] = 0;")
        plan.launch(kernel, blocks=1, threads=1, shared_bytes=0, parameters=parameters)
        return jax.lax.psum(plan.run()[output], "x")

    mesh = jax.sharding.Mesh(jax.devices("cpu"), "x")
    with pytest.raises(SimulatorError), simulate():
        jax.jit(jax.shard_map(shard, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P()))(X)


HUNGRY = """
volatile float* x = p.output; float held[100];
_Pragma("unroll") for (int i = 0; i < 100; ++i) held[i] = x[i];
_Pragma("unroll") for (int i = 0; i < 100; ++i) x[i] = held[99 - i];
"""
STATIC_SHARED = "__shared__ volatile float word[4]; word[0] = 1;"


@pytest.mark.parametrize(
    ("body", "launch", "message"),
    [
        ("", {"arch": "sm_86", "shared_bytes": 99 * 1024 + 1}, "101377 bytes of shared memory"),
        (STATIC_SHARED, {"arch": "sm_86", "shared_bytes": 99 * 1024}, "bytes of shared memory"),
        ("", {"qualifiers": "__launch_bounds__(64)", "threads": 65}, "maxntid"),
        (HUNGRY, {"threads": 1024}, "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"),
    ],
    ids=["shared", "static shared", "launch bounds", "registers"],
)
def test_what_a_driver_would_refuse_is_refused(body, launch, message):
    with pytest.raises(RUN_TIME_ERRORS, match=message):
        run_kernel(X, body, **launch)


def test_more_than_48_kb_of_shared_memory_needs_the_opt_in(monkeypatch):
    monkeypatch.setattr(xla_runtime, "gpu", xla_runtime.Gpu(Driver(xla_runtime.gpu.driver.run)))
    monkeypatch.setattr(Driver, "cuFuncSetAttribute", lambda *_: None)
    run_kernel(X, "", shared_bytes=48 * 1024)
    with pytest.raises(RUN_TIME_ERRORS, match="49153 bytes of dynamic shared memory, but 49152 are allowed"):
        run_kernel(X, "", shared_bytes=48 * 1024 + 1)


def test_buffers_are_aligned_no_more_than_a_gpus_and_lie_apart():
    arrays = xla_runtime.allocate([1, 0, 3 << 20, 256])
    assert all(array.ctypes.data % 512 == 256 and (array == 0xFF).all() for array in arrays if array.size)
    for first, second in itertools.pairwise(array for array in arrays if array.size):
        assert second.ctypes.data - first.ctypes.data - first.size >= 1 << 20
