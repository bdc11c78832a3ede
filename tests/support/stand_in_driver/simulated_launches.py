"""Runs launch plans on CPU devices: through the real C++ launcher, a stand-in driver and the PTX simulator.

After `install()`, `Plan.run` works wherever JAX does. Inside `simulate()` a test can also choose the schedule, plant a
fault and read the simulator's reports:

    with pytest.raises(SimulatorError, match="race"), simulate(edit=lambda ptx: ptx.replace("bar.sync", "//", 1)):
        attend(query, key, value)
"""

import contextlib
import dataclasses
import functools
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
from jax.interpreters import mlir

from jax_attn._backends.cuda import plan as plans
from support import ptx_simulator
from support.stand_in_driver import driver, xla_runtime

__all__ = ["fused", "install", "simulate"]


@dataclasses.dataclass
class _Simulation:
    seed: int = 0
    edit: Callable[[str], str] | None = None
    truncates_sums: bool = False
    launches: list = dataclasses.field(default_factory=list)
    fault: Exception | None = None


_simulation: _Simulation | None = None
_one_at_a_time = threading.Lock()  # The simulator holds the GIL anyway.


@functools.cache
def install():
    """Gives `launch_p` a lowering for "cpu": the custom call that "cuda" gets, under another target's name."""
    call = plans.lowering(xla_runtime.TARGET)

    def rule(context, *inputs, plan):
        for launch in plan.launches:
            driver.remember(launch.kernel)
        return call(context, *inputs, plan=plan)

    xla_runtime.gpu = xla_runtime.Gpu(driver.Driver(_run))
    mlir.register_lowering(plans.launch_p, rule, platform="cpu")


@contextlib.contextmanager
def simulate(seed=0, edit=None, truncates_sums=False):
    """Yields a list, which by the end of the block holds (kernel name, report) for each launch inside it.

    `seed` chooses the order of the warps, and `edit` rewrites each kernel's PTX before it runs. Both act at run time,
    so they reach functions that `jit` has cached. `truncates_sums` is that of `ptx_simulator.launch`.

    The first `SimulatorError` is raised at the end of the block, and until then kernels do nothing and give NaN:
    stopping one device at once would leave the others waiting in their next collective. Outside any block, the error
    arrives at once, as the text of JAX's own run-time error.
    """
    global _simulation
    install()
    _wait_for_devices()
    outer, _simulation = _simulation, _Simulation(seed, edit, truncates_sums)
    try:
        yield _simulation.launches
    finally:
        _wait_for_devices()
        fault, _simulation = _simulation.fault, outer
        if fault is not None:
            raise fault


def _run(kernel, **launch):
    run = functools.partial(ptx_simulator.launch, entry=kernel.name, registers=kernel.registers, **launch)
    with _one_at_a_time:
        simulation = _simulation
        if simulation is None:
            run(kernel.ptx, seed=0)
        elif simulation.fault is None:
            try:
                ptx = simulation.edit(kernel.ptx) if simulation.edit else kernel.ptx
                report = run(ptx, seed=simulation.seed, truncates_sums=simulation.truncates_sums)
            except Exception as fault:
                fault.add_note(f"in kernel {kernel.name} for {kernel.arch}, with seed {simulation.seed}")
                simulation.fault = fault
            else:
                simulation.launches.append((kernel.name, report))


def _wait_for_devices():
    """Waits for every program that this thread has dispatched, even one whose result was dropped.

    JAX has no call for that, but XLA runs a thread's programs for one device in order, and likewise those for several.
    """
    jax.block_until_ready([program() for program in _empty_programs()])


@functools.cache
def _empty_programs():
    def compile_for(devices):
        sharding = jax.NamedSharding(jax.sharding.Mesh(devices, "devices"), jax.P())
        return jax.jit(lambda: 0, out_shardings=sharding).lower().compile()

    devices = jax.devices("cpu")
    with ThreadPoolExecutor(1) as pool:  # A new thread is outside whatever mesh the caller is in.
        return list(pool.map(compile_for, [*([device] for device in devices), devices]))


def fused(ptx):
    """An edit that does what ptxas may: a product with no rounding mode reaches a subtraction unrounded."""
    products = re.findall(r"\bmul\.f32\s+(%\w+),", ptx)
    ptx = re.sub(r"\bmul\.f32\s+(%\w+),([^;]*);", r"\g<0> neg.f32 \1_lost, \1; fma.rn.f32 \1_lost,\2, \1_lost;", ptx)
    ptx = re.sub(rf"\bsub\.f32\s+(%\w+), ({'|'.join(products)}),[^;]*;", r"\g<0> add.f32 \1, \1, \2_lost;", ptx)
    return ptx.replace(".reg", "".join(f".reg .f32 {name}_lost; " for name in set(products)) + ".reg", 1)
